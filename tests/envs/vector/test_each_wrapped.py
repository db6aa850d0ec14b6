import concurrent.futures
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

import oribi
from batches import assert_same_steps, column, opened, run_steps
from odd_envs import Twice

TRIPLE = partial(wrappers.TransformReward, func=lambda reward: 3 * reward)


class Mirror(gym.ActionWrapper):
    def action(self, action):
        return 1 - action


class Bonus(gym.RewardWrapper):
    bonus = 0

    def reward(self, reward):
        return reward + self.bonus

    def set_bonus(self, bonus):
        self.bonus = bonus


def test_a_wrapper_changes_the_actions_of_envpools_envs():
    with opened("CartPole-v1") as bare, opened("CartPole-v1", wrappers=[Mirror]) as mirrored:
        assert_same_steps(run_steps(mirrored, 25, action=1), run_steps(bare, 25, action=0))


@pytest.mark.parametrize("backend", ["envpool", "gymnasium"])
def test_wrappers_may_repeat_steps_end_episodes_and_change_spaces(backend):
    stack = [
        Twice,
        partial(wrappers.TimeLimit, max_episode_steps=3),
        partial(wrappers.FrameStackObservation, stack_size=2),
    ]
    with opened("CartPole-v1", backend=backend, wrappers=stack) as envs:
        steps = run_steps(envs, 7)
    assert column(steps, "reward") == [0, 2, 2, 2] * 2
    assert column(steps, "game_over") == column(steps, "truncated") == [0, 0, 0, 1] * 2
    pushes = np.round([step.observation[1, :, 1] / -0.195 for step in steps])  # Each takes about 0.2 off the speed.
    assert pushes.tolist() == [[0, 0], [0, 2], [2, 4], [4, 6]] * 2


def test_envs_of_one_pool_may_take_different_numbers_of_steps():
    with opened("CartPole-v1", count=8) as bare, opened("CartPole-v1", count=8, wrappers=[Twice]) as wrapped:
        plain, doubled = run_steps(bare, 24), run_steps(wrapped, 16)

    def first_two_scores(steps, row):
        return np.cumsum(column(steps, "reward", row))[column(steps, "game_over", row)][:2].tolist()

    assert {first_two_scores(plain, row)[0] % 2 for row in range(8)} == {0, 1}
    assert all(first_two_scores(plain, row) == first_two_scores(doubled, row) for row in range(8))


def test_lives_and_games_stay_apart_under_a_wrapper():
    with opened("Breakout-v5", count=1) as bare, opened("Breakout-v5", count=1, wrappers=[Bonus]) as wrapped:
        steps = run_steps(wrapped, 150, action=1)
        assert_same_steps(steps, run_steps(bare, 150, action=1))
    assert sum(column(steps, "terminated")) > sum(column(steps, "game_over")) == 1


def test_wrapped_envs_may_pass_from_one_thread_to_another():
    with opened("CartPole-v1", wrappers=[TRIPLE]) as envs, concurrent.futures.ThreadPoolExecutor() as threads:
        assert (
            column(threads.submit(run_steps, envs, 1).result(), "reward")
            == column(run_steps(envs, 1), "reward")
            == [0, 3]
        )


def test_a_call_reaches_the_wrappers_of_envpools_envs():
    with opened("CartPole-v1", wrappers=[Bonus]) as envs:
        assert envs.call("set_bonus", 2) == [None, None]
        assert run_steps(envs, 1)[-1].reward.tolist() == [3, 3]


class OneLevel(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=7)


class Tilted(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed, options={"low": 0.1, "high": 0.1})


def without_force(env):
    env.unwrapped.force_mag = 0.0
    return env


@pytest.mark.parametrize(
    ("wrapper", "has_effect"),
    [
        (OneLevel, lambda start, after: (start[0] == start[1]).all()),
        (Tilted, lambda start, after: (start == np.float32(0.1)).all()),
        (without_force, lambda start, after: abs(after - start)[:, 1].max() < 0.01),
        (lambda env: env.unwrapped.gravity and env, lambda start, after: True),
    ],
)
def test_what_a_wrapper_cannot_do_to_envpools_envs_is_refused_and_works_on_gymnasiums(wrapper, has_effect):
    with pytest.raises(oribi.OribiError, match="backend='gymnasium'"):
        opened("CartPole-v1", wrappers=[wrapper])
    with opened("CartPole-v1", backend="gymnasium", wrappers=[wrapper]) as envs:
        assert has_effect(*(step.observation for step in run_steps(envs, 1)))
