import contextlib
import dataclasses
import re

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit

import oribi
from batches import opened, run_steps
from odd_envs import LateMask, Plain
from oribi.envs.lookup import find_env
from oribi.envs.spaces import describe_spaces, encode_mask
from oribi.specs import Spec
from support import train
from toy_envs import UNIT


@pytest.mark.parametrize("mask", [[1, 0, 0, 1, 1], (np.array([1, 0]), np.array([0, 1, 1])), [[1, 0], [0, 1, 1]]])
def test_a_mask_may_be_flat_or_in_parts(mask):
    spec = describe_spaces(UNIT, spaces.MultiDiscrete([2, 3]), {"action_mask": mask})
    assert encode_mask(spec, None, {"action_mask": mask}).tolist() == [True, False, False, True, True]


LEGAL = np.array([True, False, True])


def offering(**members):
    return type("Offering", (Plain,), members)


def in_info(name, value):
    return offering(info=lambda self: {name: value})


def in_observation(*keys):
    space, value = spaces.Box(0, 1, (3,)), LEGAL.astype(np.float32)
    for key in reversed(keys):
        space, value = spaces.Dict({key: space, "other": spaces.Discrete(2)}), {key: value, "other": 0}

    def make():
        env = offering(observe=lambda self: value)()
        env.observation_space = space
        return env

    return make


WAYS = {
    "action_masks()": offering(action_masks=lambda self: LEGAL),
    "valid_action_mask()": offering(valid_action_mask=lambda self: LEGAL.tolist()),
    "info['action_mask']": in_info("action_mask", [1, 0, 1]),
    "info['action_masks']": in_info("action_masks", LEGAL),
    "info['legal_actions']": in_info("legal_actions", [2, 0]),
    "info['avail_actions']": in_info("avail_actions", [1, 0, 1]),
    "observation['legal_action_mask']": in_observation("legal_action_mask"),
    "observation['agent']['action_mask']": in_observation("agent", "action_mask"),
}


ONLY_ALONE = {
    "legal_actions()": offering(legal_actions=lambda self: {0, 2}),
    "the attribute action_mask": offering(action_mask=LEGAL),
}


@pytest.mark.parametrize(("origin", "batched"), [*((o, False) for o in WAYS | ONLY_ALONE), *((o, True) for o in WAYS)])
def test_a_mask_is_found_wherever_envs_commonly_offer_one(origin, batched):
    def make():
        return TimeLimit((WAYS | ONLY_ALONE)[origin](), 3)

    with opened(SyncVectorEnv([make] * 2) if batched else make) as envs:
        steps = run_steps(envs, 5)
    assert Spec.from_json(envs.spec.to_json()).mask_origin == origin
    assert all(step.action_mask.tolist() == [LEGAL.tolist()] * 2 for step in steps)
    shown, _ = make().reset()
    assert encode_mask(envs.spec, shown, {"action_mask": LEGAL}).tolist() == LEGAL.tolist()  # as a policy reads it


def examined(env, in_process=True, **kwargs):
    return find_env(env, kwargs).examine(in_process)


@pytest.mark.parametrize(
    ("env", "in_process"),
    [(LateMask, True), (LateMask, False), (lambda: SyncVectorEnv([LateMask]), True), ([LateMask, LateMask], True)],
)
def test_a_mask_that_the_first_reset_lacks_is_found_and_a_step_without_one_allows_everything(env, in_process):
    source, spec = examined(env, in_process)
    stored = Spec.from_json(spec.to_json())
    for each in (source, find_env(env, {}).for_policy(stored)):  # as in training, and as in an evaluation
        with contextlib.closing(each.open({0: 0, 1: 1}, 0)) as envs:
            envs.conform_to(stored)
            assert [step.action_mask[1].sum() for step in run_steps(envs, 7)] == [3, 2, 3, 2, 3, 3, 3, 2]


def test_a_run_that_was_trained_without_a_late_mask_resumes_with_legal_actions():
    source, spec = examined(LateMask)
    with contextlib.closing(source.open({0: 0}, 0)) as envs:
        envs.conform_to(dataclasses.replace(spec, mask_source=None, mask_origin=""))
        assert run_steps(envs, 5, action=1)[-1].terminated.all()
        assert "trained without" in envs.take_events().warnings[0]


def test_a_run_with_a_late_mask_trains_resumes_and_is_evaluated():
    for steps in (40, 80):
        run = train("impala", LateMask, steps, max_restarts=0, out="run")
    assert (run.steps, oribi.evaluate(oribi.load("run"), LateMask, 4).returns) == (80, [5] * 4)


@pytest.mark.parametrize("batched", [False, True])
def test_a_mask_that_comes_later_still_is_refused(batched):
    source, spec = examined((lambda: SyncVectorEnv([lambda: LateMask(3)])) if batched else lambda: LateMask(3))
    assert spec.mask_source is None
    with (
        contextlib.closing(source.open({0: 0}, 0)) as envs,
        pytest.raises(oribi.OribiError, match=r"step 3\): info.*with all ones"),
    ):
        run_steps(envs, 3)


def test_examining_takes_no_step_in_an_object_that_will_train():
    env = SyncVectorEnv([Plain])
    examined(env)
    assert env.envs[0].time == 0


@pytest.mark.parametrize("batched", [False, True])
def test_a_policy_that_was_trained_without_the_mask_is_kept_to_it_with_a_warning(batched):
    env = in_info("action_mask", LEGAL)
    with opened(SyncVectorEnv([env]) if batched else env, count=1) as envs:
        envs.conform_to(dataclasses.replace(envs.spec, mask_source=None))
        run_steps(envs, 1, action=1)
        assert envs.call("get", "action") in ([0], [2])
        (warning,) = envs.take_events().warnings
    assert "trained without" in warning


@pytest.mark.parametrize("env", [in_info("valid_actions", ["north", "south"]), offering(action_mask=True)])
def test_what_only_looks_like_a_mask_is_not_dropped_silently(env):
    with opened(env) as envs:
        assert run_steps(envs, 1)[-1].action_mask is None
        (warning,) = envs.take_events().warnings
    assert "is not used as a mask" in warning


@pytest.mark.parametrize("origin", [origin for origin in WAYS if "mask" in origin])
def test_a_mask_of_another_size_than_the_action_is_refused(origin):
    def make():
        env = WAYS[origin]()
        env.action_space = spaces.Discrete(4)
        return env

    with pytest.raises(oribi.OribiError, match=re.escape(origin) + " has 3 entries.*one entry for each choice"):
        opened(make)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("later", "message"), [({}, "mask is missing"), ({"action_mask": ~LEGAL & LEGAL}, "allows nothing")]
)
def test_a_mask_that_fails_later_is_named(later, message, batched):
    env = offering(info=lambda self: later if self.time else {"action_mask": LEGAL})
    with opened(SyncVectorEnv([env] * 2) if batched else env) as envs, pytest.raises(oribi.OribiError, match=message):
        run_steps(envs, 1)
