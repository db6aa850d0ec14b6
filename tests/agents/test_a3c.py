"""A3C takes each gradient at the parameters that acted."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import oribi
from support import AGENTS, collect_batch, experiment, flat, raw_gradient, small_network, train, with_plain_descent
from toy_envs import Sampler


def test_a3c_takes_its_gradient_at_the_stale_parameters_and_applies_it_to_the_current():
    built = experiment(
        with_plain_descent(AGENTS["a3c"].replace(normalize_advantages=False, normalize_rewards=False)), Sampler
    )
    learner, batch = built.loop.learner, collect_batch(built, 2)
    stale = learner.snapshot(built.loop.scheduler.hparams).params
    first = raw_gradient(built, batch, acting_params=stale)
    assert_allclose(raw_gradient(built, batch, acting_params=stale), first, atol=1e-5)
    current = learner.snapshot(built.loop.scheduler.hparams).params
    assert not np.allclose(raw_gradient(built, batch, acting_params=current), first, atol=1e-2)


@pytest.mark.thorough
def test_a3c_is_on_policy_however_stale_its_workers_are():
    class Audited(oribi.A3C):
        def loss(self, model, params, state, batch, context):
            loss = super().loss(model, params, state, batch, context)
            log_probs = model.unroll(params, batch.steps, batch.memory)[0][:-1].policy.log_prob(batch.actions)
            return dataclasses.replace(loss, metrics={"gap": jnp.abs(log_probs - batch.extras["log_prob"])})

    run = train(
        Audited(unroll_length=4, batch_size=2, learning_rate=0.03), Sampler, 400, num_envs=6, actors=2, pacing="free"
    )
    assert max(report["policy_lag"] for report in run.metrics) >= 2
    assert max(report.get("gap", 0) for report in run.metrics) < 1e-5


def test_a3c_without_staleness_is_a2c_which_is_on_policy_impala():
    same = {"unroll_length": 4, "batch_size": 4, "learning_rate": 1e-3, "optimizer": "adam"}
    agents = oribi.A3C(**same), oribi.Impala(**same, epochs=1, minibatches=1)
    network = small_network(activation="tanh", normalize_layers=False)
    a2c, impala = (train(agent, Sampler, 200, network, lag=0, actors=1) for agent in agents)
    assert_allclose(flat(a2c.policy.params), flat(impala.policy.params), atol=1e-4)
