"""Races IMPALA and PPO to published scores, and rewrites that table of docs/results.md: time_to_score.py

Each run is a process of its own on one core, so that all pay for importing and compiling. What has been run is kept in
runs/time_to_score, and is not run again.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from results_page import replace_table

FOLDER = Path("runs/time_to_score")
SEEDS = (0, 1, 2)
AGENTS = {"IMPALA": "Impala", "PPO": "PPO"}
SCORES_AND_STEPS = {
    "LunarLander-v3": (200, 1_000_000),
    "LunarLanderContinuous-v3": (200, 1_000_000),
    "MiniGrid-LavaGapS7-v0": (0.9, 600_000),
    "HalfCheetah-v4": (1_443, 1_000_000),
    "Hopper-v4": (2_383, 1_000_000),
    "Walker2d-v4": (2_288, 1_000_000),
    "Humanoid-v4": (716, 1_000_000),
}


def race(agent, env, seed):
    """CPU seconds of this process until the mean of the last 100 games reaches the score, or infinity."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    import oribi  # after the core is chosen, by which XLA sizes its threads

    score, steps = SCORES_AND_STEPS[env]
    settings = {"steps": steps, "seed": seed, "compilation_cache": False, "quiet": True}
    with oribi.Trainer(getattr(oribi, AGENTS[agent])(), env, **settings) as trainer:
        for report in trainer:
            if report.get("episode_return", -math.inf) >= score:
                return time.process_time()
    return math.inf


def seconds(agent, env, seed):
    kept = FOLDER / f"{agent}-{env}-{seed}.json"
    if not kept.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(subprocess.check_output([sys.executable, __file__, agent, env, str(seed)]))
    return json.loads(kept.read_text())


def cell(times):
    median, *each = ("never" if math.isinf(value) else f"{value:.0f}" for value in (statistics.median(times), *times))
    return f"{median} ({'; '.join(each)})"


def row(env):
    times = {agent: cell([seconds(agent, env, seed) for seed in SEEDS]) for agent in AGENTS}
    return {"CPU seconds on": env, "to reach": f"{SCORES_AND_STEPS[env][0]:,}"} | times


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(race(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
    else:
        replace_table([row(env) for env in SCORES_AND_STEPS])
