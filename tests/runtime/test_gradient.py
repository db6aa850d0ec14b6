"""N devices equal one, and so do any chunks."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import oribi
from oribi.agents import Loss
from oribi.runtime import gradient
from oribi.runtime.learn import WholeBatch
from support import (
    AGENTS,
    RECURRENT,
    collect_batch,
    experiment,
    flat,
    learner_state,
    raw_gradient,
    small_network,
    train,
    with_plain_descent,
)
from toy_envs import ACTION_SPACES, IMAGES, Sampler

QUICK_ACTION = {"a3c": 1, "ppo": 2}  # indices in ACTION_SPACES


# Every pair of an agent, a kind of action and a memory is here. IMPALA and R2D2 have quick tests of their gradients.
@pytest.mark.parametrize(
    ("name", "action", "memory"),
    [
        pytest.param(
            name,
            action,
            ["none", "lstm"][(row + column) % 2],
            marks=() if column == QUICK_ACTION.get(name) else pytest.mark.thorough,
        )
        for row, name in enumerate(AGENTS)
        for column, action in enumerate(ACTION_SPACES)
        if (name, action) != ("r2d2", "mixed")
    ],
)
def test_every_agent_action_space_and_memory_trains_alike_on_one_and_two_devices(name, action, memory):
    agent = AGENTS[name].replace(optimizer_epsilon=1e-3)  # A tiny one would magnify rounding in tiny gradients.
    network = small_network(memory=memory, previous_action=True)
    settings = {"env_kwargs": {"action_space": ACTION_SPACES[action]}, "max_restarts": 0}
    one, two = (train(agent, Sampler, 60, network, devices=devices, **settings) for devices in (1, 2))
    assert one.metrics[-1]["updates"] > 0 == one.metrics[-1]["skipped_updates"]
    assert_allclose(flat(one.policy.params), flat(two.policy.params), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "size", "devices"),
    [
        ("impala", 8, 4),
        pytest.param("a3c", 25, 2, marks=pytest.mark.thorough),
        pytest.param("ppo", 25, 4, marks=pytest.mark.thorough),
        ("r2d2", 25, 4),
    ],
)
def test_raw_gradients_agree_on_one_device_and_on_several(name, size, devices):
    changes = {"ppo": {"epochs": 1, "minibatches": 1}, "r2d2": {"burn_in": 2}}.get(name, {})
    agent = with_plain_descent(AGENTS[name].replace(batch_size=size, **changes))
    built = [experiment(agent, Sampler, RECURRENT, devices=count) for count in (1, devices)]
    batch = collect_batch(built[0], size)
    weights = np.random.default_rng(0).uniform(1, 9, size) if name == "r2d2" else 1.0
    one, several = (raw_gradient(each, batch, weights=weights) for each in built)
    assert abs(one).max() > 0.01
    assert_allclose(several, one, atol=2e-6)


def test_the_gradient_is_that_of_the_weighted_mean_over_valid_steps():
    built = experiment(with_plain_descent(AGENTS["r2d2"].replace(batch_size=5)), Sampler, devices=2)
    batch, weights, state = collect_batch(built, 5), np.array([2.0, 1, 8, 4, 1]), learner_state(built)

    def loss(trainable):
        whole = oribi.agents.agent.make_batch(built.config.agent, batch)
        per_step = built.config.agent.loss(
            built.model, state["params"] | {"weights": trainable}, state["agent"], whole, None
        ).per_step
        return (per_step * weights[None] / 8).sum() / batch.valid.sum()

    expected = jax.jit(jax.grad(loss))(state["params"]["weights"])
    assert not batch.valid.all()
    assert_allclose(raw_gradient(built, batch, weights=weights), flat(expected), atol=2e-6)


@pytest.mark.parametrize("name", [pytest.param("impala", marks=pytest.mark.thorough), "ppo"])
def test_cache_sized_chunks_give_the_whole_batchs_gradient(name, monkeypatch):
    gradients, network = [], small_network(convolutions=[(2, 5, 5)], memory="gru" if name == "impala" else "none")
    agent = AGENTS["ppo"].replace(epochs=1, value_weight=2e-4) if name == "ppo" else AGENTS[name]
    for pixels in (10**9, 1):
        monkeypatch.setattr(gradient, "CPU_CHUNK_PIXELS", pixels)
        built = experiment(with_plain_descent(agent), Sampler, network, env_kwargs=IMAGES)
        gradients.append(raw_gradient(built, collect_batch(built, 4)))
    assert_allclose(*gradients, atol=2e-6)


def test_the_agent_gets_an_array_statistic_as_its_mean_over_the_valid_steps_of_all_devices():
    class Powers(oribi.Agent):
        def loss(self, model, params, state, batch, context):
            return Loss(0 * batch.rewards, {"_powers": (batch.actions + 1) ** np.arange(3.0)[None, None]})

        def initial_state(self, params):
            return {"powers": np.zeros(3, np.float32)}

        def next_state(self, state, params, metrics, updates):
            return {"powers": metrics["_powers"]}

    built = experiment(Powers(unroll_length=4, batch_size=5), Sampler, devices=2)
    batch, learner = collect_batch(built, 5), built.loop.learner
    learner.learn(WholeBatch(batch, 1.0), built.loop.scheduler.hparams)
    taken = batch.steps.previous_action[1:][batch.valid]
    assert not batch.valid.all() and "_powers" not in learner.take_metrics(built.layout.hosts)
    assert_allclose(learner_state(built)["agent"]["powers"], ((taken + 1) ** np.arange(3)).mean(0), rtol=1e-6)
