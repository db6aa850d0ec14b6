"""A subclass of a built-in agent may add state, parts, metrics and extras, and is told what it must not drop."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import oribi
from custom_agents import subclass
from oribi.runtime.learn import WholeBatch
from oribi.settings import given_values
from support import AGENTS, collect_batch, experiment, flat, learner_state
from toy_envs import UNIT, Sampler

PARENTS = AGENTS | {
    "sac": oribi.SAC(critic_dense=(8,), unroll_length=4, batch_size=1, replay_capacity=400),
    "variants": AGENTS["impala"].replace(popart=True, lean_steps=9, replay_fraction=0.5, replay_capacity=400),
}


def act(self, parent, prediction, context):
    action, extras = parent.act(prediction, context)
    return action, extras | {"acted": prediction.value}


def loss(self, parent, model, params, state, batch, context):
    loss = parent.loss(model, params, state, batch, context)
    pull = (model.parts(params)["knob"] - 1) ** 2
    return dataclasses.replace(loss, per_step=loss.per_step + pull, metrics={"mine": batch.extras["prepared"]})


ADDITIONS = {
    "act": act,
    "loss": loss,
    "own_parts": lambda self, parent, model: parent.own_parts(model) | {"knob": 0.0},
    "prepare": lambda self, parent, *given: parent.prepare(*given) | {"prepared": 0 * given[-1].extras["acted"] + 2},
    "initial_state": lambda self, parent, params: (
        parent.initial_state(params) | {"anchor": params["weights"], "turns": jnp.int32(7), "loss": jnp.ones(2)}
    ),
}


@pytest.mark.parametrize(
    "name", ["variants", *(pytest.param(name, marks=pytest.mark.thorough) for name in PARENTS if name != "variants")]
)
def test_additions_change_nothing_of_what_the_parent_learns(name):
    parent, env_kwargs = PARENTS[name], {"action_space": UNIT if name == "sac" else None}
    built = experiment(subclass(type(parent), **ADDITIONS)(**given_values(parent)), Sampler, env_kwargs=env_kwargs)
    batch = collect_batch(built, parent.batch_size * built.loop.batch_source.batches_at_once)
    plain = batch._replace(extras={name: x for name, x in batch.extras.items() if name != "acted"})
    runs = [(built, batch), (experiment(parent, Sampler, env_kwargs=env_kwargs), plain)]
    first = learner_state(built)
    for each, data in 2 * runs:
        each.loop.learner.learn(WholeBatch(data, 1.0), each.loop.scheduler.hparams)
    state, parents_state = (learner_state(each) for each, _ in runs)
    metrics, parents_metrics = (each.loop.learner.take_metrics(each.layout.hosts) for each, _ in runs)

    assert state["params"]["parts"].pop("knob") > 0 and metrics["mine"] == 2
    if isinstance(parent, oribi.agents.ActorCritic):  # Its state needs its metrics, so the subclass's only add to them.
        assert metrics.keys() > parents_metrics.keys()
    if name == "r2d2":  # Its target network is a copy of all parameters.
        del state["agent"]["target"]["parts"]
    for entry in ("anchor", "turns", "loss"):
        assert (flat(state["agent"].pop(entry)) == flat(first["agent"][entry])).all()
    for group in ("params", "agent"):
        assert_allclose(flat(state[group]), flat(parents_state[group]), atol=1e-5)


@pytest.mark.parametrize("agent", PARENTS.values(), ids=PARENTS)
def test_next_state_keeps_the_entries_of_a_subclass(agent):
    params = {"weights": {"value": np.ones(2)}, "parts": {"critics": np.ones(2)}}
    added = {"anchor": params, "turns": np.int32(7), "entropy": np.ones(2)}
    metrics = dict.fromkeys(("advantage", "advantage_square", "entropy", "_learner/reward_square"), 0.5)
    state = agent.next_state(agent.initial_state(params) | added, params, metrics, jnp.int32(3))
    assert all(state[name] is added[name] for name in added)


def test_a_scalar_follows_the_metric_of_its_name_and_advantages_of_zero_leave_their_moments():
    agent = oribi.A3C()
    state = agent.initial_state({}) | {"novelty": jnp.ones(())}
    for updates, advantage, expected in ((1, 0.0, [0, 1, 3]), (9, 2.0, [0.4, 1.6, 3])):
        metrics = {"advantage": advantage, "advantage_square": advantage**2, "novelty": 3.0}
        state = agent.next_state(state, {}, metrics, jnp.int32(updates))
        assert jax.tree.leaves(state) == pytest.approx(expected)


def only_log_prob(self, parent, prediction, context):
    action, extras = parent.act(prediction, context)
    return action, {"log_prob": extras.get("log_prob", prediction.value)}


@pytest.mark.parametrize(
    ("name", "methods", "advice"),
    [
        ("variants", {"act": only_log_prob}, r"extras\['outputs'\].*super\(\)\.act"),
        ("r2d2", {"act": only_log_prob}, r"extras\['q_taken'\].*super\(\)\.act"),
        ("ppo", {"prepare": lambda *_: {}}, r"extras\['old_log_prob'\].*super\(\)\.prepare"),
        ("variants", {"own_parts": lambda *_: {}, "part_optimizers": lambda *_: {}}, r"super\(\)\.own_parts"),
        ("variants", {"loss": lambda *given: oribi.agents.Loss(given[-2].rewards)}, r"popart.*super\(\)\.loss"),
    ],
)
def test_what_a_subclass_drops_is_named(name, methods, advice):
    """`ADDITIONS` follows each piece of advice."""
    agent = subclass(type(PARENTS[name]), **methods)(**given_values(PARENTS[name]))
    with pytest.raises(oribi.OribiError, match=advice):
        experiment(agent, Sampler, initialize=False)
