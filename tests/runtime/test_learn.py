"""`learn` as a pure function, and the running statistics, which describe what the envs gave."""

import functools

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from oribi.agents import Context, Loss
from oribi.agents.agent import make_batch
from oribi.runtime import trajectories
from oribi.runtime.gradient import AXIS, Chunking
from oribi.runtime.learn import LearnerState, WholeBatch, deal_minibatches, learn, plain_reward_scale, reward_scale
from support import (
    AGENTS,
    SMALL,
    collect_batch,
    experiment,
    flat,
    learner_state,
    raw_gradient,
    small_network,
    with_plain_descent,
)
from toy_envs import Sampler


def dealt(state, unrolls, epochs, minibatches, devices=1):
    """Each update's unrolls, numbered within the whole batch."""
    share = unrolls // devices

    def on_device(device):
        return device * share + deal_minibatches(state, share, epochs, minibatches)

    return np.concatenate(jax.jit(jax.vmap(on_device, axis_name=AXIS))(np.arange(devices)), axis=1)


def bare_state(seed, updates=0):
    return LearnerState(None, None, None, np.int32(updates), np.array([seed, 1], np.uint32), None, {})


def test_each_epoch_deals_every_unroll_once_and_alike_on_any_number_of_devices():
    seed, epochs, minibatches, groups_each = 0, 4, 3, 2
    unrolls = 4 * groups_each * minibatches
    one, four = (dealt(bare_state(seed), unrolls, epochs, minibatches, devices) for devices in (1, 4))
    assert_array_equal(four, one)
    by_epoch = one.reshape(epochs, unrolls)
    assert_array_equal(np.sort(by_epoch), np.tile(np.arange(unrolls), (epochs, 1)))
    assert len(np.unique(by_epoch, axis=0)) == epochs
    assert (dealt(bare_state(seed, updates=1), unrolls, epochs, minibatches) != one).any()


def test_an_unroll_is_as_likely_in_one_minibatch_as_in_another():
    holds_first = (dealt(bare_state(0), 8, 4000, 4) == 0).any(1).reshape(4000, 4)
    assert_allclose(holds_first.mean(0), 0.25, atol=0.02)


def test_one_call_prepares_once_and_then_descends_on_each_minibatch_in_turn():
    # Plain descent at a rate of 1 is stable only under a light value loss.
    settings = {"batch_size": 5, "normalize_advantages": False, "normalize_rewards": False, "value_weight": 2e-4}
    built = experiment(with_plain_descent(AGENTS["ppo"].replace(**settings)), Sampler, devices=2)
    agent, model, state = built.config.agent, built.model, LearnerState(**learner_state(built))
    trajectory = collect_batch(built, 5)
    extras = jax.jit(lambda: agent.prepare(model, state.params, state.agent, make_batch(agent, trajectory)))()
    prepared = trajectories.pad(trajectory._replace(extras=trajectory.extras | jax.device_get(extras)), 6)

    @jax.jit
    @jax.grad
    def gradient(weights, minibatch):
        loss = agent.loss(model, state.params | {"weights": weights}, state.agent, make_batch(agent, minibatch), None)
        return loss.per_step.sum() / minibatch.valid.sum()

    weights = state.params["weights"]
    for unrolls in dealt(state, 6, epochs=2, minibatches=2):
        weights = jax.tree.map(np.subtract, weights, gradient(weights, trajectories.take(prepared, unrolls)))
    assert_allclose(raw_gradient(built, trajectory), flat(state.params["weights"]) - flat(weights), atol=1e-4)
    assert built.loop.learner.updates == learner_state(built)["updates"] == 4


@pytest.mark.thorough  # The compiled loop's tests scan it too.
def test_learn_has_no_side_effects_and_can_be_scanned():
    built = experiment(AGENTS["ppo"], Sampler)
    state = LearnerState(**learner_state(built))
    batch = WholeBatch(collect_batch(built, 4), np.ones(4, np.float32))
    on_device = jax.device_put(batch)
    once = functools.partial(
        learn,
        built.config.agent,
        built.model,
        fresh=True,
        minibatches=built.config.agent.passes()[1],
        chunking=Chunking(),
    )

    def three_times(_):
        return jax.lax.scan(
            lambda state, _: (once(state, on_device, built.loop.scheduler.hparams)[0], None), state, length=3
        )[0]

    attributes = dict(vars(built.model))
    with jax.checking_leaks():
        scanned = jax.jit(jax.vmap(three_times, axis_name=AXIS))(np.zeros(1))
    assert all(vars(built.model)[name] is attributes[name] for name in vars(built.model))
    for _ in range(3):
        built.loop.learner.learn(batch, built.loop.scheduler.hparams)
    assert_allclose(flat(scanned._asdict()), flat(learner_state(built)), rtol=1e-4, atol=1e-5)


def test_priorities_come_back_in_the_order_of_the_batch():
    class Tagged(oribi.Agent):
        def passes(self):
            return 2, 3

        def loss(self, model, params, state, batch, context: Context):
            return Loss(jnp.zeros(batch.valid.shape), priorities=batch.extras["log_prob"][0])

    built = experiment(Tagged(unroll_length=2, batch_size=7), Sampler, devices=2)
    trajectory = trajectories.broadcast(built.loop.learner._dummy_batch, 2, 7)
    tagged = trajectory._replace(extras={"log_prob": np.tile(np.arange(7, dtype=np.float32), (2, 1))})
    priorities = built.loop.learner.learn(WholeBatch(tagged, 1.0), built.loop.scheduler.hparams)
    assert np.ravel(priorities)[:7].tolist() == list(range(7))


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


def final_state(name, steps=600, **settings):
    agent = AGENTS[name].replace(normalize_rewards=True)
    with oribi.Trainer(agent, RarePrize, steps=steps, network=small_network(), **SMALL | settings) as trainer:
        list(trainer)
    return trainer._loop.learner.get_state().arrays


@pytest.mark.parametrize(("name", "layout"), [("ppo", {}), ("r2d2", {"num_envs": 3, "actors": 2, "devices": 2})])
def test_each_step_counts_once_whatever_the_epochs_and_the_priorities(name, layout):
    state = final_state(name, **layout)
    for moments in (state["rewards"], state["params"]["normalizer"]["0"]):
        assert moments["count"] == 600
        assert flat([moments["mean"], moments["variance"]]) == pytest.approx([0.02, 0.02 * 0.98], rel=1e-3)


def test_replay_takes_the_size_of_rewards_where_no_observation_is_normalised():
    agent, symbols = AGENTS["r2d2"].replace(normalize_rewards=True), spaces.Tuple([spaces.Discrete(3)] * 2)
    with oribi.Trainer(agent, lambda: Sampler(symbols), steps=64, network=small_network(), **SMALL) as trainer:
        list(trainer)
    state = trainer._loop.learner.get_state().arrays
    assert state["rewards"]["count"] == trainer.steps and not state["params"]["normalizer"]


def test_before_the_first_reward_its_size_counts_as_one():
    agent, moments = oribi.R2D2(normalize_rewards=True), final_state("ppo", steps=64)["rewards"]
    assert (moments["count"], moments["variance"]) == (64, 0)
    assert reward_scale(agent, moments) == pytest.approx(0.1) == plain_reward_scale(agent, moments)
    assert reward_scale(agent, moments | {"variance": np.float32(1e-8)}) == pytest.approx(1000, rel=1e-3)


def test_a_value_whose_square_overflows_leaves_the_statistics_finite():
    assert np.isfinite(flat(final_state("ppo", steps=200, env_kwargs={"prize": 1e30}))).all()
