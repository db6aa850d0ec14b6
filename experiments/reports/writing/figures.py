"""Which figures a report has, and saving them."""

import logging
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from oribi.experiments.reports.findings import Findings
from oribi.experiments.reports.writing import pool_figures
from oribi.experiments.reports.writing.style import RC, line_styles
from oribi.experiments.reports.writing.task_figures import draw_curves
from oribi.experiments.storage.run_folder import replacing

CAPTIONS = {
    "steps": "Against steps",
    "time": "Against time",
    "aggregates": "Aggregates",
    "aggregate_curves": "The interquartile mean over training",
    "profiles": "Performance profiles",
    "improvements": "Probability of improvement",
}
_MOST_PAIRS_DRAWN = 45  # those of ten methods
_log = logging.getLogger("oribi")


def figures_of(findings: Findings) -> dict[str, Callable[[], Figure]]:
    """A function that draws each figure for which there is something to show, by the figure's name."""
    results, pools, published = findings.results, findings.pools, findings.published
    styles = line_styles((result.method for result in results), (one.label for one in published))
    figures: dict[str, Callable[[], Figure]] = {
        "steps": partial(draw_curves, results, findings.metric, "steps", published),
        "time": partial(draw_curves, results, findings.metric, "seconds", published),
    }
    if pools:
        figures["aggregates"] = partial(pool_figures.draw_aggregates, pools, styles)
        figures["profiles"] = partial(pool_figures.draw_profiles, pools, styles)
    if with_curves := [pool for pool in pools if any(row.curve for row in pool.aggregates)]:
        figures["aggregate_curves"] = partial(pool_figures.draw_aggregate_curves, with_curves, styles)
    if 0 < len(findings.improvements) <= _MOST_PAIRS_DRAWN:
        figures["improvements"] = partial(pool_figures.draw_improvements, findings.improvements, styles)
    return figures


def draw_figures(findings: Findings, out: Path) -> None:
    """Saves each as a PNG and a PDF."""
    # Matplotlib warns of every character that its font lacks, each time with a line of our source.
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always", UserWarning)
        for name, draw in figures_of(findings).items():
            save_figure(draw, out / f"{name}.png", out / f"{name}.pdf")
    if flaws := [complaint.message for complaint in complaints if complaint.category is UserWarning]:
        _log.warning(f"A figure may be flawed: {flaws[0]} A label can replace a name.")


def save_figure(draw: Callable[[], Figure], *paths: Path) -> None:
    """Draws it in the report's style, and saves it in the format of each path."""
    with matplotlib.rc_context(RC):
        figure = draw()
        for path in paths:
            with replacing(path) as file:
                figure.savefig(file, format=path.suffix[1:])
            figure.set_layout_engine("none")  # The layout is settled, and takes most of the time.
