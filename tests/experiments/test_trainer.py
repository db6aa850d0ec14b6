"""`train` and `Trainer`, as users first meet them."""

import asyncio
import os
import signal
import sys

import jax
import pytest
from numpy.testing import assert_array_equal

import oribi
from oribi.runtime.learner import Learner
from support import flat, train
from toy_envs import Counter, Sampler


def test_in_a_notebook_an_interrupt_leaves_a_usable_policy(monkeypatch):
    monkeypatch.setattr(sys, "ps1", "In : ", raising=False)

    class FromACell(Counter):
        def misbehave(self, result):
            os.kill(os.getppid(), signal.SIGINT)

    async def cell():
        run = train("impala", FromACell, 10**9, workers=1, env_kwargs={"at": 40}, out="runs/../relative")
        return run, oribi.load("relative")

    handler = signal.getsignal(signal.SIGTERM)
    run, loaded = asyncio.run(cell())
    assert 0 < run.steps < 1000
    assert run.policy.act({"count": [1]}) in (0, 1)
    assert_array_equal(flat(loaded.params), flat(run.policy.params))
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: oribi.Impala(learning_rat=1), "no setting 'learning_rat'. Did you mean 'learning_rate'"),
        (lambda: oribi.Impala(burn_in=4), "It is a setting of R2D2"),
        (lambda: oribi.Impala(discount=1.5), "discount=1.5 is not valid: it should be less than or equal to 1"),
        (lambda: oribi.Impala(learning_rate=float("nan")), "finite"),
        (lambda: oribi.PPO(epochs=2.5), "epochs=2.5 is not valid"),
        (lambda: oribi.PPO(epochs=True), "whole number"),
        (lambda: setattr(oribi.PPO(), "clip", 1), "frozen"),
        (lambda: oribi.train(oribi.Impala, "CartPole-v1"), r"such as oribi.Impala\(\)"),
        (lambda: train("impala", Sampler, numenvs=2), "Did you mean 'num_envs'"),
        (lambda: train("impala", Sampler, discount=0.9), r"oribi.Impala\(discount="),
        (lambda: train("impala", Sampler, devices=9), "JAX_NUM_CPU_DEVICES=9"),
        (lambda: train("impala", Sampler, actors=9), "more than the 4 env"),
        (lambda: train("impala", Sampler, preset="papers"), "Did you mean 'paper'"),
        (lambda: train(oribi.PPO(batch_size=2, minibatches=3), Sampler), "lower minibatches"),
        (lambda: oribi.load("nowhere"), "no run at .*nowhere, which does not exist"),
    ],
)
def test_bad_input_gets_one_clear_message(attempt, message):
    with pytest.raises(oribi.OribiError, match=message):
        attempt()


def test_a_device_that_is_out_of_memory_at_the_start_gets_the_remedy(monkeypatch):
    def warm_up(self, hparams):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 GiB.")

    monkeypatch.setattr(Learner, "warm_up", warm_up)
    with pytest.raises(oribi.OribiError, match=r"cannot start: .* Lower batch_size"):
        train("impala", Sampler)
