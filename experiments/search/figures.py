"""The figure of a search's report."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from oribi.experiments.reports.text import show_value
from oribi.experiments.reports.writing.style import Styles, count_along, panels, shortened
from oribi.experiments.search.ranges import Range, Variation
from oribi.experiments.search.search_file import Search
from oribi.experiments.search.trials import Trial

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
