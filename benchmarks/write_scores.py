"""Rewrites a table of training returns in docs/results.md: write_scores.py runs/NAME, for the sweep NAME.toml."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
from results_page import DOCS, replace_table

from oribi.experiments.reports.reading.curves import find_runs, read_curves
from oribi.experiments.reports.results import make_results
from oribi.experiments.reports.text import Notes, show_number
from oribi.experiments.reports.writing.figures import save_figure
from oribi.experiments.reports.writing.page import show_estimate
from oribi.experiments.reports.writing.task_figures import draw_curves

METRIC = "episode_return"
# For each sweep, the heading of its table's first column, and the training games in a score.
TABLES = {"impala_results": ("IMPALA on", 32), "ablations": ("ablation on", 32), "jax_results": ("JAX env", 100)}
PUBLISHED = {
    "Hopper-v4": "CleanRL's PPO 2,383",
    "Walker2d-v4": "CleanRL's PPO 2,288",
    "HalfCheetah-v4": "CleanRL's PPO 1,443",
    "Humanoid-v4": "CleanRL's PPO 716",
    "LunarLander-v3": "RL Zoo's PPO 242",
    "LunarLanderContinuous-v3": "RL Zoo's PPO 271",
    "CartpoleSwingup-v1": "PPO 241, DreamerV3 858",
    "CheetahRun-v1": "PPO 82, DreamerV3 632",
    "WalkerWalk-v1": "PPO 63, DreamerV3 939",
    "BallInCupCatch-v1": "PPO 652, DreamerV3 818",
    "Asterix-MinAtar": "gymnax's PPO 15",
    "Breakout-MinAtar": "gymnax's PPO 28",
    "Freeway-MinAtar": "gymnax's PPO 58",
    "SpaceInvaders-MinAtar": "gymnax's PPO 131",
}


def row(result, heading, with_method, with_published):
    return (
        {heading: result.title}
        | ({"method": result.method} if with_method else {})
        | {
            "steps": f"{result.step:,}",
            "minutes": f"{np.mean([curve.seconds[-1] for curve in result.counted]) / 60:.1f}",
            "first games": show_number(np.mean([curve.values[0] for curve in result.counted])),
            "return": show_estimate(result.score),
            "each seed": "; ".join(map(show_number, result.scores)),
        }
        | ({"published": PUBLISHED.get(result.task.env, "")} if with_published else {})
    )


folder, notes = Path(sys.argv[1]), Notes()
heading, window = TABLES[folder.name]
results = make_results(read_curves(find_runs([folder], notes), METRIC, window, notes), notes)
with_method = len({result.method for result in results}) > 1
replace_table([row(result, heading, with_method, folder.name != "ablations") for result in results])
if folder.name == "impala_results":
    save_figure(partial(draw_curves, results, METRIC, "steps", []), DOCS / "results-steps.png")
