"""Atari: the envs alone, acting alone, learning alone and the whole."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from oribi.agents import R2D2, Agent, Impala
from oribi.envs.batched import env_seeds
from oribi.experiments import presets
from oribi.experiments.bench.findings import DEVICE_COUNTS, Finding, Probe
from oribi.experiments.bench.parts import act_for_a_round, first_batch, rate, started
from oribi.experiments.setup import Experiment
from oribi.runtime.loop import ActorLoop, Reporter
from oribi.runtime.machine import find_platform, simulate_devices

_GAME, _FRAMES_PER_STEP = "Breakout-v5", 4


def probes(seconds: float, devices: int | None) -> Iterator[Probe]:
    """IMPALA on 1, 2, 4 and 8 devices. On accelerators, the envs and the batch grow with them, and R2D2 runs too."""
    simulate_devices(devices or 1, asked=True)
    platform = find_platform()
    preset = "atari_gpu" if platform.accelerated else "atari"
    counts = [count for count in DEVICE_COUNTS if count <= (devices or len(platform.devices))]
    runs: list[tuple[type[Agent], int]] = [(Impala, count) for count in counts]
    if platform.accelerated:
        runs.insert(1, (R2D2, 1))
    for kind, count in runs:
        table, growth = presets.preset_table(preset, kind), count if platform.accelerated else 1
        flags = {"preset": preset, "devices": count} | {
            name: growth * table[name] for name in ("num_envs", "batch_size")
        }
        yield (
            {"kind": "atari", "agent": kind.__name__, "flags": flags},
            functools.partial(_measure, kind, flags, seconds),
        )


def _measure(kind: type[Agent], flags: Finding, seconds: float) -> Finding:
    """In frames a second. Learning counts those that its batches stand for."""
    settings = {name: value for name, value in flags.items() if name != "batch_size"}
    with started(kind(batch_size=flags["batch_size"]), _GAME, **settings) as (experiment, loop):
        batch, agent = first_batch(loop), experiment.config.agent
        steps = {"acting": rate(lambda: act_for_a_round(loop), seconds)}
        steps["whole"] = rate(_rounds_of(experiment, loop), 2 * seconds)
        loop.collector.close()

        def learn() -> int:
            loop.learner.learn(batch, loop.scheduler.hparams)
            return 1

        batches = rate(learn, seconds)
    replay = agent.replay()
    new_steps_per_batch = agent.batch_size * agent.unroll_length / ((replay and replay.ratio) or 1)
    steps |= {"learning": batches * new_steps_per_batch, "envs": _step_envs(experiment, seconds)}
    frames = {name: _FRAMES_PER_STEP * steps[name] for name in ("envs", "acting", "learning", "whole")}
    updates = math.prod(agent.passes()) * steps["whole"] / new_steps_per_batch
    return {"frames_per_second": frames, "updates_per_second": updates}


def _rounds_of(experiment: Experiment, loop: ActorLoop) -> Callable[[], int]:
    hosts = experiment.layout.hosts
    reporter = Reporter(loop, hosts, [], report_every=1, earlier=[])

    def train() -> int:
        before = loop.progress.steps
        return loop.train_until_report(hosts, reporter, signal=int)["step"] - before

    return train


def _step_envs(experiment: Experiment, seconds: float) -> float:
    """With random actions, and stepping apart if they do so in the run."""
    source, layout, random = experiment.source, experiment.layout, np.random.default_rng(0)
    seeds, (choices,) = env_seeds(range(layout.num_envs), 0), experiment.model.spec.choices
    if layout.steps_asynchronously:
        with contextlib.closing(source.open_async(seeds, layout.workers, layout.num_envs // 4)) as apart:

            def step_some() -> int:
                rows, _ = apart.receive()
                apart.send(rows, random.integers(choices, size=len(rows)))
                return len(rows)

            return rate(step_some, seconds)
    with contextlib.closing(source.open(seeds, layout.workers)) as envs:
        envs.reset()
        return rate(lambda: len(envs.step(random.integers(choices, size=len(seeds))).reward), seconds)
