import functools
import threading

import gymnasium as gym
import pytest

import oribi
from batches import column, opened, run_steps
from odd_envs import Fragile, Plain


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
