"""Learning curves, with a panel for each task."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from oribi.experiments.reports import aggregates
from oribi.experiments.reports.published.matching import Published
from oribi.experiments.reports.reading.curves import thinned
from oribi.experiments.reports.results import MOST_POINTS, Axis, Result, by_task
from oribi.experiments.reports.writing.style import count_along, line_styles, panels, shortened


def draw_curves(results: list[Result], metric: str, axis: Axis, published: list[Published]) -> Figure:
    """A line for each method. Published scores have steps but no times."""
    tasks, published = by_task(results), published if axis == "steps" else []
    styles = line_styles((result.method for result in results), (one.label for one in published))
    cleanba = {task: aggregates.cleanba_score(task) if aggregates.is_score(metric) else None for task in tasks}
    if all(score is None for score in cleanba.values()):
        del styles[aggregates.CLEANBA]
    figure, all_axes = panels([rivals[0].title for rivals in tasks.values()], styles)
    for axes, (task, rivals) in zip(all_axes, tasks.items(), strict=True):
        unit, size = _unit(axis, max(getattr(curve, axis)[-1] for result in rivals for curve in result.curves))
        for one in published:
            if one.task == task:
                _draw_published(axes, one, styles[one.label])
        for result in rivals:
            _draw_result(axes, result, axis, size, styles[result.method])
        if cleanba[task] is not None:
            axes.axhline(cleanba[task], **styles[aggregates.CLEANBA])
        if axes.get_subplotspec().is_first_col():
            axes.set_ylabel(shortened(metric.replace("_", " ")))
        count_along(axes, unit)
    return figure


def _draw_result(axes: Any, result: Result, axis: Axis, size: float, style: dict[str, Any]) -> None:
    """The mean and its interval where all counted seeds have values, and each seed faintly where they do not."""
    positions, mean, low, high = result.mean_curve(axis)
    if len(positions) == 1:
        axes.plot(positions / size, mean, marker="o", **style)
        axes.vlines(positions / size, low, high, color=style["color"], alpha=0.35, linewidth=4)
        axes.update_datalim([(0, mean[0])])  # so that the axis from 0 leaves a margin beyond the point
    else:
        axes.plot(positions / size, mean, linewidth=1.4, **style)
        axes.fill_between(positions / size, low, high, color=style["color"], alpha=0.18, linewidth=0)
    for curve in result.curves if len(result.curves) > 1 else ():
        if not curve.finished:
            shown = thinned(len(curve.values), MOST_POINTS)
            axes.plot(getattr(curve, axis)[shown] / size, curve.values[shown], linewidth=0.6, alpha=0.6, **style)


def _draw_published(axes: Any, one: Published, style: dict[str, Any]) -> None:
    """As far as the runs go, with a marker on each published point. Later points would dwarf the runs."""
    within = one.baseline.steps <= one.step
    steps, scores = (
        np.append(one.baseline.steps[within], float(one.step)),
        np.append(one.baseline.scores[within], one.score),
    )
    axes.plot(steps, scores, markevery=list(range(within.sum())), **style)


def _unit(axis: Axis, longest: float) -> tuple[str, float]:
    if axis == "steps":
        return "steps", 1
    if longest > 3 * 3600:
        return "hours", 3600
    return ("minutes", 60) if longest > 300 else ("seconds", 1)
