"""What an env may expect of its process, and what it may do to it."""

import concurrent.futures
import os
import random
import signal
import sqlite3
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import oribi
from batches import column, opened, run_steps
from odd_envs import Fragile, Observer, Plain, SlowToClose


def test_a_worker_has_the_scripts_arguments_and_the_same_global_generators_as_this_process(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py", "--pay", "3"])
    np.random.seed(1), random.seed(1), np.random.randn()
    rewards = []
    for workers in (0, 1):
        with opened(Observer, workers) as envs:
            rewards.append(column(run_steps(envs, 4), "reward"))
            assert envs.call("get", "arguments") == [["--pay", "3"]] * 2
    assert rewards[0] == rewards[1] and len(set(rewards[0])) == 5
    assert (random.random(), np.random.randn()) == (random.Random(1).random(), np.random.RandomState(1).randn(2)[1])


def test_groups_in_this_process_do_not_draw_from_each_others_generators():
    with opened(Observer) as alone:
        expected = column(run_steps(alone, 30), "reward")
    with opened(Observer) as first, opened(Observer) as second, concurrent.futures.ThreadPoolExecutor() as threads:
        found = list(threads.map(lambda envs: column(run_steps(envs, 30), "reward"), (first, second)))
    assert found == [expected] * 2


def test_a_registered_id_gets_its_index():
    gym.register("Numbered-v0", Plain)
    with opened("Numbered-v0", count=3) as envs:
        assert envs.call("get", "index") == [0, 1, 2]


def test_an_env_has_one_thread_for_its_whole_life():
    class WithDatabase(Observer):
        def __init__(self):
            super().__init__()
            self.database = sqlite3.connect(":memory:")

        def close(self):
            self.database.close()
            Path("closed").touch()

    with opened(WithDatabase, count=1) as envs, concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(run_steps, envs, 2).result()
        run_steps(envs, 2)
        assert len(*envs.call("get", "threads")) == 1
    assert Path("closed").exists()


@pytest.mark.parametrize("from_any_thread", [False, True])
def test_what_an_env_does_to_this_process_stays_with_the_env(from_any_thread, tmp_path):
    class Meddler(Plain):
        def __init__(self):
            super().__init__()
            os.chdir(tmp_path / "assets")
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            np.seterr(all="raise")

        def info(self):
            return {"at_home": Path.cwd().name == "assets"}

    (tmp_path / "assets").mkdir()
    before = Path.cwd(), signal.getsignal(signal.SIGTERM), np.geterr(), signal.signal
    with opened(Meddler, count=1, options={"info_keys": ("at_home",), "from_any_thread": from_any_thread}) as envs:
        run_steps(envs, 1)
        assert envs.take_events().info["at_home"] == [1]
        assert before == (Path.cwd(), signal.getsignal(signal.SIGTERM), np.geterr(), signal.signal)


@pytest.mark.parametrize("workers", [0, 1])
def test_each_env_has_its_own_time_to_close(workers, monkeypatch):
    monkeypatch.setattr("oribi.envs.backends.python.closing.SECONDS_TO_BEGIN", 1.0)
    with opened(SlowToClose, workers, count=6, pay=0.25):
        pass
    assert len(list(Path().glob("closed-*"))) == 6


@pytest.mark.parametrize("workers", [0, 1])
def test_an_env_that_never_closes_is_given_up(workers, monkeypatch):
    monkeypatch.setattr("oribi.envs.backends.python.closing.SECONDS_TO_BEGIN", 0.1)
    with opened(SlowToClose, workers, count=1, pay=3600, options={"timeout": 0.1}):
        pass
    with opened(Plain) as later:
        assert column(run_steps(later, 1), "reward") == [0, 1]
    assert not list(Path().glob("closed-*"))


@pytest.mark.parametrize(("how", "workers"), [("raises", 0), ("exits", 1)])
def test_a_replacement_that_fails_to_start_is_one_more_restart(how, workers):
    with opened(Fragile, workers, count=1, how=how, bad_starts=1, options={"restart": True}) as envs:
        assert column(run_steps(envs, 4), "first") == [1, 0, 0, 1, 0]
        assert len(envs.take_events().faults) == 2


def test_replacements_that_never_start_use_up_the_restarts():
    with (
        opened(Fragile, how="raises", bad_starts=99, options={"restart": True, "max_restarts": 2}) as envs,
        pytest.raises(oribi.OribiError, match=r"(?s)max_restarts=2.*the simulator is down"),
    ):
        run_steps(envs, 4)
    assert len(list(Path().glob("start-*"))) == 2
