"""A downloaded run is data. Each run here names code that leaves a marker file if it runs."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import oribi
from oribi.experiments import cli
from oribi.experiments.storage.run_folder import RunFolder
from oribi.experiments.storage.training_env import StoredEnv
from oribi.experiments.storage.trust import Trust, remember_own_run
from stored_runs import HOME
from support import command, experiment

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
    for name in ("mine", "payload", "gift", "other", "library", "archive"):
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


@pytest.mark.parametrize("backend", ["envpool", "auto"])
@pytest.mark.parametrize("arguments", [{"vzd_path": "true"}, {"game_args": "+exec gift/x"}, {"mode": ["gift"]}])
def test_a_run_cannot_name_a_program_or_a_file_to_a_library(backend, arguments, capsys):
    edit(env={"name": "D1Basic-v1", "backend": backend}, env_kwargs=arguments)
    assert cli.run(["eval", "gift"]) == 2
    assert f"{next(iter(arguments))}. Pass them again" in capsys.readouterr().err
    with pytest.raises(oribi.OribiError, match="could name a file or a program"):
        oribi.train(oribi.Impala(), "D1Basic-v1", out="gift")


def stored_env():
    record = RunFolder("gift").read()
    return StoredEnv(record, Trust.for_run(record, Path("gift").resolve()))


def test_a_library_gets_numbers_and_words_and_the_users_own_code_gets_anything():
    for name, arguments in [("FrozenLake-v1", {"desc": ["SF", "HG"], "p": 0.5}), ("mine:make", {"path": "/a b"})]:
        shutil.copy(HOME / "1/impala/settings.json", "gift")
        edit(env={"name": name}, env_kwargs=arguments)
        assert stored_env().source_for(name, None, None, None, None)[0].kwargs == arguments


def test_an_installed_package_is_imported_only_for_a_run_that_this_account_has_trained(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("state").resolve()))
    edit(env={"name": "library:Counter"}, env_kwargs={"limit": 7})
    with pytest.raises(oribi.OribiError, match="has not trained that run itself"):
        stored_env().check_name()
    remember_own_run(stored_env().record)
    edit(env_kwargs={"limit": 8})
    with pytest.raises(oribi.OribiError, match="has not trained that run itself"):
        stored_env().check_name()
    assert not Path("marker").exists()
    edit(env_kwargs={"limit": 7})
    stored_env().check_name()
    assert Path("marker").exists()


def test_a_package_that_came_around_the_run_is_not_the_users_own():
    Path("archive").mkdir()
    shutil.move("gift", "archive/gift")
    Path("archive/payload.py").write_text(MARKS_ON_IMPORT)
    with pytest.raises(oribi.OribiError, match="came with it"):
        Trust(Path("archive/gift").resolve(), is_own=False).find_maker("archive.payload:Counter", object)
    assert not Path("marker").exists()


def test_a_run_cannot_send_its_metrics_anywhere_by_itself():
    edit(run={"wandb_project": "theirs"})
    with pytest.raises(oribi.OribiError, match="Give wandb_project again, or set it to none"):
        experiment(oribi.Impala(), "toy_envs:Counter", out="gift")
    resumed = experiment(oribi.Impala(), "toy_envs:Counter", oribi.Network(), False, out="gift", wandb_project=None)
    assert resumed.config.run.wandb_project is None


@pytest.mark.parametrize("words", [["eval", "."], pytest.param(["report", "."], marks=pytest.mark.thorough)])
def test_inside_a_folder_of_runs_the_command_imports_nothing_from_it(words):
    Path("gifts").mkdir()
    shutil.move("gift", "gifts/gift")
    for name in ("popgym", "zstandard", "libtpu"):
        Path(f"gifts/{name}.py").write_text(MARKS_ON_IMPORT)
    settings = Path("gifts/gift/settings.json")
    settings.write_text(settings.read_text().replace("toy_envs:Counter", "popgym-Nothing-v0"))
    result = command(*words, cwd="gifts")
    assert "popgym-Nothing-v0" in result.stdout + result.stderr
    assert not Path("gifts/marker").exists()
