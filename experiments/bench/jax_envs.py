"""The compiled loop, for one seed and for many."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import oribi
from oribi.experiments.bench.findings import Finding, Probe
from oribi.runtime.machine import find_platform, simulate_devices, usable_cores

_STEPS_PER_SECOND = 200_000  # a slow machine's, by which the length of the runs is chosen


def probes(seconds: float, devices: int | None) -> Iterator[Probe]:
    """IMPALA with two MLPs of 64x64, 64 envs x 32 steps a batch, and one pass."""
    simulate_devices(devices or usable_cores(), asked=True)
    for seeds in (1, 256 if find_platform().accelerated else 16):
        yield {"kind": "jax", "seeds": seeds}, functools.partial(_measure, seeds, seconds, devices)


def _measure(seeds: int, seconds: float, devices: int | None) -> Finding:
    agent = oribi.Impala(unroll_length=32, batch_size=64, epochs=1, minibatches=1)
    network = oribi.Network(activation="tanh", normalize_layers=False)
    steps = int(seconds * _STEPS_PER_SECOND / min(seeds, 4))
    settings: Finding = {"num_envs": 64, "steps": steps, "report_every": steps, "devices": devices, "quiet": True}
    runs = oribi.train_seeds(agent, _point_mass(), seeds=range(seeds), network=network, num_hosts=1, **settings)
    return {"steps_per_second": seeds * steps / max(run.metrics[-1]["seconds"] for run in runs)}


def _point_mass() -> oribi.JaxEnv:
    """An env as cheap as CartPole that needs no suite: push a mass about a plane, and keep it near the centre."""
    pushes = 0.05 * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]], np.float32)

    def reset(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jax.random.uniform(key, (4,), minval=-0.1, maxval=0.1)
        return state, state

    def step(key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[jax.Array | float, ...]:
        velocity = state[2:] + jnp.asarray(pushes)[action]
        state = jnp.concatenate([state[:2] + 0.1 * velocity, velocity])
        return state, state, 1.0, (jnp.abs(state[:2]) > 1).any()

    return oribi.JaxEnv(reset, step, spaces.Box(-np.inf, np.inf, (4,)), spaces.Discrete(4), max_steps=500)
