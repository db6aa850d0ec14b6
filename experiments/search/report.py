"""The figure of a search's report.

What a search leaves in its folder: the winner's settings, a page, a figure and a table.
"""

import functools
import os
import re
import shlex
from collections.abc import Callable
from typing import Any

import numpy as np
import tomli_w
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from oribi.errors import OribiError, first_line
from oribi.experiments.jobs import LOG
from oribi.experiments.reports import statistics
from oribi.experiments.reports.figures.drawing import Styles, count_along, panels, save_figure, shortened
from oribi.experiments.reports.report import write_csv
from oribi.experiments.reports.tables import escape, markdown_table, show_estimate
from oribi.experiments.reports.text import readable, show_number, show_some, show_value
from oribi.experiments.search import methods as study
from oribi.experiments.search.methods import Method, Winner, find_winner, fresh_scores
from oribi.experiments.search.search_file import Range, Search, Variation
from oribi.experiments.search.trials import TRIALS_FILE, TRIALS_FOLDER, WINNER_FOLDER, Trial, has_lost_its_runs, merit
from oribi.experiments.storage.run_folder import replacing
from oribi.experiments.terminal import say

_DOTS: Styles = {
    "finished": {"color": "#0072B2", "marker": "o", "linestyle": ""},
    "ended early, at its last score": {"color": "#999999", "marker": "x", "linestyle": ""},
}
_LINES: Styles = {"the winner": {"color": "#D55E00", "zorder": 3}, "the others": {"color": "#BBBBBB", "linewidth": 1}}


def draw_scores(search: Search, trials: list[Trial]) -> Figure:
    """For each setting, the trials' scores against its values."""
    figure, all_axes = panels(list(search.varied), _DOTS)
    finished_style, ended_style = _DOTS.values()
    for axes, (name, variation) in zip(all_axes, search.varied.items(), strict=True):
        for trial in (trial for trial in trials if trial.scores):
            place = trial.values[name] if isinstance(variation, Range) else variation.index(trial.values[name])
            axes.plot(place, trial.scores[-1], **finished_style if trial.state == "finished" else ended_style)
        _mark_values(axes, variation)
        axes.set_ylabel(search.settings.metric)
    return figure


def draw_histories(search: Search, trials: list[Trial], winner: Trial | None) -> Figure:
    """For each setting, its values over the steps of each trial."""
    figure, all_axes = panels(list(search.varied), _LINES)
    winners_style, others_style = _LINES.values()
    for axes, (name, variation) in zip(all_axes, search.varied.items(), strict=True):
        for trial in trials:
            points = [(0, trial.values), *trial.changes, (trial.step, trial.latest_values)]
            steps, values = [step for step, _ in points], [values[name] for _, values in points]
            axes.step(steps, values, where="post", **winners_style if trial is winner else others_style)
        if isinstance(variation, Range) and variation.log:
            _make_logarithmic(axes.set_yscale, axes.yaxis)
        count_along(axes, "steps")
    return figure


def _mark_values(axes: Any, variation: Variation) -> None:
    if not isinstance(variation, Range):
        axes.set_xticks(range(len(variation)), [shortened(show_value(value)) for value in variation])
    elif variation.log:
        _make_logarithmic(axes.set_xscale, axes.xaxis)


def _make_logarithmic(set_scale: Any, axis: Any) -> None:
    """The usual labels of such an axis are formulas, which the report's style would show as their source."""
    set_scale("log")
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(LogFormatter(labelOnlyBase=False))


BEST_FILE, PAGE_FILE, _FIGURE_FILE, _TABLE_FILE = "best.toml", "search.md", "search.png", "trials.csv"
_FEWEST_TRIALS_TO_COMPARE = 8
_PAIR_OVER_FOUR_LINES = re.compile(r"\[\n +(\d+),\n +(\S+),\n +\]")  # as tomli_w writes each point of a schedule


def refuse_to_replace(search: Search) -> None:
    """Raises if the folder has files of these names that no search has written."""
    for name in (BEST_FILE, PAGE_FILE, _FIGURE_FILE, _TABLE_FILE, TRIALS_FOLDER, WINNER_FOLDER):
        if os.path.lexists(search.root / name) and not (search.root / TRIALS_FILE).exists():
            raise OribiError(
                f"{search.root / name} is not part of a search, and would be replaced. Choose another out."
            )


def summary(search: Search, winner: Winner) -> str:
    """The winner's scores in words. A mean over the fresh seeds is given only if all of them have a score."""
    metric, trial, scores = search.settings.metric, winner.trial, fresh_scores(search, winner)
    text = f"Trial {trial.number} won, with a last {metric} of {show_number(trial.scores[-1])} in the search."
    if not scores:
        return f"{text} That is likely too high, and fresh_seeds would correct it."
    each = ", ".join(f"{show_number(score)} with seed {seed}" for seed, score in scores.items() if score is not None)
    each = f" The fresh seeds scored {each}." if each else ""
    if missing := [seed for seed, score in scores.items() if score is None]:
        log = winner.fresh_jobs[missing[0]].folder.relative_to(search.root) / LOG
        return (
            f"{text} That is likely too high. There is no mean on fresh seeds, because {len(missing)} of "
            f"{len(scores)} failed or did not finish: seed {show_some(missing)}. See {log}.{each}"
        )
    estimate = statistics.estimate(statistics.mean, [np.array(list(scores.values()))])
    text += f" On {len(scores)} fresh seed(s) its mean is {show_estimate(estimate)}."
    return f"{text} In brackets is the mean's 95% bootstrap interval.{each}" if len(scores) > 1 else text


