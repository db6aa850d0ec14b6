"""Memory and speed in each fifth of a run ten times the usual length: long_run.py [AGENT] [STEPS]"""

import statistics
import sys
import tempfile

import psutil

import oribi
from oribi.experiments.flags import AGENTS

agent, steps = AGENTS[sys.argv[1] if sys.argv[1:] else "impala"](), int(sys.argv[2]) if sys.argv[2:] else 5_000_000
fifths = [[] for _ in range(5)]
with (
    tempfile.TemporaryDirectory() as out,
    oribi.Trainer(agent, "CartPole-v1", steps=steps, out=out, checkpoint_seconds=2, quiet=True) as trainer,
):
    for report in trainer:
        fifths[5 * (report["step"] - 1) // steps].append(
            (report["steps_per_second"], psutil.Process().memory_info().rss)
        )
for number, fifth in enumerate(fifths, 1):
    speeds, sizes = zip(*fifth, strict=True)
    print(f"fifth {number}: {statistics.median(speeds):,.0f} steps/s, {max(sizes) / 2**20:,.0f} MiB")
