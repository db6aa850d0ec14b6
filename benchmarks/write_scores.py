"""Rewrites a table of returns in docs/results.md: write_scores.py runs/NAME, for the sweep NAME.toml."""

import sys
from pathlib import Path

import numpy as np
from results_page import replace_table

from oribi.experiments.reports import statistics
from oribi.experiments.reports.curves import read_episode_log
from oribi.experiments.reports.results import read_results
from oribi.experiments.reports.tables import show_number

EVALUATED = ("r2d2_results",)  # R2D2's training episodes include the envs that explore most.
LAST_SHARE = 0.05  # of a run's steps. The episodes that end in them make its score.
FIRST_HEADINGS = {
    "impala_results": "IMPALA on",
    "ppo_results": "PPO on",
    "memory_results": "with a GRU on",
    "atari_results": "game",
    "r2d2_results": "R2D2 on",
    "sac_results": "SAC on",
    "ablations": "ablation on",
    "jax_results": "JAX env",
}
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
    "popgym-CountRecallEasy-v0": "POPGym's GRU 0.18",
    "popgym-HigherLowerEasy-v0": "POPGym's GRU 0.53",
    "popgym-MineSweeperEasy-v0": "POPGym's GRU 0.69",
    "popgym-MultiarmedBanditEasy-v0": "POPGym's GRU 0.62",
    "popgym-RepeatFirstEasy-v0": "POPGym's GRU 1.0",
    "popgym-RepeatPreviousEasy-v0": "POPGym's GRU 1.0",
    "Breakout-v5": "Rainbow 15.6, IQN 31.6",
    "Enduro-v5": "Rainbow 384, IQN 724",
    "Freeway-v5": "Rainbow 27.5, IQN 21.4",
    "Qbert-v5": "Rainbow 1,189, IQN 2,444",
    "Seaquest-v5": "Rainbow 378, IQN 1,195",
    "SpaceInvaders-v5": "Rainbow 437, IQN 612",
    "Asterix-MinAtar": "gymnax's PPO 15",
    "Breakout-MinAtar": "gymnax's PPO 28",
    "Freeway-MinAtar": "gymnax's PPO 58",
    "SpaceInvaders-MinAtar": "gymnax's PPO 131",
}


def score(run):
    episodes = read_episode_log(run.folder, run.num_envs, "return")
    return episodes["value"][episodes["step"] > (1 - LAST_SHARE) * run.steps].mean()


def row(result, sweep, with_method):
    scores = result.scores if sweep in EVALUATED else np.array([score(curve.run) for curve in result.counted])
    return (
        {FIRST_HEADINGS[sweep]: result.title}
        | ({"method": result.method} if with_method else {})
        | {
            "steps": f"{result.step:,}",
            "minutes": f"{np.mean([curve.seconds[-1] for curve in result.counted]) / 60:.1f}",
            "return": statistics.estimate(statistics.mean, [scores]),
            "each seed": "; ".join(map(show_number, scores)),
        }
        | ({"published": PUBLISHED.get(result.task.env)} if sweep != "ablations" else {})
    )


folder = Path(sys.argv[1])
results = read_results([folder], "evaluation_return" if folder.name in EVALUATED else "episode_return")
with_method = len({result.method for result in results}) > 1
replace_table([row(result, folder.name, with_method) for result in results])
