"""Running statistics describe what the envs gave, whatever is learned from."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import oribi
from oribi.runtime.learn import reward_scale
from support import AGENTS, SMALL, flat, small_network
from toy_envs import Sampler


class RarePrize(gym.Env):
    """Pays `prize`, and shows that it has, once in 50 steps. Prioritised replay seeks those steps out."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, prize=1.0):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return [0], {}

    def step(self, action):
        self.time += 1
        prize = self.prize * (self.time % 50 == 25)
        return [prize], prize, False, False, {}


def final_state(name, steps=1200, **settings):
    agent = AGENTS[name].replace(normalize_rewards=True)
    with oribi.Trainer(agent, RarePrize, steps=steps, network=small_network(), **SMALL | settings) as trainer:
        list(trainer)
    return trainer._components.learner.get_state().arrays


@pytest.mark.parametrize(("name", "layout"), [("ppo", {}), ("r2d2", {"num_envs": 3, "actors": 2, "devices": 2})])
def test_each_step_counts_once_whatever_the_epochs_and_the_priorities(name, layout):
    state = final_state(name, **layout)
    for moments in (state["rewards"], state["params"]["normalizer"]["0"]):
        assert moments["count"] == 1200
        assert flat([moments["mean"], moments["variance"]]) == pytest.approx([0.02, 0.02 * 0.98], rel=1e-3)


def test_replay_takes_the_size_of_rewards_where_no_observation_is_normalised():
    agent, symbols = AGENTS["r2d2"].replace(normalize_rewards=True), spaces.Tuple([spaces.Discrete(3)] * 2)
    with oribi.Trainer(agent, lambda: Sampler(symbols), steps=64, network=small_network(), **SMALL) as trainer:
        list(trainer)
    state = trainer._components.learner.get_state().arrays
    assert state["rewards"]["count"] == trainer.steps and not state["params"]["normalizer"]


def test_before_the_first_reward_its_size_counts_as_one():
    agent, moments = oribi.R2D2(normalize_rewards=True), final_state("ppo", steps=64)["rewards"]
    assert (moments["count"], moments["variance"]) == (64, 0)
    assert reward_scale(agent, moments) == pytest.approx(0.1)
    assert reward_scale(agent, moments | {"variance": np.float32(1e-8)}) == pytest.approx(1000, rel=1e-3)


def test_a_value_whose_square_overflows_leaves_the_statistics_finite():
    assert np.isfinite(flat(final_state("ppo", steps=200, env_kwargs={"prize": 1e30}))).all()
