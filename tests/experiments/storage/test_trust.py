"""A downloaded run is data. Each run here names code that leaves a marker file if it runs."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import oribi
from oribi.experiments import cli
from stored_runs import HOME
from support import command

MARKS_ON_IMPORT = "open('marker', 'w').close()\nfrom toy_envs import Counter\nfrom custom_modules import Torso\n"
OWN_CODE = """
import toy_envs
from os import mkdir
import os

def make(limit):
    return toy_envs.Counter(limit)
"""


@pytest.fixture(autouse=True)
def gift(monkeypatch):
    shutil.copytree(HOME / "1/impala", "gift")
    for file in ("gift/payload.py", "gift/package/__init__.py", "site-packages/library.py", "other/payload.py"):
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).write_text(MARKS_ON_IMPORT)
    shutil.copy("gift/settings.json", "other")
    Path("linked.py").symlink_to("gift/payload.py")
    Path("mine.py").write_text(OWN_CODE)
    for folder in (".", "gift", "site-packages"):
        monkeypatch.syspath_prepend(Path(folder).resolve())
    yield
    for name in ("mine", "payload", "gift", "other", "library"):
        sys.modules.pop(name, None)


def edit(**changes):
    record = json.loads(Path("gift/settings.json").read_text())
    for key, value in changes.items():
        record[key] = record[key] | value
    Path("gift/settings.json").write_text(json.dumps(record))


@pytest.mark.parametrize(
    "name",
    [
        *("os:mkdir", "mine:mkdir", "mine:os.mkdir", "gymnasium.core:np.save", "oribi:load", "flax.__main__:x"),
        *("payload:Counter", "gift.payload:Counter", "package:Counter", "linked:Counter", "other.payload:Counter"),
        *("payload:CartPole-v1", "library:Counter"),
    ],
)
def test_eval_makes_no_env_that_is_not_trusted(name, capsys):
    edit(env={"name": name}, env_kwargs={"path": "marker"})
    assert cli.run(["eval", "gift"]) == 2
    assert "Name it with --env" in capsys.readouterr().err
    assert not Path("marker").exists()


@pytest.mark.parametrize("name", ["toy_envs:Counter", "mine:make"])
def test_an_env_class_and_the_users_own_function_are_trusted(name, capsys):
    edit(env={"name": name}, env_kwargs={"limit": 7})
    assert cli.run(["eval", "gift", "--episodes", "1"]) == 0
    assert "mean return 7.00" in capsys.readouterr().out


def test_what_the_user_names_again_is_made():
    edit(env={"name": "payload:Counter"})
    assert cli.run(["eval", "gift", "--episodes", "1", "--env", "payload:Counter"]) == 0
    assert Path("marker").exists()


@pytest.mark.parametrize("module", ["payload", "gift.payload", "linked", "library", "this"])
def test_load_imports_no_module_that_is_not_trusted(module):
    edit(network={"torso": {"module": f"{module}:Torso", "fields": {}}})
    with pytest.raises(oribi.OribiError, match=r"torso cannot be rebuilt.*Pass network="):
        oribi.load("gift")
    assert not Path("marker").exists() and "this" not in sys.modules


def test_a_run_cannot_choose_a_program_for_envpool_to_start(capsys):
    edit(env={"name": "D1Basic-v1", "backend": "envpool"}, env_kwargs={"vzd_path": "gift/program"})
    assert cli.run(["eval", "gift"]) == 2
    assert "vzd_path. Pass them again" in capsys.readouterr().err


def test_inside_a_runs_folder_the_command_imports_nothing_from_it():
    Path("gift/popgym.py").write_text(MARKS_ON_IMPORT)
    edit(env={"name": "popgym-Nothing-v0"})
    assert "There is no env" in command("eval", ".", cwd="gift").stderr
    assert not Path("gift/marker").exists()
