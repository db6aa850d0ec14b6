"""Steps are checked as they are read, and actions are kept within each copy's own spaces."""

import contextlib
import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import oribi
from batches import opened, run_steps
from odd_envs import Plain
from oribi.envs.lookup import find_env
from support import flat, train
from toy_envs import Corridor, Counter


@pytest.mark.parametrize(
    ("final_info", "mask"),
    [(None, [1, 0]), ({"action_mask": [0, 0]}, [0, 0]), ({}, [1, 1]), ({"action_mask": None}, [1, 1])],
)
def test_a_time_limit_keeps_the_final_states_mask_if_there_is_one(final_info, mask):
    with opened(Corridor, final_info=final_info) as envs:
        last = run_steps(envs, 2)[-1]
    assert last.truncated.all() and last.action_mask.tolist() == [mask] * 2


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("nan", r"observation\['count'\] contains nan"),
        ("shape", r"observation\['count'\] has shape \(2,\), but its space says \(1,\)"),
        ("infinite", "the reward is inf"),
    ],
)
def test_a_broken_contract_is_no_restart_and_names_env_step_and_key(how, message):
    with (
        opened(Counter, options={"restart": True}, at=7, how=how) as envs,
        pytest.raises(oribi.OribiError, match=rf"toy_envs:Counter \(env 0, step 7\): {message}"),
    ):
        run_steps(envs, 20)


def test_a_broken_contract_saves_and_stops_the_run():
    with pytest.raises(oribi.OribiError, match=r"env 0, step 7\).*contains nan"):
        train("impala", Counter, 1000, env_kwargs={"at": 7, "how": "nan"}, out="run")
    assert np.isfinite(flat(oribi.load("run").params)).all()


def with_spaces(observation=None, action=None, index=0):
    env = Plain(index=index)
    env.observation_space, env.action_space = observation or env.observation_space, action or env.action_space
    return env


@pytest.mark.parametrize(
    ("differing", "workers", "message"),
    [
        (lambda index: Plain() if index < 2 else with_spaces(spaces.Box(-1, 1, (3,))), 0, r"observation was .*\(2,\)"),
        (lambda index: with_spaces(action=spaces.Discrete(3 + index // 2)), 0, "action was 3 choices and is now 4"),
        (lambda index: with_spaces(action=spaces.Discrete(3, start=index // 2)), 2, "is now 3 choices from 1"),
    ],
)
def test_copies_with_other_spaces_are_named(differing, workers, message, monkeypatch):
    monkeypatch.setattr(with_spaces, "__module__", "__main__")  # so that it reaches workers by value
    with pytest.raises(oribi.OribiError, match=rf"\(env 2, step 0\): its spaces are not those of the run.*{message}"):
        opened(differing, workers, count=4)


def for_training(env, wrappers=()):
    source, _ = find_env(env, {}, wrappers=wrappers).examine(in_process=True)
    return contextlib.closing(source.open({0: 0, 1: 1}, 0))


def valve(low, high):
    return with_spaces(action=spaces.Box(low, high, (1,)))


def actions_taken(envs, value):
    envs.reset()
    envs.step(np.full((2, 1), value, np.float32))
    return np.ravel(envs.call("get", "action")).tolist()


def test_a_copy_with_narrower_bounds_gets_actions_within_them():
    with for_training(lambda index: valve(-1, 1 - index / 2)) as envs:
        assert actions_taken(envs, 1) == [1, 0.5]
        assert not envs.take_events().warnings


@pytest.mark.parametrize(
    ("env", "high"),
    [
        (lambda index: valve(0, 1 + 19 * index), 20),
        ([lambda: valve(0, 1), lambda: valve(0, 20)], 20),
        ([lambda: valve(0, 1), lambda: valve(0, 0.5)], 0.5),
    ],
)
def test_copies_and_tasks_with_other_bounds_are_refused_until_they_are_rescaled(env, high):
    with pytest.raises(oribi.OribiError, match="RescaleAction") as refusal:
        for_training(env)
    advised = eval(str(refusal.value).partition("wrappers=")[2][:-1], {"functools": functools, "gymnasium": gym})
    with for_training(env, advised) as envs:
        np.testing.assert_allclose([actions_taken(envs, -1), actions_taken(envs, 1)], [[0, 0], [1, high]], atol=1e-5)


def test_a_trained_policy_may_act_in_wider_bounds_with_a_warning():
    with opened(lambda: valve(-1, 1)) as narrow, opened(lambda: valve(-2, 2)) as envs:
        envs.conform_to(narrow.spec)
        assert actions_taken(envs, 1) == [1, 1]
        assert "beyond the bounds" in envs.take_events().warnings[0]


@pytest.mark.parametrize("as_tasks", [False, True])
def test_an_env_with_more_symbols_than_the_first_is_refused(as_tasks):
    def grid(index):
        return with_spaces(spaces.Box(0, 3 + index, (2, 2), np.uint8))

    with pytest.raises(oribi.OribiError, match=r"observation is .*\[0, 4\], which reaches beyond.*widest bounds"):
        for_training([lambda: grid(0), lambda: grid(1)] if as_tasks else grid)


def test_a_copy_with_a_mask_that_the_first_lacks_is_refused():
    class Masked(Plain):
        def action_masks(self):
            return [1, 0, 1] if self.index else None

    with pytest.raises(oribi.OribiError, match=r"env 1.*Offer one in every env"):
        for_training(Masked)


class Changing(Plain):
    def __init__(self, space, change):
        super().__init__()
        self.action_space, self.change = space, change

    def reset(self, **options):
        if hasattr(self, "time"):
            self.change(self)
        return super().reset(**options)


@pytest.mark.parametrize(
    "change",
    [
        lambda env: setattr(env, "action_space", spaces.Discrete(2)),
        lambda env: setattr(env.action_space, "n", 5),
        lambda env: setattr(env, "observation_space", spaces.Box(-1, 1, (3,))),
    ],
)
def test_spaces_that_change_on_a_later_reset_are_named(change):
    with opened(Changing, space=spaces.Discrete(4), change=change) as envs:
        run_steps(envs, 5)
        with pytest.raises(oribi.OribiError, match="its spaces are not those of the run"):
            envs.step(np.zeros(2, int))


def test_bounds_that_shrink_on_a_later_reset_hold():
    with opened(
        Changing, count=1, space=spaces.Box(-1, 1, (1,)), change=lambda env: env.action_space.high.fill(0.25)
    ) as envs:
        envs.reset()
        for _ in range(7):
            envs.step(np.ones((1, 1), np.float32))
        assert envs.call("get", "action") == [0.25]


def test_copies_that_fill_one_array_show_their_own_starts():
    class Buffered(Plain):
        buffer = np.zeros(2, np.float32)

        def observe(self):
            self.buffer[:] = self.index
            return self.buffer

    with opened(Buffered) as envs:
        assert envs.reset().observation.tolist() == [[0, 0], [1, 1]]
