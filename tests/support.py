"""Shortcuts that many tests share."""

import contextlib
import functools
import math
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax

import oribi
from oribi.experiments.config import RunSettings
from oribi.experiments.setup import set_up
from oribi.runtime import trajectories
from oribi.runtime.act import compile_act
from oribi.runtime.actors import ActorThreads, plan_actors
from oribi.runtime.learn import WholeBatch
from oribi.settings import given_values

ROOT = Path(__file__).parent.parent
ORIBI = [sys.executable, "-m", "oribi"]
SMALL = {"num_envs": 4, "workers": 0, "devices": 1, "quiet": True}
AGENTS = {
    "impala": oribi.Impala(unroll_length=4, batch_size=4, epochs=1, minibatches=1),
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


RECURRENT = small_network(memory="lstm", previous_action=True, previous_reward=True)


def experiment(agent, env, network=None, initialize=True, **settings):
    """A run that is set up and has its first state, but is not started."""
    built = set_up(agent, env, network or small_network(), RunSettings(**SMALL | settings))
    if initialize:
        built.loop.learner.initialize(seed=0)
    return built


def collect(built, unrolls=1, collector=None):
    """The first unrolls of a run's first actor, all at the learner's current parameters."""
    snapshot, collected = built.loop.learner.snapshot(built.loop.scheduler.hparams), []
    with contextlib.closing(collector or built.loop.collector) as collector:
        collector.start(snapshot, first_step=0)
        for _ in range(unrolls):
            collected.append(collector.collect(give_up=bool)[0].trajectory)
            collector.publish(snapshot)
    return collected


def collect_batch(built, size):
    """A batch of real steps, as long as the learner wants them."""
    act, length = compile_act(built.config.agent, built.model), built.loop.batch_source.batch_length
    recipes = plan_actors(built.source, built.model, built.layout, built.config.run, length)
    collector = ActorThreads(recipes, built.layout.placement.actors, act, built.config.run)
    unrolls = collect(built, math.ceil(size / built.layout.num_envs), collector)
    return trajectories.take(trajectories.join(unrolls), slice(size))


def with_plain_descent(agent):
    """The same agent, whose update is minus its raw gradient."""
    return _descending(type(agent))(**given_values(agent))


@functools.cache
def _descending(kind):
    return type(kind.__name__, (kind,), {"make_optimizer": lambda self, context: optax.sgd(1.0)})


def learner_state(built):
    return built.loop.learner.get_state().arrays


def raw_gradient(built, batch, weights=1.0, acting_params=None):
    """What learning from the batch takes off the weights, as one vector."""
    before = flat(learner_state(built)["params"]["weights"])
    built.loop.learner.learn(WholeBatch(batch, weights, acting_params), built.loop.scheduler.hparams)
    return before - flat(learner_state(built)["params"]["weights"])


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def command(*words, **options):
    return subprocess.run([*ORIBI, *words], capture_output=True, text=True, timeout=300, **options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
