"""Running statistics of rewards and observations. Give them each step once, as it comes from the envs."""

import math

import jax
import jax.numpy as jnp

from oribi.agents import Agent
from oribi.agents.settings import make_batch
from oribi.networks import normalizer
from oribi.networks.building.places import NORMALIZER
from oribi.networks.built_model import BuiltModel
from oribi.runtime.learning.state import sum_over_devices
from oribi.steps import Trajectory
from oribi.trees import Tree

_NORMALIZED_REWARD_SIZE = 0.1  # keeps values of order 1 to 10 at the usual discounts
_LEAST_SQUARE = 1e-12


def reward_scale(agent: Agent, moments: normalizer.Moments) -> jax.Array | float:
    """The factor on the rewards that the agent learns from. Until one has been seen, their size counts as 1."""
    if not agent.normalize_rewards:
        return 1.0
    mean_square = moments["variance"] + moments["mean"] ** 2
    return _NORMALIZED_REWARD_SIZE * jax.lax.rsqrt(jnp.where(mean_square > 0, mean_square + _LEAST_SQUARE, 1.0))


def plain_reward_scale(normalize_rewards: bool, moments: normalizer.Moments) -> float:
    """The same as a Python number, for which nothing is compiled."""
    if not normalize_rewards:
        return 1.0
    mean_square = float(moments["variance"]) + float(moments["mean"]) ** 2
    return _NORMALIZED_REWARD_SIZE / math.sqrt(mean_square + _LEAST_SQUARE if mean_square > 0 else 1.0)


def observe_rewards(agent: Agent, moments: normalizer.Moments, trajectory: Trajectory) -> normalizer.Moments:
    """The rewards' moments, with those of every device's trajectory merged in."""
    if not agent.normalize_rewards:
        return moments
    rewards = make_batch(agent, trajectory).rewards
    return _unless_overflowed(normalizer.update_moments(moments, rewards, trajectory.valid, sum_over_devices), moments)


def observe_observations(model: BuiltModel, moments: Tree, trajectory: Trajectory) -> Tree:
    """The normaliser's moments, with the observations of every device's trajectory merged in."""
    if not model.normalizer.active or NORMALIZER in model.frozen:
        return moments
    acted_on = jax.tree.map(lambda x: x[:-1], trajectory.steps.observation)
    updated = model.normalizer.update(moments, acted_on, trajectory.valid, sum_over_devices)
    return {name: _unless_overflowed(updated[name], moments[name]) for name in moments}


def _unless_overflowed(new: normalizer.Moments, old: normalizer.Moments) -> normalizer.Moments:
    """A finite value can have an infinite square, which would spoil the moments for good."""
    finite = jnp.isfinite(new["variance"]).all()
    return {name: jnp.where(finite, new[name], old[name]) for name in old}
