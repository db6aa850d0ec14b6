"""PopArt keeps each task's values as its scale moves, and learns tasks whose rewards differ a thousandfold."""

import functools

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import oribi
from oribi.agents import popart
from support import small_network, train


def test_the_moments_follow_each_tasks_targets_and_the_values_stay_what_they_were():
    rng, task = np.random.default_rng(0), np.array([[0, 0, 1, 1]] * 8)
    layer = {"kernel": rng.normal(size=(5, 3)), "bias": rng.normal(size=3)}
    params = {
        "parts": {
            "task_values": layer,
            "task_moments": {"updates": np.zeros(3), "mean": np.zeros(3), "deviation": np.ones(3)},
        }
    }

    def values(parts, features=rng.normal(size=(4, 5))):  # noqa: B008
        normalized = features @ parts["task_values"]["kernel"] + parts["task_values"]["bias"][None]
        return normalized * parts["task_moments"]["deviation"][None] + parts["task_moments"]["mean"][None]

    @jax.jit
    def update(params, targets):
        return popart.next_params(params, jax.tree.map(jax.numpy.mean, popart.target_metrics(targets, task, 3)))

    seen = rng.normal(3, 1, (4, 8, 4)) * np.where(task == 1, 1000, 1)
    params = jax.device_get(update(params, seen[0]))
    before = values(params["parts"])
    for targets in seen[1:]:
        params = jax.device_get(update(params, targets))
    moments = params["parts"]["task_moments"]
    assert_allclose(values(params["parts"]), before, rtol=1e-4)
    assert_allclose(moments["mean"], [seen[..., :2].mean(), seen[..., 2:].mean(), 0], rtol=1e-4)
    assert_allclose(moments["deviation"], [seen[..., :2].std(), seen[..., 2:].std(), 1], rtol=1e-4)


def moments_after(*batches):
    """The mean and the deviation of one task after each batch of targets."""
    moments = {"updates": np.zeros(1), "mean": np.zeros(1), "deviation": np.ones(1)}
    params = {"parts": {"task_values": {"kernel": np.zeros((1, 1)), "bias": np.zeros(1)}, "task_moments": moments}}
    for targets in np.float32(batches):
        params = popart.next_params(params, jax.tree.map(np.mean, popart.target_metrics(targets, np.zeros(2), 1)))
        yield [params["parts"]["task_moments"][name].item() for name in ("mean", "deviation")]


def test_a_tasks_scale_stays_one_until_its_first_reward_and_is_never_one_of_rounding_errors():
    assert_allclose(list(moments_after([0, 0], [0, 0], [0, 6])), [[0, 1], [0, 1], [3, 3]])
    assert_allclose(list(moments_after([-50, -50])), [[-50, 0.5]])


class Noisy(gym.Env):
    """Shows its task and one of four cues, and pays `scale` for the cue's action, with as much noise."""

    observation_space, action_space = spaces.Box(0, 1, (5,)), spaces.Discrete(4)

    def __init__(self, scale):
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(4))
        self.shown = np.append(np.eye(4)[self.cue], self.scale > 1)
        return self.shown, {}

    def step(self, action):
        right = action == (self.cue if self.scale > 1 else 3 - self.cue)
        return self.shown, self.scale * (right + self.np_random.normal(0, 0.3)), True, False, {}


@pytest.mark.parametrize("with_popart", [True, False])
def test_only_with_popart_is_the_task_of_small_rewards_learned_too(with_popart):
    agent = oribi.Impala(unroll_length=4, batch_size=16, popart=with_popart)
    tasks = [functools.partial(Noisy, 1.0), functools.partial(Noisy, 1000.0)]
    policy = train(agent, tasks, 8000, small_network(dense=(32,)), num_envs=16).policy
    small, large = (np.append(np.eye(4), np.full((4, 1), flag), axis=1) for flag in (0, 1))
    assert policy.act(large, greedy=True, task=1).tolist() == [0, 1, 2, 3]
    assert_allclose(policy.env_value, 1000, rtol=0.3)
    assert (policy.act(small, greedy=True).tolist() == [3, 2, 1, 0]) == with_popart
    assert np.allclose(policy.env_value, 1, rtol=0.3) == with_popart
