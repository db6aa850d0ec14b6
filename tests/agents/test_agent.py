"""The interface that all agents share: the optimiser, own parts, masks, and faults that are refused."""

import dataclasses
import inspect
import runpy
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from agent_inputs import CONTEXT
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from custom_agents import Everything
from oribi.agents import Loss, Module, Needs
from oribi.experiments.resolve import idle_settings
from oribi.networks.parts import by_path, name_of
from oribi.runtime.learn import WholeBatch
from oribi.settings import given_values
from support import AGENTS, collect_batch, experiment, flat, learner_state, small_network, train, with_plain_descent
from toy_envs import Masked, Sampler

AGENT, NETWORK = Everything(unroll_length=4, batch_size=4), small_network(memory="gru")


def one_update(agent, network=NETWORK, **settings):
    """By how much each part moved."""
    built = experiment(with_plain_descent(agent), Masked, network, **settings)
    before = by_path(learner_state(built)["params"])
    built.loop.learner.learn(WholeBatch(collect_batch(built, 4), 1.0), built.loop.scheduler.hparams)
    after = by_path(learner_state(built)["params"])
    return {place: flat(after[place]) - flat(before[place]) for place in before if jax.tree.leaves(before[place])}


def moved(changes):
    return {name_of(place) for place, change in changes.items() if change.any()}


def test_every_part_learns_with_its_own_optimiser():
    changes = one_update(AGENT, devices=3)
    assert moved(changes) == {"torso", "memory", "head", "rewards", "scale", "slow"}
    assert_allclose(changes["parts", "slow"], -0.25)


@pytest.mark.thorough
def test_every_part_learns_alike_on_any_number_of_devices():
    one, three = one_update(AGENT), one_update(AGENT, devices=3)
    for place in one:
        assert_allclose(three[place], one[place], atol=1e-5)


def test_neither_a_stopped_part_nor_a_frozen_one_moves_but_those_before_them_do():
    changes = one_update(AGENT.replace(stopped=("head", "scale")), NETWORK.replace(frozen=["memory", "slow"]))
    assert moved(changes) == {"torso", "rewards"}


def test_parts_go_through_replay_checkpoints_and_resuming_and_load_without_the_agent():
    agent = AGENT.replace(replays=True)
    run = train(agent, Masked, 96, NETWORK, out="run")
    assert_array_equal(flat(oribi.load("run").params), flat(run.policy.params))
    last = train(agent, Masked, 192, NETWORK, out="run").metrics[-1]
    slow = oribi.load("run").params["parts"]["slow"]["a"]
    assert_allclose(slow, 1 - 0.25 * last["updates"])
    assert (last["step"], last["agent/step"], last["agent/loss"]) == (192, -1, 0) and 0 < last["scale"] != 1


def changed(**methods):
    return type("Odd", (oribi.Impala,), methods)(unroll_length=4, batch_size=4)


class Centring(nn.Module):
    def __call__(self, x):
        return x - x.mean(0, keepdims=True)


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        (changed(outputs=lambda _: "qs"), "returned 'qs'. Did you mean 'q'"),
        (changed(network_needs=lambda *_: Needs(width=3)), "widens Q-values alone"),
        (changed(network_needs=lambda *_: Needs(further_outputs={"a": 0})), "size of 0 for 'a'"),
        (changed(network_needs=lambda *_: Needs(settings={"dense": [9]})), r"needs a network with dense=\(9,\)"),
        (changed(network_needs=lambda *_: {}), "Return oribi.agents.Needs"),
        (changed(own_parts=lambda *_: {"torso": 1.0}), "part named 'torso'"),
        (changed(own_parts=lambda *_: {"a": nn.Dense(1)}), "examples of the inputs of 'a'"),
        (changed(own_parts=lambda *_: {"a": Module(nn.Dense(1))}), "The a Dense failed"),
        (changed(own_parts=lambda _, model: {"a": Module(Centring(), model.example.features)}), "a Centring mixes"),
        (changed(own_parts=lambda *_: 1 / 0), "Odd failed in <lambda> at .*ZeroDivisionError"),
        (changed(part_optimizers=lambda *_: {"a": optax.sgd(1.0)}), "names 'a', but own_parts does not"),
        (changed(next_params=lambda _, params, *__: params["weights"]), "next_params returned .* must keep"),
        (changed(loss=lambda *given: Loss(given[-2].rewards - given[-2].rewards.mean())), "Odd.loss gives one unroll"),
        (oribi.SAC(), "has discrete parts. Use IMPALA"),
    ],
)
def test_a_fault_is_refused_before_any_env_steps(agent, cause):
    with pytest.raises(oribi.OribiError, match=cause):
        experiment(agent, Sampler, initialize=False)


