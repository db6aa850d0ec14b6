"""The memory of a full replay of Pong, and its share of R2D2's time: replay_cost.py CAPACITY [ENV]

Replay is filled by adding real unrolls over and over, since playing a million steps would take far longer.
"""

import sys
import time

import numpy as np
import psutil

import oribi

capacity, env = int(sys.argv[1]), sys.argv[2] if sys.argv[2:] else "Pong-v5"
settings = {"network": oribi.Network(memory="lstm"), "steps": 10**9, "report_every": 1, "quiet": True}
with oribi.Trainer(oribi.R2D2(replay_capacity=capacity, replay_min_size=5_000), env, **settings) as trainer:
    buffer, stopwatch = trainer._loop.batch_source.buffer, trainer._loop.learner.stopwatch
    add, recorded = buffer.add, []
    buffer.add = lambda *arguments: recorded.append(arguments) or add(*arguments)
    next(report for report in trainer if report["updates"] > 1)
    buffer.add, chance = add, np.random.default_rng(0)
    for turn in range(int(1.1 * capacity / recorded[0][1].valid.size)):
        keys = add(*recorded[turn % len(recorded)])
        buffer.set_priorities(keys, chance.random(len(keys.envs)))
    recorded.clear()
    next(iter(trainer))
    before, began, first_step = stopwatch.seconds(), time.monotonic(), trainer.steps
    next(report for report in trainer if time.monotonic() - began > 8)
    spent = stopwatch.seconds() - before
    print(
        f"{env}: {buffer.size:,} steps held in {trainer._experiment.memory_use['replay'] / 1e9:.2f} GB; "
        f"the whole process {psutil.Process().memory_info().rss / 1e9:.2f} GB; "
        f"replay holds the learner up for {spent['batching'] / spent.total():.1%} of the time, "
        f"and runs beside it for {spent['overlapped batching'] / spent.total():.1%}; "
        f"{(trainer.steps - first_step) / spent.total():,.0f} steps/s"
    )
