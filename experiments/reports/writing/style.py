"""What the figures have in common."""

import itertools
import math
import textwrap
from collections.abc import Iterable
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from oribi.experiments.reports.aggregates import CLEANBA

Styles = dict[str, dict[str, Any]]  # the keywords of a line, by its method

RC: dict[Any, Any] = {
    "text.parse_math": False,  # Names are the user's text.
    "text.usetex": False,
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
# Okabe and Ito's colours, which stay apart for colour-blind readers, and one more.
_COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#882255")
_LINES = ("-", "--", "-.", ":")
_GREYS = ("#444444", "#808080", "#AAAAAA")
_MARKERS = "s^Dv"
_LONGEST_NAME = 110


def line_styles(methods: Iterable[str], baselines: Iterable[str]) -> Styles:
    """Variants of an algorithm share its colour where a few algorithms are compared. Published scores are grey."""
    ordered = sorted(set(methods))
    families = [list(group) for _, group in itertools.groupby(ordered, lambda method: method.split()[0])]
    if not (1 < len(families) <= len(_COLOURS) and max(map(len, families)) <= 3):
        families = [ordered[index :: len(_COLOURS)] for index in range(len(_COLOURS))]
    styles: Styles = {
        method: {"color": colour, "linestyle": line}
        for colour, family in zip(_COLOURS, families, strict=False)
        for line, method in zip(itertools.cycle(_LINES), family)
    }
    for label, grey, marker in zip(dict.fromkeys(baselines), itertools.cycle(_GREYS), itertools.cycle(_MARKERS)):
        styles[label] = {"color": grey, "linestyle": "--", "linewidth": 1, "marker": marker, "markersize": 3.5}
    return styles | {CLEANBA: {"color": "#777777", "linestyle": ":"}}


def panels(titles: list[str], legend: Styles) -> tuple[Figure, list[Any]]:
    """A figure with a panel for each title, and one legend below them."""
    columns = len(titles) if len(titles) <= 3 else math.ceil(math.sqrt(len(titles)))
    names = [shortened(name) for name in legend]
    entry_width = 0.7 + 0.07 * max(map(len, names))
    rows, width = math.ceil(len(titles) / columns), max(3.3 * columns, 5.5, entry_width)
    legend_columns = max(1, min(len(names), int(width / entry_width)))
    height = max(2.5 * rows, 3.0) + 0.22 * math.ceil(len(names) / legend_columns)
    figure = Figure((width, height), layout="constrained")
    for index, title in enumerate(titles):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.set_title(textwrap.fill(shortened(title), int(12 * width / columns)))
        axes.grid()
    handles = [Line2D([], [], **style) for style in legend.values()]
    figure.legend(handles, names, loc="outside lower center", ncols=legend_columns)
    return figure, list(figure.axes)


def count_along(axes: Any, unit: str) -> None:
    """Makes the horizontal axis count from 0, as in 500k and 1M."""
    axes.set(xlabel=unit, xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(_short_number))


def shortened(name: str) -> str:
    """A name that leaves room for the panels. The tables have it in full."""
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."


def _short_number(value: float, _: int) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"