def test_an_agent_sees_the_spaces():
    spaces = experiment(AGENT, Masked, NETWORK, initialize=False).model.spaces
    assert (spaces.choices, spaces.action_size, spaces.num_tasks, spaces.is_vector) == ((4,), 1, 1, False)
    assert (spaces.observation["state"].shape, spaces.observation["state"].dtype) == ((), np.int32)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda batch: Loss(batch.rewards.mean()), r"per_step of shape \(\), but \(4, 4\)"),
        (lambda batch: batch.rewards, "Return oribi.agents.Loss"),
        (lambda batch: Loss(batch.rewards + batch.steps.reward), r"Mine failed in .* at .*test_agent.py:\d+"),
    ],
)
def test_a_faulty_loss_is_refused_before_any_env_steps(loss, message):
    class Mine(oribi.Agent):
        def loss(self, model, params, state, batch, context):
            return loss(batch)

    with pytest.raises(oribi.OribiError, match=message):
        train(Mine(unroll_length=4, batch_size=4), type("Untouchable", (Sampler,), {"step": lambda *_: pytest.fail()}))


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.thorough
def test_an_agent_that_is_copied_into_a_users_file_learns_the_same_bits(name):
    """So the runtime gives the built-in agents nothing that a user's cannot have."""
    built = experiment(AGENTS[name], Sampler)
    idle = idle_settings(built.config, built.model.spec)
    built_in, network = (type(x)(**{key: value for key, value in x if key not in idle}) for x in built.config[:2])
    Path("copied.py").write_text(inspect.getsource(inspect.getmodule(built_in)))
    copied = runpy.run_path("copied.py")[type(built_in).__name__](**given_values(built_in))
    assert not isinstance(copied, type(built_in))
    assert_array_equal(*(flat(train(agent, Sampler, 100, network).policy.params) for agent in (copied, built_in)))


@pytest.mark.parametrize(
    ("name", "where"),
    [("impala", "observation"), *(pytest.param(name, "info", marks=pytest.mark.thorough) for name in ("ppo", "r2d2"))],
)
def test_masks_hold_in_acting_and_learning(name, where):
    agent = AGENTS[name].replace(learning_rate=0.02, optimizer="adam")
    run = train(agent, Masked, 1500, env_kwargs={"where": where}, max_restarts=0)
    assert run.metrics[-1]["skipped_updates"] == 0
    assert oribi.evaluate(run.policy, Masked, 2, greedy=True, env_kwargs={"where": where}).mean == -2
    if name == "r2d2":  # Every reward is negative, so a target that saw an illegal action's value would be too high.
        run.policy.act({"state": 0}, action_mask=Masked.MASKS[0])
        assert oribi.agents.losses.unscale_value(run.policy.value) == pytest.approx(-1.98, abs=0.25)
    else:
        assert max(report.get("entropy", 0) for report in run.metrics) <= np.log([3, 1, 2]).mean() * 1.25


@pytest.mark.parametrize(("reduction", "scale"), [("mean", 1), ("sum_over_time", 5), ("sum", 5 * 3)])
def test_a_summed_loss_is_summed_over_one_minibatch(reduction, scale):
    agent = oribi.PPO(unroll_length=5, batch_size=12, minibatches=4, loss_reduction=reduction, max_gradient_norm=None)
    optimizer = agent.replace(optimizer="rmsprop", optimizer_epsilon=1e6, learning_rate=1e6).make_optimizer(CONTEXT)
    step, _ = optimizer.update(jnp.ones(1), optimizer.init(jnp.ones(1)))
    assert_allclose(step, -scale, rtol=1e-4)  # Under so large an epsilon it is plain descent.


@pytest.mark.parametrize(("hold", "rates"), [(0, [1, 0.5, 0.2, 0.1, 0]), (0.8, [1, 1, 1, 0.5, 0])])
def test_the_learning_rate_is_held_and_then_falls_in_a_straight_line(hold, rates):
    agent, gradient = oribi.Impala(learning_rate=1.0, learning_rate_hold=hold), jnp.ones(1)
    for progress, rate in zip([0, 0.5, 0.8, 0.9, 1], rates, strict=True):
        optimizer = agent.make_optimizer(dataclasses.replace(CONTEXT, progress=jnp.float32(progress)))
        assert_allclose(optimizer.update(gradient, optimizer.init(gradient))[0], -rate, atol=1e-4)  # Adam's first is 1.


@pytest.mark.parametrize(("cap", "size"), [(None, 10), (1.0, 1)])
def test_a_sudden_gradient_moves_rmsprop_no_further_than_its_cap(cap, size):
    optimizer = oribi.Impala(optimizer="rmsprop", learning_rate=1.0, max_update_size=cap).make_optimizer(CONTEXT)
    gradient = {"a": jnp.array([0.5, 0.1]), "b": jnp.array([0.2])}
    assert_allclose(flat(optimizer.update(gradient, optimizer.init(gradient))[0]), -size, rtol=1e-3)
