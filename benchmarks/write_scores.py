"""Rewrites a table of scores in docs/results.md: write_scores.py runs/NAME, for the sweep NAME.toml."""

import sys
from pathlib import Path

import numpy as np
from results_page import replace_table

from oribi.experiments.reports.results import read_results
from oribi.experiments.reports.tables import show_number, show_pairs
from oribi.experiments.storage.run_folder import read_reports

LAST_SHARE = 0.05  # of a run's steps. The training episodes that end in them make its score.
HEADINGS = {
    "impala_results": "IMPALA",
    "qrdqn_results": "QR-DQN",
    "ablations": "ablation",
}  # Others are the agent's name.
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
    "popgym-RepeatPreviousMedium-v0": "POPGym's GRU -0.32",
}
PUBLISHED_FOR = {
    ("SAC", "HalfCheetah-v4"): "Dopamine's SAC 4,846, on v2",
    ("R2D2", "Breakout-v5"): "Dopamine's DQN 6.5",
    ("R2D2", "Qbert-v5"): "Dopamine's DQN 448",
    ("QRDQN", "Breakout-v5"): "Dopamine's QR-DQN 18.7, DQN 6.5",
    ("QRDQN", "Enduro-v5"): "Dopamine's QR-DQN 214, DQN 12.3",
    ("QRDQN", "Freeway-v5"): "Dopamine's QR-DQN 26, DQN 0.7",
    ("QRDQN", "Qbert-v5"): "Dopamine's QR-DQN 701, DQN 448",
    ("QRDQN", "Seaquest-v5"): "Dopamine's QR-DQN 341, DQN 301",
    ("QRDQN", "SpaceInvaders-v5"): "Dopamine's QR-DQN 363, DQN 250",
    ("PQN", "Asterix-MinAtar"): "Ajax's PQN 18.7",
    ("PQN", "Breakout-MinAtar"): "Ajax's PQN 70.7",
    ("SimbaV2", "BallInCupCatch-v1"): "SimbaV2 981, SAC 974",
    ("SimbaV2", "CartpoleSwingup-v1"): "SimbaV2 879, SAC 867",
    ("SimbaV2", "CheetahRun-v1"): "SimbaV2 797, SAC 311",
    ("SimbaV2", "WalkerWalk-v1"): "SimbaV2 972, SAC 595",
}


def score(curve):
    """The run's last evaluation, if it has any, or else the mean return of its last training episodes."""
    steps = curve.run.steps
    last = read_reports(curve.run.folder)[-1]
    return last.get("evaluation_return", curve.mean_return((1 - LAST_SHARE) * steps, steps))


def row(result, heading):
    run, scores = result.counted[0].run, [score(curve) for curve in result.counted]
    is_evaluated = "evaluation_return" in read_reports(run.folder)[-1]
    return {
        f"{heading or run.algorithm} on": result.title,
        "with": show_pairs({name: value for name, value in run.settings.items() if name in run.given - {"steps"}}),
        "steps": f"{run.steps:,}",
        "minutes": f"{np.mean([curve.seconds[-1] for curve in result.counted]) / 60:.1f}",
        "episodes": f"{run.circumstances['evaluation_episodes']} evaluation" if is_evaluated else "training",
        "score": show_number(np.mean(scores)),
        "each seed": "; ".join(map(show_number, scores)),
        "published": PUBLISHED_FOR.get((run.algorithm, result.task.env), PUBLISHED.get(result.task.env)),
    }


folder = Path(sys.argv[1])
replace_table([row(result, HEADINGS.get(folder.name)) for result in read_results([folder], "episode_return")])
