"""Figures that sum up several tasks."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from oribi.experiments.reports.aggregates import Pool
from oribi.experiments.reports.improvements import Improvement
from oribi.experiments.reports.statistics import Estimate
from oribi.experiments.reports.writing.style import Styles, count_along, panels, shortened

_LINEAR_UP_TO = 2  # A few Atari games reach many times the human score, and would squeeze the rest into a corner.


def draw_aggregates(pools: list[Pool], styles: Styles) -> Figure:
    """A row of panels for each pool, with each method's interquartile mean and median."""
    heights = [0.9 + 0.28 * len(pool.aggregates) for pool in pools]
    longest = max(len(shortened(row.label)) for pool in pools for row in pool.aggregates)
    figure = Figure((6.5 + 0.07 * longest, sum(heights)), layout="constrained")
    grid = figure.subplots(len(pools), 2, sharey="row", squeeze=False, height_ratios=heights)
    for pool, pair in zip(pools, grid, strict=True):
        colours = [styles[row.method]["color"] for row in pool.aggregates]
        for axes, name in zip(pair, ("interquartile_mean", "median"), strict=True):
            _draw_intervals(axes, [getattr(row, name) for row in pool.aggregates], colours)
            axes.set_xlabel(name.replace("_", " "))
        pair[0].set_yticks(range(len(colours)), [shortened(row.label) for row in pool.aggregates])
        pair[0].set_title(shortened(pool.title), loc="left")
    return figure


def draw_aggregate_curves(pools: list[Pool], styles: Styles) -> Figure:
    """A panel for each pool, with each method's interquartile mean over training."""
    legend = {row.label: styles[row.method] for pool in pools for row in pool.aggregates if row.curve}
    figure, all_axes = panels([pool.title for pool in pools], legend)
    for axes, pool in zip(all_axes, pools, strict=True):
        rows = [row for row in pool.aggregates if row.curve]
        in_steps = all(row.curve[0].step is not None for row in rows)
        for row in rows:
            positions = [point.step if in_steps else point.share for point in row.curve]
            _draw_band(axes, positions, [point.interquartile_mean for point in row.curve], styles[row.method])
        axes.set_ylabel("interquartile mean")
        count_along(axes, "steps" if in_steps else "share of each task's steps")
    return figure


def draw_profiles(pools: list[Pool], styles: Styles) -> Figure:
    """A panel for each pool, with the share of each method's runs that score above each threshold."""
    lines = {method: style | {"markevery": 0.15} for method, style in styles.items()}
    legend = {row.label: styles[row.method] for pool in pools for row in pool.aggregates}
    figure, all_axes = panels([pool.title for pool in pools], legend)
    for axes, pool in zip(all_axes, pools, strict=True):
        for row, shares in zip(pool.aggregates, pool.profiles, strict=True):
            _draw_band(axes, pool.thresholds, shares, lines[row.method], step="post")
        if pool.thresholds[-1] > 4 * _LINEAR_UP_TO:
            axes.set_xscale("symlog", linthresh=_LINEAR_UP_TO, base=2)
            axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="normalised score", ylabel="share of runs above it", ylim=(-0.03, 1.03))
    return figure


def draw_improvements(improvements: list[Improvement], styles: Styles) -> Figure:
    """A line for each pair of methods."""
    names = []
    for one in improvements:
        remarks = ", ".join(filter(None, [one.protocol, "" if one.finished else "unfinished"]))
        names.append(
            f"{shortened(one.method)} > {shortened(one.rival)}" + (f" ({shortened(remarks)})" if remarks else "")
        )
    figure = Figure((4 + 0.07 * max(map(len, names)), 0.9 + 0.28 * len(names)), layout="constrained")
    axes = figure.add_subplot()
    _draw_intervals(
        axes, [one.probability for one in improvements], [styles[one.method]["color"] for one in improvements]
    )
    axes.axvline(0.5, color="#777777", linewidth=0.8)
    axes.set(xlabel="probability of improvement", xlim=(-0.03, 1.03), xticks=np.linspace(0, 1, 5))
    axes.set_yticks(range(len(names)), names)
    return figure


def _draw_intervals(axes: Any, estimates: list[Estimate], colours: list[str]) -> None:
    for position, ((value, low, high), colour) in enumerate(zip(estimates, colours, strict=True)):
        if low is not None and high is not None:
            axes.barh(position, high - low, 0.55, low, color=colour, alpha=0.35)
        axes.plot(value, position, "o", color=colour)
    axes.use_sticky_edges = False
    axes.set_ylim(len(estimates) - 0.4, -0.6)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.grid(axis="x")


def _draw_band(
    axes: Any, positions: Any, estimates: list[Estimate], style: dict[str, Any], step: str | None = None
) -> None:
    values, low, high = zip(*estimates, strict=True)
    axes.plot(positions, values, drawstyle=f"steps-{step}" if step else "default", **{"linewidth": 1.4} | style)
    if low[0] is not None:
        axes.fill_between(positions, low, high, step=step, color=style["color"], alpha=0.18, linewidth=0)
