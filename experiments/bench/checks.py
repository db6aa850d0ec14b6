"""What the hardware is, and whether it computes what a CPU does."""

import dataclasses
import functools
import platform
from collections.abc import Iterator

import jax
import numpy as np
import optax

import oribi
from oribi.agents import Agent
from oribi.experiments.bench.findings import Finding, Probe
from oribi.experiments.bench.parts import first_batch, started
from oribi.experiments.storage.recording import library_versions
from oribi.networks import parts as places
from oribi.runtime.learn import WholeBatch
from oribi.runtime.learner import Learner
from oribi.runtime.machine import (
    Platform,
    available_memory,
    find_platform,
    find_unused_gpus,
    simulate_devices,
    usable_cores,
)
from oribi.runtime.metrics import Hyperparameters

# As shares of the gradient's length. A GPU multiplies float32 matrices with 10 bits of precision, and bfloat16 has 7.
_TOLERANCES = {"float32": 0.02, "bfloat16": 0.1}
_SOLVED = 475
_SIZES: Finding = {"unroll_length": 8, "batch_size": 8}
_ONE_UPDATE: Finding = {"epochs": 1, "minibatches": 1}  # Over several, clipping would amplify any rounding.
_PIXELS: tuple[str, Finding] = "Pong-v5", {"convolutions": [(8, 8, 4), (8, 4, 2)], "dense": [32]}
_AS_IN_ATARI_GPU: Finding = {"torso": "deep", "compute_dtype": "bfloat16", "dense": [32]}
_CASES: dict[type[Agent], tuple[str, Finding, Finding]] = {
    oribi.Impala: (*_PIXELS, _ONE_UPDATE),
    oribi.A3C: ("CartPole-v1", {"memory": "gru", "memory_size": 16}, {}),
    oribi.PPO: ("Pendulum-v1", {}, _ONE_UPDATE),
    oribi.R2D2: (_PIXELS[0], _PIXELS[1] | {"memory": "lstm", "memory_size": 16}, {"replay_min_size": 64}),
    oribi.SAC: ("Pendulum-v1", {}, {"replay_min_size": 64}),
}


def probes(seconds: float, devices: int | None) -> Iterator[Probe]:
    """The hardware, each agent's gradient, and a whole run."""
    simulate_devices(devices or 1, asked=True)
    if (platforms := jax.config.values["jax_platforms"]) and "cpu" not in platforms:
        jax.config.update("jax_platforms", f"{platforms},cpu")  # The gradients are compared with the CPU's.
    yield {"kind": "hardware"}, functools.partial(_describe_hardware, devices)
    devices = devices or len(find_platform().devices)  # Light networks would otherwise take one.
    cases = [(kind, "float32") for kind in _CASES]
    cases.append((oribi.Impala, "bfloat16"))
    for kind, dtype in cases:
        subject = {"kind": "gradient", "agent": kind.__name__, "dtype": dtype}
        yield subject, functools.partial(_compare_gradients, kind, devices, dtype)
    yield {"kind": "learning", "env": "CartPole-v1"}, functools.partial(_learn_cartpole, devices)


def _describe_hardware(devices: int | None) -> Finding:
    found = find_platform()
    unused = None if found.accelerated else find_unused_gpus()
    return {
        "platform": found.name,
        "device": found.devices[0].device_kind,
        "devices": devices or len(found.devices),
        "simulated": found.simulated,
        "device_memory": found.device_memory,
        "cores": usable_cores(),
        "processor": platform.machine(),
        "memory": available_memory(),
        "versions": {"oribi": oribi.__version__, "python": platform.python_version()} | library_versions(),
        "warning": unused and unused.message,
    }


def _compare_gradients(kind: type[Agent], devices: int, dtype: str = "float32") -> Finding:
    """Compares an agent's gradient on so many devices with one CPU's, on a run's first batch."""
    env, layers, settings = _CASES[kind]
    network = oribi.Network(**layers if dtype == "float32" else _AS_IN_ATARI_GPU)
    agent = _with_plain_descent(kind)(**_SIZES, **settings)
    with started(agent, env, network, num_envs=8, devices=devices) as (experiment, loop):
        batch, hparams = first_batch(loop), loop.scheduler.hparams
    cpu = find_platform().cpu
    on_cpu: Finding = {"platform": Platform("cpu", [cpu], cpu), "learner": [cpu], "all_learners": [cpu]}
    layout = dataclasses.replace(
        experiment.layout, placement=dataclasses.replace(experiment.layout.placement, **on_cpu)
    )
    with jax.default_device(cpu):
        fresh = loop.batch_source.fresh
        reference = Learner(
            experiment.config.agent, experiment.model, layout, batch.trajectory, hparams, fresh_batches=fresh, jit=True
        )
        reference.initialize(experiment.config.run.seed, places.by_place(jax.device_get(loop.learner.params())))
    ours, cpus = (_descend(learner, batch, hparams) for learner in (loop.learner, reference))
    difference = float(np.linalg.norm(ours - cpus) / np.linalg.norm(cpus))
    return {"difference": difference, "passed": difference < _TOLERANCES[dtype]}


def _with_plain_descent(kind: type[Agent]) -> type[Agent]:
    """An agent whose update is minus a small multiple of its gradient, taken at the current parameters."""
    return type(kind.__name__, (kind,), {"make_optimizer": lambda *_: optax.sgd(0.01), "stale_gradients": False})


def _descend(learner: Learner, batch: WholeBatch, hparams: Hyperparameters) -> np.ndarray:
    def flat_params() -> np.ndarray:
        params = jax.device_get(learner.params())
        return np.concatenate([x.ravel() for x in jax.tree.leaves(params | {"normalizer": None})])

    before = flat_params()
    learner.learn(batch, hparams)
    return before - flat_params()


def _learn_cartpole(devices: int) -> Finding:
    run = oribi.train(oribi.Impala(), "CartPole-v1", steps=500_000, devices=devices, num_hosts=1, quiet=True)
    score = oribi.evaluate(run.policy, "CartPole-v1").mean
    return {"return": score, "seconds": run.metrics[-1]["seconds"], "passed": score >= _SOLVED}
