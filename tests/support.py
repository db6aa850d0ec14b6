"""Shortcuts that many tests share."""

import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax

import oribi
from oribi.experiments.settings.run import RunSettings
from oribi.experiments.training.plan import make_plan
from oribi.runtime import columns
from oribi.runtime.system import System
from oribi.settings import given_values

ROOT = Path(__file__).parent.parent
ORIBI = [sys.executable, "-m", "oribi"]
SMALL = {"num_envs": 4, "workers": 0, "devices": 1, "quiet": True}
AGENTS = {
    "impala": oribi.Impala(unroll_length=4, batch_size=4),
    "a3c": oribi.A3C(unroll_length=4, batch_size=2),
    "ppo": oribi.PPO(unroll_length=4, batch_size=4, epochs=2, minibatches=2),
    "r2d2": oribi.R2D2(unroll_length=4, batch_size=4, replay_capacity=400, replay_min_size=16, target_period=5),
}


def small_network(**settings):
    recurrent = {"memory_size": 8} if settings.get("memory") in ("lstm", "gru") else {}
    return oribi.Network(**{"dense": (8,), "separate_value": False, **recurrent, **settings})


def train(agent, env, steps=100, network=None, **settings):
    agent = AGENTS[agent] if isinstance(agent, str) else agent
    return oribi.train(agent, env, steps=steps, network=network or small_network(), **SMALL | settings)


def blueprint(agent, env, network=None, **settings):
    built = make_plan(agent, env, network or small_network(), RunSettings(**SMALL | settings)).blueprint
    built.learner.initialize(seed=0)
    return built


def collect(built, unrolls=1):
    """The first unrolls of a run's first actor, all at the initial parameters."""
    built.settings = built.settings.replace(lag=unrolls - 1)
    system = System(built)
    try:
        system.start()
        return [system._actors.receive(bool)[0].trajectory for _ in range(unrolls)]
    finally:
        system.close()


def collect_batch(built, width):
    """A batch of real steps, as long as the learner wants them."""
    built.actor_unroll_length = built.batch_length
    return columns.take(columns.join(collect(built, -(-width // built.local_envs))), slice(width))


def with_plain_descent(agent):
    """The same agent, whose update is minus its raw gradient."""
    plain = type(type(agent).__name__, (type(agent),), {"make_optimizer": lambda self, context: optax.sgd(1.0)})
    return plain(**given_values(agent))


def weights_of(learner):
    return learner.export()["params"]["weights"]


def raw_gradient(learner, batch, **options):
    before = weights_of(learner)
    learner.update(learner.prepare(batch), np.zeros(2), **options)
    return jax.tree.map(np.subtract, before, weights_of(learner))


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def command(*words, **options):
    return subprocess.run([*ORIBI, *words], capture_output=True, text=True, timeout=300, **options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
