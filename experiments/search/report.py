"""What a search leaves in its folder: the winner's settings, a page, a figure and a table."""

import functools
import re
import shlex
from typing import Any

import numpy as np
import tomli_w

from oribi.errors import OribiError
from oribi.experiments.reports import statistics
from oribi.experiments.reports.text import show_number, show_value
from oribi.experiments.reports.writing.figures import save_figure
from oribi.experiments.reports.writing.files import write_csv
from oribi.experiments.reports.writing.page import escape, markdown_table, show_estimate
from oribi.experiments.search import figures, study
from oribi.experiments.search.loop import Winner
from oribi.experiments.search.method import Method
from oribi.experiments.search.search_file import Search
from oribi.experiments.search.trials import TRIALS_FILE, Trial, merit
from oribi.experiments.storage.run_folder import replacing

BEST_FILE, PAGE_FILE, _FIGURE_FILE, _TABLE_FILE = "best.toml", "search.md", "search.png", "trials.csv"
_FEWEST_TRIALS_TO_COMPARE = 8
_PAIR_OVER_FOUR_LINES = re.compile(r"\[\n +(\d+),\n +(\S+),\n +\]")  # as tomli_w writes each point of a schedule


def refuse_to_replace(search: Search) -> None:
    """Raises if the folder has files of these names that no search has written."""
    for name in (BEST_FILE, PAGE_FILE, _FIGURE_FILE, _TABLE_FILE):
        if (search.root / name).exists() and not (search.root / TRIALS_FILE).exists():
            raise OribiError(
                f"{search.root / name} is not part of a search, and would be replaced. Choose another out."
            )


def write_best(search: Search, winner: Winner) -> None:
    """The settings file that `oribi train --config` takes."""
    text = tomli_w.dumps({"env": search.env} | search.fixed | winner.values)
    text = _PAIR_OVER_FOUR_LINES.sub(r"[\1, \2]", text)
    with replacing(search.root / BEST_FILE) as file:
        file.write(f"# The winner of a search, for oribi train AGENT --config FILE.\n{text}".encode())


def summary(search: Search, winner: Winner, fresh_scores: dict[int, float]) -> str:
    """The winner's scores in words."""
    metric, trial = search.settings.metric, winner.trial
    text = f"Trial {trial.number} won, with a last {metric} of {show_number(trial.scores[-1])} in the search."
    if not fresh_scores:
        return f"{text} That is likely too high, and fresh_seeds would correct it."
    estimate = statistics.estimate(statistics.mean, [np.array(list(fresh_scores.values()))])
    return f"{text} On {len(fresh_scores)} fresh seed(s) its mean is {show_estimate(estimate)}."


def command_to_repeat(search: Search) -> str:
    """The one that trains with the winner's settings."""
    return shlex.join(["oribi", "train", search.agent, f"--config={search.root / BEST_FILE}"])


def write_report(method: Method, trials: list[Trial], winner: Winner, fresh_scores: dict[int, float]) -> None:
    """Replaces any earlier one."""
    search = method.search
    rows = [_row(search, trial) for trial in sorted(trials, key=lambda trial: merit(search, trial), reverse=True)]
    parts = [f"# Search: {escape(search.agent)} on {escape(search.env)}", escape(summary(search, winner, fresh_scores))]
    if len(fresh_scores) > 1:
        each = ", ".join(map(show_number, fresh_scores.values()))
        parts.append(f"The fresh seeds scored {each}. In brackets is the mean's 95% bootstrap interval.")
    parts.append(f"Its settings are in [{BEST_FILE}]({BEST_FILE}).")
    if method.compares_settings:
        parts += ["## Which settings mattered", *_importances(search, trials)]
        draw = functools.partial(figures.draw_scores, search, trials)
    else:
        parts.append("## How the settings changed")
        draw = functools.partial(figures.draw_histories, search, trials, winner.trial)
    table = markdown_table([{name: _shown(value) for name, value in row.items()} for row in rows])
    parts += [f"![A panel for each setting]({_FIGURE_FILE})", "## Trials, best first", table]

    (search.root / PAGE_FILE).write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    write_csv(search.root / _TABLE_FILE, iter(rows))
    save_figure(draw, search.root / _FIGURE_FILE)


def _importances(search: Search, trials: list[Trial]) -> list[str]:
    if len(trials) < _FEWEST_TRIALS_TO_COMPARE:
        return [f"It takes at least {_FEWEST_TRIALS_TO_COMPARE} trials to tell."]
    shares = study.importances(search, trials)
    return [
        "A setting's share is large if the best quarter of the trials agree on it more than all trials do. It holds "
        f"for these ranges alone, and is a rough guide from {len(trials)} trials.",
        markdown_table([{"setting": name, "share": f"{share:.0%}"} for name, share in shares.items()]),
    ]


def _row(search: Search, trial: Trial) -> dict[str, Any]:
    score = trial.scores[-1] if trial.scores else None
    values = {name: x if isinstance(x, int | float) else show_value(x) for name, x in trial.latest_values.items()}
    return {
        "trial": trial.number,
        "state": trial.state,
        "step": trial.step,
        "score": score,
        "copy_of": trial.parent,
        **values,
    }


def _shown(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else show_value(value)
