"""Leaning finds a first reward, and then stands aside."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import oribi
from support import AGENTS, flat, train
from toy_envs import UNIT, Sampler


class Throttle(gym.Env):
    """Pays for each step at a speed of 10 or more. One action of four raises the speed, and the others lower it."""

    observation_space, action_space = spaces.Box(0, 4, (1,)), spaces.Discrete(4)

    def __init__(self, throttle):
        self.throttle = throttle

    def reset(self, *, seed=None, options=None):
        self.speed = self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.speed, self.time = max(0, self.speed + (1 if action == self.throttle else -2)), self.time + 1
        return np.float32([self.speed / 10]), float(self.speed >= 10), False, self.time == 40, {}


def last_return(throttle, lean_steps):
    agent = oribi.Impala(unroll_length=16, batch_size=8, learning_rate=2e-2, discount=0.9, lean_steps=lean_steps)
    run = train(agent, Throttle, 40_000, num_envs=8, env_kwargs={"throttle": throttle})
    return run.metrics[-1]["episode_return"]


@pytest.mark.parametrize("throttle", [pytest.param(0, marks=pytest.mark.thorough), 3])
def test_a_reward_that_takes_holding_an_action_is_found_and_kept(throttle):
    assert last_return(throttle, lean_steps=3_000) > 25  # of 31


@pytest.mark.thorough
def test_without_leaning_it_is_not_found():
    assert last_return(3, lean_steps=None) == 0


@pytest.mark.thorough
@pytest.mark.parametrize(("lean_steps", "env_kwargs"), [(40, {}), (1, {"action_space": UNIT})])
def test_it_changes_nothing_after_a_reward_or_for_continuous_actions(lean_steps, env_kwargs):
    agents = AGENTS["impala"], AGENTS["impala"].replace(lean_steps=lean_steps)
    plain, leaning = (flat(train(agent, Sampler, 200, env_kwargs=env_kwargs).policy.params) for agent in agents)
    assert_allclose(leaning, plain, atol=1e-5)
