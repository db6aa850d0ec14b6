"""The pictures of a report."""

import itertools
import math
import textwrap
from pathlib import Path
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from oribi.experiments.reports import aggregates, statistics
from oribi.experiments.reports.aggregates import Pool
from oribi.experiments.reports.results import Result

Axis = Literal["steps", "seconds"]
_POINTS = 200
# Okabe and Ito's colours, which stay apart for colour-blind readers, and one more.
_COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#882255")
_LINES = ("-", "--", "-.", ":")
_CLEANBA_STYLE: dict[str, Any] = {"color": "#777777", "linestyle": ":"}
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Names are the user's text.
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "savefig.dpi": 130,
}


@matplotlib.rc_context(_STYLE)
def draw_curves(results: list[Result], metric: str, axis: Axis, stem: Path) -> None:
    """A panel for each task, and a line for each method."""
    tasks, styles = list(dict.fromkeys(result.task for result in results)), _styles(results)
    columns = len(tasks) if len(tasks) <= 3 else math.ceil(math.sqrt(len(tasks)))
    rows, width = math.ceil(len(tasks) / columns), max(3.3 * columns, 5.5)
    if aggregates.is_score(metric) and any(aggregates.cleanba_score(task) is not None for task in tasks):
        styles[aggregates.CLEANBA] = _CLEANBA_STYLE
    legend_columns = max(1, min(len(styles), int(width / (0.7 + 0.07 * max(map(len, styles))))))
    height = max(2.5 * rows, 3.0) + 0.22 * math.ceil(len(styles) / legend_columns)
    figure = Figure((width, height), layout="constrained")
    for index, task in enumerate(tasks):
        axes = figure.add_subplot(rows, columns, index + 1)
        rivals = [result for result in results if result.task == task]
        unit, size = _unit(axis, max(getattr(curve, axis)[-1] for result in rivals for curve in result.curves))
        for result in rivals:
            _draw_result(axes, result, axis, size, styles[result.method])
        if aggregates.CLEANBA in styles and (published := aggregates.cleanba_score(task)) is not None:
            axes.axhline(published, **_CLEANBA_STYLE)
        axes.set_title(textwrap.fill(rivals[0].title, int(12 * width / columns)))
        leftmost = index % columns == 0
        axes.set(xlabel=unit, ylabel=metric.replace("_", " ") if leftmost else "", xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(_short_number))
        axes.grid()
    handles = [Line2D([], [], **style) for style in styles.values()]
    figure.legend(handles, list(styles), loc="outside lower center", ncols=legend_columns)
    _save(figure, stem)


@matplotlib.rc_context(_STYLE)
def draw_aggregates(pools: list[Pool], results: list[Result], stem: Path) -> None:
    """A row of panels for each pool, with each method's interquartile mean and median."""
    styles = _styles(results) | {aggregates.CLEANBA: _CLEANBA_STYLE}
    heights = [0.9 + 0.28 * len(pool.aggregates) for pool in pools]
    longest = max(len(row.method) for pool in pools for row in pool.aggregates)
    figure = Figure((6.5 + 0.07 * longest, sum(heights)), layout="constrained")
    panels = figure.subplots(len(pools), 2, sharey="row", squeeze=False, height_ratios=heights)
    for pool, pair in zip(pools, panels, strict=True):
        for axes, name in zip(pair, ("interquartile_mean", "median"), strict=True):
            for position, row in enumerate(pool.aggregates):
                value, low, high = getattr(row, name)
                colour = styles[row.method]["color"]
                if low is not None:
                    axes.barh(position, high - low, 0.55, low, color=colour, alpha=0.35)
                axes.plot(value, position, "o", color=colour)
            axes.use_sticky_edges = False
            axes.set(xlabel=name.replace("_", " "), ylim=(len(pool.aggregates) - 0.4, -0.6))
            axes.xaxis.set_major_locator(MaxNLocator(5))
            axes.grid(axis="x")
        names = [row.label for row in pool.aggregates]
        pair[0].set_yticks(range(len(names)), names)
        pair[0].set_title(pool.title, loc="left")
    _save(figure, stem)


def _draw_result(axes: Any, result: Result, axis: Axis, size: float, style: dict[str, Any]) -> None:
    """The mean and its interval where all counted seeds have values, and each seed faintly where they do not."""
    xs = [getattr(curve, axis) / size for curve in result.counted]
    # A finished seed keeps its score while slower ones catch up.
    start, ends = max(x[0] for x in xs), [x[-1] for x in xs]
    stop = max(ends) if result.finished else min(ends)
    if start <= stop:
        grid = np.linspace(start, stop, _POINTS)
        values = np.array([np.interp(grid, x, curve.values) for x, curve in zip(xs, result.counted, strict=True)])
        axes.plot(grid, values.mean(0), marker="o" if start == stop else "", linewidth=1.4, **style)
        axes.fill_between(grid, *statistics.band(values), color=style["color"], alpha=0.18, linewidth=0)
    for curve in result.curves if len(result.curves) > 1 else ():
        if not curve.finished:
            axes.plot(getattr(curve, axis) / size, curve.values, linewidth=0.6, alpha=0.6, **style)


def _styles(results: list[Result]) -> dict[str, dict[str, Any]]:
    """Variants of an algorithm share its colour where a few algorithms are compared. Otherwise colours come first."""
    methods = sorted({result.method for result in results})
    families = [list(group) for _, group in itertools.groupby(methods, lambda method: method.split()[0])]
    if not (1 < len(families) <= len(_COLOURS) and max(map(len, families)) <= 3):
        families = [methods[index :: len(_COLOURS)] for index in range(len(_COLOURS))]
    return {
        method: {"color": colour, "linestyle": line}
        for colour, family in zip(_COLOURS, families, strict=False)
        for line, method in zip(itertools.cycle(_LINES), family)
    }


def _unit(axis: Axis, longest: float) -> tuple[str, float]:
    if axis == "steps":
        return "steps", 1
    if longest > 3 * 3600:
        return "hours", 3600
    return ("minutes", 60) if longest > 300 else ("seconds", 1)


def _short_number(value: float, _: int) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def _save(figure: Figure, stem: Path) -> None:
    for suffix in (".png", ".pdf"):
        figure.savefig(stem.with_suffix(suffix))
