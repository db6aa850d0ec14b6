"""The commands, as users type them."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from oribi.experiments import cli
from oribi.experiments.storage.checkpoints import Checkpoints
from oribi.experiments.storage.run_folder import read_reports
from support import ORIBI, ROOT, wait_until

TINY = "--num-envs 4 --unroll-length 4 --batch-size 4 --dense 8 --devices 1 --workers 0"


def call(line):
    return cli.run(line.split())


def test_help_imports_no_jax():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "oribi", "--help"], capture_output=True, text=True
    )
    assert "oribi train impala" in result.stdout
    assert "oribi.experiments.cli" in result.stderr and "jax" not in result.stderr


ONE_PROCESS = """
import json, sys
from oribi.experiments import cli

cli.prepare_process()
seen = {"trained": cli.run(f"train impala --env CartPole-v1 --steps 32 {sys.argv[1]}".split())}
seen["modules"] = list(sys.modules)
from oribi.envs.lookup import find_env

seen["later backend"] = find_env("LunarLander-v3", {}).backend
train = f"train impala --env toy_envs:Counter {sys.argv[1]}".split()
seen["not ascii"] = cli.run([*train, "--out", sys.argv[2]])
print(json.dumps(seen), "\\xe9", sep="\\n")
cli.leave(cli.run([*train, *"--env-kwargs at=9 how=raises --max-restarts 0".split()]))
"""


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    """A process under an ASCII locale that trains, is refused, and then fails. Several tests share its start-up."""
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONPATH": path}
    options = {"cwd": tmp_path_factory.mktemp("commands"), "env": variables, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, "-c", ONE_PROCESS, TINY, "runs/é"], timeout=300, **options)
    assert result.stdout, result.stderr
    return result, json.loads(result.stdout.splitlines()[0])


def test_training_imports_nothing_that_it_does_not_use(one_process):
    _, seen = one_process
    unused = r"oribi\.runtime\.(fleet|compiled)|oribi\.experiments\.(search|export|reports|bench|sweep|jobs)|matplotlib"
    assert seen["trained"] == 0 and [name for name in seen["modules"] if re.match(unused, name)] == []
    assert seen["later backend"] == "envpool"  # Its other families are imported when they are needed.


def test_under_an_ascii_locale_any_text_is_printed_and_a_folder_that_cannot_be_saved_to_is_refused(one_process):
    result, seen = one_process
    assert result.stdout.splitlines()[1] == "\\xe9"
    assert seen["not ascii"] == 2 and "needs a UTF-8 locale" in result.stderr


def test_a_failed_run_exits_with_1_and_the_envs_traceback_alone(one_process):
    result, _ = one_process
    assert result.returncode == 1
    assert result.stderr.count("Traceback") == 1 and result.stderr.endswith("the simulator broke\n")


def test_a_reader_that_stops_early_causes_no_traceback():
    script = (
        "import sys; from oribi.experiments import cli; cli.leave(cli.exit_code_of(lambda: print(sys.stdin.read())))"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as writer:
        writer.stdout.close()
        writer.stdin.close()
        assert (writer.stderr.read(), writer.wait()) == (b"", 1)


def test_train_then_eval(capsys):
    assert call(f"train impala --env CartPole-v1 --steps 1e3 --env-kwargs max_episode_steps=5 --profile {TINY}") == 0
    printed = capsys.readouterr().err
    assert all(
        part in printed for part in ("from envpool", "backend=gymnasium", "parameters", "step 1,000/1,000", "advice")
    )
    assert call("eval runs/impala-CartPole-v1-seed0 --episodes 1 --video cart.gif") == 0
    assert "is in cart.gif" in capsys.readouterr().out and Path("cart.gif").read_bytes().startswith(b"GIF")
    assert call("eval runs/impala-CartPole-v1-seed0 --episodes 3 --greedy --json --checkpoint best") == 0
    assert json.loads(capsys.readouterr().out) == {"mean": 5, "returns": [5] * 3, "lengths": [5] * 3, "capped": 0}


def test_check_describes_without_training(capsys, monkeypatch):
    monkeypatch.setattr("oribi.experiments.check._MOST_STEPS", 20)
    assert call("check r2d2 --env toy_envs:Counter --memory lstm --memory-size 4 --dense 4 --workers 0") == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("observation['count']", "lstm", "batch", "cpu", "replay", "return 3.00"))
    assert not os.listdir()
    assert call("check impala --env toy_envs:Counter --env-kwargs at=7 how=nan --workers 0") == 2
    assert "step 7" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train impla --env CartPole-v1", "Did you mean 'impala'"),
        ("train --env CartPole-v1", "Name an agent"),
        ("train impala", "Name an env"),
        ("train impala --env CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("train impala --env CartPole-v1 --learnig-rate 1", "Did you mean '--learning-rate'"),
        ("train impala --env CartPole-v1 --burn-in 4", "It is a setting of R2D2"),
        ("train impala --env CartPole-v1 --steps many", "steps='many' is not valid"),
        ("train impala --env CartPole-v1 --steps -5", "greater than or equal to 1"),
        ("train impala --env CartPole-v1 --config missing.toml", "Cannot read missing.toml"),
        ("train impala --config bad.toml", "bad.toml: There is no setting sed. Did you mean 'seed'"),
        ("eval nowhere", "There is no run at"),
    ],
)
def test_bad_input_is_one_line_and_exit_code_2(line, message, capsys):
    Path("bad.toml").write_text('env = "CartPole-v1"\nsed = 1')
    assert call(line) == 2
    (printed,) = capsys.readouterr().err.splitlines()
    assert message in printed
    assert os.listdir() == ["bad.toml"]


@pytest.mark.parametrize(
    ("number", "code"), [pytest.param(signal.SIGUSR1, 75, marks=pytest.mark.thorough), (signal.SIGINT, 130)]
)
def test_a_signal_saves_and_exits_even_while_an_env_is_stuck(number, code):
    """The sweep's tests send SIGTERM to such a run."""
    words = f"train impala --env toy_envs:Counter --out run {TINY} --workers 1 --env-kwargs at=50 how=sleeps trace=."
    with subprocess.Popen(
        [*ORIBI, *words.split(), "--report-every", "1"], stderr=subprocess.PIPE, text=True
    ) as trainer:
        wait_until(lambda: list(Path().glob("asleep-*")) and read_reports(Path("run")))
        trainer.send_signal(number)
        assert "Traceback" not in trainer.communicate(timeout=60)[1]
    assert trainer.returncode == code
    assert Checkpoints(Path("run")).steps() == [read_reports(Path("run"))[-1]["step"]]
    assert not [path for path in Path().glob("made-*") if Path("/proc", path.name.split("-")[1]).exists()]


def test_a_signal_before_training_exits_cleanly():
    words = ["train", "impala", "--env", "toy_envs:Counter", "--env-kwargs", "how=slow start", "trace=."]
    with subprocess.Popen([*ORIBI, *words], stderr=subprocess.PIPE, text=True) as trainer:
        wait_until(lambda: list(Path().glob("made-*")))
        trainer.terminate()
        assert "Traceback" not in trainer.communicate(timeout=60)[1]
    assert trainer.returncode == 75


@pytest.mark.thorough
def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    words = f"train impala --env toy_envs:Counter --steps 200 {TINY}".split()
    with subprocess.Popen([*ORIBI, *words], stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}):
        shown = b""
        while b"Saved" not in shown:
            shown += os.read(ours, 4096)
    assert all(part in shown.decode() for part in ("━", "200/200 steps", "return 3.00", "steps/s", "left"))
