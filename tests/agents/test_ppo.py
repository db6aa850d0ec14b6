"""PPO's correction for stale data. test_metrics.py counts its epochs."""

import dataclasses

import jax
import numpy as np
from agent_inputs import CONTEXT, loss_inputs, model_and_params
from gymnasium import spaces
from numpy.testing import assert_allclose

from oribi.agents.agent import make_batch
from oribi.types import Trajectory
from support import AGENTS, flat


def test_ppo_corrects_stale_data():
    agent = AGENTS["ppo"]
    model, params, state, batch = loss_inputs(agent)

    @jax.jit
    def largest_advantage(actor_log_probs):
        changed = dataclasses.replace(batch, extras={"log_prob": actor_log_probs})
        return abs(agent.prepare(model, params, state, changed)["advantages"]).max()

    assert largest_advantage(batch.extras["log_prob"]) > 0.1
    assert largest_advantage(batch.extras["log_prob"] + 50) < 1e-6


def test_on_stale_data_ppos_baseline_adds_nothing_to_the_expected_gradient():
    """Both actions of a stale actor are in the batch, and their gradients are weighted by how often it takes them."""
    agent = AGENTS["ppo"].replace(entropy_weight=0, value_weight=0)
    model, params = model_and_params(agent, action_space=spaces.Discrete(2))
    head = params["weights"]["shared"]["head"]
    head["outputs"] = jax.tree.map(np.zeros_like, head["outputs"])
    steps, actor = model.spec.dummy_step(2, 2), np.array([[0.9, 0.5]], np.float32)
    steps.reward[1] = 1
    steps.first[1], steps.previous_action[1, 1] = False, 1
    stale = {"log_prob": np.log(actor)}  # Both are at least the learner's 0.5, so neither ratio is capped.
    batch = make_batch(agent, Trajectory(steps, stale, model.initial_memory(2)))

    @jax.jit
    @jax.grad
    def gradient(params, shift):
        state = {"advantage": shift, "advantage_square": shift**2 + 1}
        extras = stale | jax.lax.stop_gradient(agent.prepare(model, params, state, batch))
        losses = agent.loss(model, params, state, dataclasses.replace(batch, extras=extras), CONTEXT).per_step
        return (actor * losses).sum()

    assert_allclose(flat(gradient(params, 5.0)), flat(gradient(params, 0.0)), atol=1e-5)
