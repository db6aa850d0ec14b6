"""An agent's own modules, parameters, optimisers and outputs."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from custom_agents import Everything
from oribi.agents import Loss, Module, Needs
from oribi.networks.parts import by_place, name_of
from oribi.runtime.learn import WholeBatch
from support import collect_batch, experiment, flat, learner_state, small_network, train, with_plain_descent
from toy_envs import Masked, Sampler

AGENT, NETWORK = Everything(unroll_length=4, batch_size=4), small_network(memory="gru")


def one_update(agent, network=NETWORK, **settings):
    """By how much each part moved."""
    built = experiment(with_plain_descent(agent), Masked, network, **settings)
    before = by_place(learner_state(built)["params"])
    built.components.learner.learn(WholeBatch(collect_batch(built, 4), 1.0), built.components.scheduler.hparams)
    after = by_place(learner_state(built)["params"])
    return {place: flat(after[place]) - flat(before[place]) for place in before if jax.tree.leaves(before[place])}


def moved(changes):
    return {name_of(place) for place, change in changes.items() if change.any()}


def test_every_part_learns_with_its_own_optimiser_and_alike_on_any_number_of_devices():
    one, three = one_update(AGENT), one_update(AGENT, devices=3)
    assert moved(one) == {"torso", "memory", "head", "rewards", "scale", "slow"}
    assert_allclose(one["parts", "slow"], -0.25)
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
