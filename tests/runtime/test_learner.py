"""Updates that are not finite."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import oribi
from support import (
    flat,
    train,
)
from toy_envs import Counter


def poisoned(when):
    class Poisoned(oribi.Impala):
        def loss(self, model, params, state, batch, context):
            loss = super().loss(model, params, state, batch, context)
            return dataclasses.replace(loss, per_step=loss.per_step * jnp.where(when(context.steps), jnp.nan, 1))

    return Poisoned(unroll_length=4, batch_size=4, epochs=1, minibatches=1)


def test_an_update_that_is_not_finite_is_skipped_and_counted():
    run = train(poisoned(lambda steps: steps == 32), Counter, 160, env_kwargs={"limit": 1000}, devices=2)
    assert run.metrics[-1]["skipped_updates"] == 1
    assert np.isfinite(flat(run.policy.params)).all()


def test_a_run_that_stays_not_finite_stops_with_its_last_good_state_saved():
    with pytest.raises(oribi.OribiError, match="in a row were not finite"):
        train(poisoned(lambda steps: steps > 50), Counter, 10_000, out="run")
    assert np.isfinite(flat(oribi.load("run").params)).all()
