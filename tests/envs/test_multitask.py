import contextlib
import functools

import numpy as np
import pytest

import oribi
from batches import assert_same_steps, opened, play, run_steps
from odd_envs import Plain
from oribi.envs.batched import env_seeds, round_num_envs
from oribi.envs.lookup import SUITES, find_env
from oribi.experiments.reports import published as atari57
from oribi.types import map_tree
from support import train

PAYING = [functools.partial(Plain, pay=pay) for pay in (1, 10, 100)]


def test_every_stretch_of_envs_has_an_even_share_of_each_task():
    source = find_env(PAYING, {})
    with contextlib.closing(source.open(env_seeds(range(4, 11), 0), 0)) as envs:
        step = run_steps(envs, 1)[-1]
        assert envs.call("get", "index") == list(range(4, 11))
    assert envs.spec.tasks == ("odd_envs:Plain#0", "odd_envs:Plain#1", "odd_envs:Plain#2")
    assert (step.task.tolist(), step.task.dtype) == ([1, 2, 0, 1, 2, 0, 1], np.int32)
    assert step.reward.tolist() == (10**step.task).tolist()


def test_a_task_steps_among_others_as_it_does_alone():
    with opened(["CartPole-v1", "gymnasium.envs.classic_control:CartPoleEnv"], count=4) as both:
        together = run_steps(both, 30)
    seeds = env_seeds(range(0, 4, 2), 0)
    with contextlib.closing(find_env("CartPole-v1", {}).open(seeds, 1)) as alone:
        expected = run_steps(alone, 30)
    assert_same_steps([map_tree(lambda x: x[::2], step._replace(task=None)) for step in together], expected)


def test_atari_games_share_all_actions():
    with opened("Pong-v5,Breakout-v5") as envs:
        assert (envs.spec.choices, envs.spec.tasks, envs.shifting_frames) == ((18,), ("Pong-v5", "Breakout-v5"), 4)
        pong, breakout = play(envs, 2)[-1].observation
    assert (pong != breakout).any()


def test_suites_are_lists_of_tasks():
    assert list(find_env("atari-5", {}).tasks) == SUITES["atari-5"]
    assert SUITES["atari-57"] == list(atari57.references())
    assert find_env(["CartPole-v1"], {}).name == "CartPole-v1"


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("classic-control", r"from CartPole-v1 to Acrobot-v1, observation was float32 \(4,\).*now float32 \(6,\)"),
        ([], "list of envs is empty"),
        (["CartPole-v1", "CartPol-v0"], "Did you mean 'CartPole-v0'"),
    ],
)
def test_tasks_that_cannot_share_a_policy_are_refused(env, message):
    with pytest.raises(oribi.OribiError, match=message):
        train("impala", env)


def test_num_envs_suits_the_tasks():
    source = find_env(PAYING, {})
    assert (round_num_envs(source, 32, is_given=False), round_num_envs(source, 32, is_given=True)) == (33, 32)
    with pytest.raises(oribi.OribiError, match="too few for 3 tasks"):
        round_num_envs(source, 2, is_given=True)
