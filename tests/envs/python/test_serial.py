"""What an env may expect of its process, and how it is called, replaced and closed."""

import concurrent.futures
import contextlib
import functools
import random
import signal
import sqlite3
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import oribi
from batches import column, opened, run_steps
from odd_envs import Fragile, Meddler, Observer, Plain, SlowToClose
from oribi.envs.batched import EnvOptions
from oribi.envs.lookup import find_env


def test_a_worker_has_the_scripts_arguments_and_the_global_generators_that_the_main_thread_lends(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py", "--pay", "3"])
    np.random.seed(1), random.seed(1), np.random.randn()
    rewards = []
    for workers in (0, 1):
        with opened(Observer, workers, options={"from_any_thread": False}) as envs:
            rewards.append(column(run_steps(envs, 4), "reward"))
            assert envs.call("get", "arguments") == [["--pay", "3"]] * 2
    assert rewards[0] == rewards[1] and len(set(rewards[0])) == 5
    assert (random.random(), np.random.randn()) == (random.Random(1).random(), np.random.RandomState(1).randn(2)[1])


def test_the_caller_has_its_own_process_while_another_thread_is_inside_an_envs_step():
    entered, may_leave = threading.Event(), threading.Event()

    class Waiting(Plain):
        def step(self, action):
            entered.set()
            may_leave.wait()
            return super().step(action)

    before = signal.signal, np.random.get_bit_generator()
    np.random.seed(1), random.seed(1)
    expected = zip(np.random.RandomState(1).rand(2), iter(random.Random(1).random, None), strict=False)
    with opened(Waiting) as envs, concurrent.futures.ThreadPoolExecutor() as threads:
        stepping = threads.submit(run_steps, envs, 1)
        entered.wait()
        during, first = (signal.signal, np.random.get_bit_generator()), (np.random.rand(), random.random())
        may_leave.set()
        stepping.result()
    assert during == before and [first, (np.random.rand(), random.random())] == list(expected)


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


@pytest.mark.parametrize("trains", [False, True])
def test_what_an_env_does_to_its_process_stays_with_the_env(trains):
    Path("assets").mkdir()
    before = Path.cwd(), signal.getsignal(signal.SIGTERM), np.geterr()
    source = find_env(Meddler, {}).examine(in_process=True)[0] if trains else find_env(Meddler, {})
    with contextlib.closing(source.open({0: 0}, 0, EnvOptions(("at_home",), from_any_thread=trains))) as envs:
        run_steps(envs, 1)
        assert envs.take_events().info["at_home"] == [1]
        assert before == (Path.cwd(), signal.getsignal(signal.SIGTERM), np.geterr())
    assert source.describe(0) == ("in 1 worker process(es)" if trains else "in this process")


def test_an_env_that_needs_a_worker_and_cannot_reach_one_is_not_told_to_go_without():
    Path("assets").mkdir()
    with pytest.raises(oribi.OribiError, match=r"needs a worker process.*inside the env\.$"):
        find_env(functools.partial(Meddler, threading.Lock()), {}).examine(in_process=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_each_env_has_its_own_time_to_close(workers, monkeypatch):
    monkeypatch.setattr("oribi.envs.python.serial.SECONDS_TO_BEGIN", 1.0)
    with opened(SlowToClose, workers, count=6, pay=0.25):
        pass
    assert len(list(Path().glob("closed-*"))) == 6


@pytest.mark.parametrize("workers", [0, 1])
def test_an_env_that_never_closes_is_given_up(workers, monkeypatch):
    monkeypatch.setattr("oribi.envs.python.serial.SECONDS_TO_BEGIN", 0.1)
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


@pytest.mark.parametrize("workers", [0, 2])
def test_a_call_reaches_every_env_and_a_bad_one_is_no_restart(workers):
    wrappers = [functools.partial(gym.wrappers.TimeLimit, max_episode_steps=9)]
    with opened(Plain, workers, count=3, wrappers=wrappers, options={"restart": True}) as envs:
        assert envs.call("set_pay", 2, times=3) == [0, 1, 2]
        with pytest.raises(oribi.OribiError, match=r"no method 'set_pai'\. Did you mean 'set_pay'"):
            envs.call("set_pai", 1)
        with pytest.raises(oribi.OribiError, match=r"(?s)call of fail.*ZeroDivisionError: no such level"):
            envs.call("fail")
        with pytest.raises(oribi.OribiError, match="pay is not a method"):
            envs.call("pay")
        if workers:
            with pytest.raises(oribi.OribiError, match="argument of set_pay cannot be sent"):
                envs.call("set_pay", threading.Lock())
        assert run_steps(envs, 1)[-1].reward.tolist() == [6, 6, 6]
        assert not envs.take_events().faults


@pytest.mark.parametrize(("how", "workers"), [("raises", 0), ("exits", 1)])
def test_a_replacement_gets_every_call_again_in_order(how, workers):
    with opened(Fragile, workers, count=1, options={"restart": True}, how=how) as envs:
        envs.call("set_pay", 2)
        envs.call("raise_pay", 2)
        envs.call("raise_pay", 3)
        assert column(run_steps(envs, 4), "reward") == [0, 7, 7, 0, 7]


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: gym.wrappers.TimeLimit(env, 9)])
def test_one_object_cannot_be_two_envs(wrap):
    shared = Plain()
    with pytest.raises(oribi.OribiError, match="the very object that another env"):
        opened(lambda: wrap(shared))
    with opened(lambda: wrap(shared), count=1), pytest.raises(oribi.OribiError, match="the very object"):
        opened(lambda: wrap(shared), count=1)
