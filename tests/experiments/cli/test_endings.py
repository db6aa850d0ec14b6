"""A signal always saves, exit codes tell the truth, and no failure is a raw traceback."""

import asyncio
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

import oribi
from oribi.experiments import cli
from oribi.experiments.signals import StopSignals
from oribi.experiments.storage.checkpoints import Checkpoints
from oribi.experiments.storage.run_folder import read_reports
from support import AGENTS, ORIBI, small_network, train, wait_until
from toy_envs import Counter

RUN = Path("run")
TINY = "--num-envs 4 --unroll-length 4 --batch-size 4 --dense 8 --no-separate-value --devices 1 --workers 0"


@pytest.mark.parametrize(("where", "workers"), [("make", 0), ("step", 0), ("make", 1)])
def test_a_signal_saves_while_an_evaluation_is_stuck(where, workers, monkeypatch):
    monkeypatch.setattr("oribi.envs.python.serial.SECONDS_TO_BEGIN", 0.2)
    trainer = os.getpid()

    class StuckInEvaluation(Counter):
        def __init__(self):
            super().__init__()
            self.evaluates = Path("run/metrics.jsonl").exists()
            self.hang("make")

        def step(self, action):
            self.hang("step")
            return super().step(action)

        def hang(self, now):
            if self.evaluates and now == where:
                os.kill(trainer, signal.SIGTERM)
                time.sleep(600)

    with pytest.raises(SystemExit, match="75"):
        train("impala", StuckInEvaluation, 1000, out=RUN, evaluate_every=50, workers=workers)
    assert Checkpoints(RUN).steps() == [read_reports(RUN)[-1]["step"]] and 50 <= Checkpoints(RUN).steps()[0] < 100


def test_under_nohup_a_hangup_is_ignored():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with StopSignals() as signals:
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert signals.received == 0


def test_with_its_output_closed_a_run_goes_on_and_a_hangup_saves_it():
    words = f"train impala --env toy_envs:Counter --out run --steps 1e9 --report-every 100 --profile {TINY}".split()
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be running under nohup.
    with subprocess.Popen([*ORIBI, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as trainer:
        signal.signal(signal.SIGHUP, previous)
        trainer.stdout.close()
        wait_until(lambda: len(read_reports(RUN)) > 2 or trainer.poll() is not None)
        trainer.send_signal(signal.SIGHUP)
    assert trainer.returncode == 75
    assert Checkpoints(RUN).steps() == [read_reports(RUN)[-1]["step"]]


@pytest.mark.parametrize(
    ("error", "workers"),
    [
        (SystemExit(0), 0),
        (KeyboardInterrupt(), 0),
        (asyncio.CancelledError(), 0),
        (BrokenPipeError(), 0),
        (SystemExit(0), 1),
    ],
    ids=repr,
)
def test_whatever_an_env_raises_is_its_fault_and_the_run_is_saved(error, workers):
    class Raising(Counter):
        def misbehave(self, result):
            raise error

        def close(self):
            raise SystemExit(0)

    def action():
        train("impala", Raising, 1000, out=RUN, workers=workers, max_restarts=0, env_kwargs={"at": 9})

    assert cli.exit_code_of(action) == 1
    assert Checkpoints(RUN).steps()[0] > 0


@pytest.mark.parametrize("code", ["import sys; sys.exit(0)", "def (", "1 / 0"])
def test_an_env_file_that_fails_to_import_is_refused_with_the_line(code, capsys):
    Path("faulty.py").write_text(code)
    assert cli.run(["train", "impala", "--env", "faulty:Env"]) == 2
    (printed,) = capsys.readouterr().err.splitlines()
    assert "faulty.py" in printed


def test_an_unforeseen_error_is_one_line_and_exit_code_1(capsys):
    assert cli.exit_code_of(lambda: {}["key"]) == 1
    (printed,) = capsys.readouterr().err.splitlines()
    assert "KeyError at" in printed and "PYTHONDEVMODE" in printed


HUGE = 10**15


@pytest.mark.parametrize(
    ("agent", "network", "run"),
    [
        *(
            ("impala", {}, {name: HUGE})
            for name in ("num_envs", "actors", "workers", "devices", "actor_devices", "lag")
        ),
        *((AGENTS["ppo"].replace(**{name: HUGE}), {}, {}) for name in ("batch_size", "unroll_length", "epochs")),
        *((AGENTS["r2d2"].replace(**{name: HUGE}), {}, {}) for name in ("replay_ratio", "burn_in", "replay_capacity")),
        ("impala", {"dense": [HUGE]}, {}),
        ("impala", {"memory": "lstm", "memory_size": 10**7}, {}),
    ],
)
def test_an_absurd_size_is_refused_before_it_is_allocated(agent, network, run):
    with pytest.raises(oribi.OribiError, match=r"less than or equal|memory is available|updates|cannot hold"):
        train(agent, Counter, network=small_network(**network), **run)


def test_eval_stores_a_result_in_every_run_of_a_folder_and_names_those_that_fail(capsys):
    for limit in (2, 3, 4):
        train("impala", Counter, 20, out=f"runs/{limit}/seed0", env_kwargs={"limit": limit})
    Path("runs/3/seed0/settings.json").write_text("{")
    assert cli.run(["eval", "runs", "--episodes", "2", "--greedy"]) == 1
    assert "runs/3/seed0 is left out" in capsys.readouterr().err
    for limit in (2, 4):
        stored = json.loads(Path(f"runs/{limit}/seed0/evaluation.json").read_text())
        assert (stored["step"], stored["returns"], stored["settings"]["greedy"]) == (20, [limit] * 2, True)
    assert cli.run(["eval", "runs", "--video", "film.gif"]) == 2