def command_to_repeat(search: Search) -> str:
    """The command that trains with the winner's settings."""
    return shlex.join(["oribi", "train", search.agent, f"--config={search.root / BEST_FILE}"])


def write_report(method: Method, trials: list[Trial], with_figure: bool = False) -> None:
    """Replaces best.toml, the table, the page and the figure with what holds for the trials so far."""
    search, winner = method.search, find_winner(method, trials)
    for name in (BEST_FILE, PAGE_FILE, _FIGURE_FILE, _TABLE_FILE):
        (search.root / name).unlink(missing_ok=True)  # It may be a link, and it must not outlast its trials.
    rows = [_row(search, trial) for trial in sorted(trials, key=lambda trial: merit(search, trial), reverse=True)]
    write_csv(search.root / _TABLE_FILE, iter(rows))
    if winner:
        _write_best(search, winner)
    parts = [f"# Search: {escape(search.agent)} on {escape(readable(search.env))}"]
    parts += [escape(readable(text)) for text in findings(search, trials, winner)]
    if winner:
        parts.append(f"The settings of trial {winner.trial.number} are in [{BEST_FILE}]({BEST_FILE}).")
    if method.compares_settings:
        parts += ["## Which settings mattered", *_importances(search, trials)]
        draw = functools.partial(draw_scores, search, trials)
    else:
        parts.append("## How the settings changed")
        draw = functools.partial(draw_histories, search, trials, winner.trial if winner else None)
    parts.append(_save_figure(search, draw) if with_figure else "The figure is drawn when the search ends.")
    parts += ["## Trials, best first", markdown_table([{name: _shown(x) for name, x in row.items()} for row in rows])]
    with replacing(search.root / PAGE_FILE) as file:
        file.write(("\n\n".join(parts) + "\n").encode())


def _write_best(search: Search, winner: Winner) -> None:
    text = tomli_w.dumps({"env": search.env} | search.fixed | winner.values)
    text = _PAIR_OVER_FOUR_LINES.sub(r"[\1, \2]", text)
    with replacing(search.root / BEST_FILE) as file:
        file.write(f"# Trial {winner.trial.number} of a search, for oribi train AGENT --config FILE.\n{text}".encode())


def findings(search: Search, trials: list[Trial], winner: Winner | None) -> list[str]:
    """Paragraphs that say who won, and what is unfinished, has failed or is lost."""
    if any(trial.state == "training" for trial in trials):
        lead = f" Of the trials that have finished, trial {winner.trial.number} leads." if winner else ""
        paragraphs = [f"The search is unfinished, and the same command goes on.{lead}"]
    else:
        paragraphs = [summary(search, winner) if winner else "No trial has finished."]
    if failed := [trial.number for trial in trials if trial.state == "failed"]:
        paragraphs.append(f"These trials failed: {show_some(failed, 20)}. See {TRIALS_FOLDER}/N/seedS/{LOG}.")
    if lost := [trial.number for trial in trials if has_lost_its_runs(search, trial)]:
        paragraphs.append(
            f"The runs of these trials were removed or changed after they were scored: {show_some(lost, 20)}. "
            f"Their scores are those that {TRIALS_FILE} has kept."
        )
    return paragraphs


def _save_figure(search: Search, draw: Callable[[], Figure]) -> str:
    """Returns the line of the page that shows the figure, or that says why there is none."""
    try:
        save_figure(draw, search.root / _FIGURE_FILE)
    except Exception as error:  # The page and the table matter more.
        say(failure := f"The figure could not be drawn: {readable(first_line(error))}")
        return escape(failure)
    return f"![A panel for each setting]({_FIGURE_FILE})"


def _importances(search: Search, trials: list[Trial]) -> list[str]:
    ended = [trial for trial in trials if trial.state != "training"]
    if len(ended) < _FEWEST_TRIALS_TO_COMPARE:
        return [f"It takes at least {_FEWEST_TRIALS_TO_COMPARE} trials to tell."]
    if not (shares := study.importances(search, ended)):
        return ["Too many trials have the same score to tell."]
    return [
        "A setting's share is large if the best quarter of the trials agree on it more than all trials do. It holds "
        f"for these ranges alone, and is a rough guide from {len(ended)} trials.",
        markdown_table([{"setting": name, "share": f"{share:.0%}"} for name, share in shares.items()]),
    ]


def _row(search: Search, trial: Trial) -> dict[str, Any]:
    score = trial.scores[-1] if trial.scores else None
    row = {"trial": trial.number, "state": trial.state, "step": trial.step, "score": score, "copy_of": trial.parent}
    return row | {
        f"setting/{name}" if name in row else name: value if isinstance(value, int | float) else show_value(value)
        for name, value in trial.latest_values.items()
    }


def _shown(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else show_value(value)
