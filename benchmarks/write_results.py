"""Rewrites the tables of the other agents in docs/results.md from the runs of results.toml: write_results.py FOLDER"""

import sys
from pathlib import Path

from results_page import replace_table

from oribi.experiments.reports.report import shown_score
from oribi.experiments.reports.results import read_results
from oribi.experiments.reports.tables import show_number

METRIC = "evaluation_return"
TARGETS = {"CartPole-v1": 475, "Acrobot-v1": -100, "Pendulum-v1": -200, "HalfCheetah-v4": 2000}
TARGETS |= {"MiniGrid-DoorKey-6x6-v0": 0.9, "popgym-PositionOnlyCartPoleEasy-v0": 0.9}


def row(result):
    shown, target = shown_score(result, METRIC), TARGETS[result.task.env]
    verdict = f"{target:,}: {'met' if result.finished and result.scores.mean() >= target else 'MISSED'}"
    return {name: shown[name] for name in ("task", "method", "seeds", "steps", "seconds")} | {
        "mean": show_number(result.scores.mean()),
        "each seed": "; ".join(map(show_number, result.scores)),
        "target": "none" if "memory=none" in result.method else verdict,
    }


def rows_without_target(results):
    methods, scores = sorted({result.method for result in results}), {}
    for result in results:
        scores.setdefault(result.title, dict.fromkeys(methods))[result.method] = show_number(result.scores.mean())
    return [{"env": title} | by_method for title, by_method in scores.items()]


results = read_results([Path(sys.argv[1])], METRIC)
with_target = [result for result in results if result.task.env in TARGETS]
replace_table([row(result) for result in with_target])
replace_table(rows_without_target([result for result in results if result.task.env not in TARGETS]))
