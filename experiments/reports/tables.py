"""Tables, and how numbers and users' text are shown in them.

A `Table` holds plain values. It renders them as Markdown, which the terminal shows too, as LaTeX, and as CSV.
"""

import codecs
import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from oribi.experiments.storage.run_folder import replacing

Row = dict[str, Any]  # cells by their headings
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # A line of a table that begins with one of these would be read as an argument of the line break before it.
    | {character: "{" + character + "}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


class Estimate(NamedTuple):
    """A statistic with its 95% interval. There is none if some task has only one seed, whose spread is unknown."""

    value: float
    low: float | None = None
    high: float | None = None


class Marked(NamedTuple):
    """A cell of a LaTeX table with a footnote mark, such as "dagger"."""

    cell: Any
    mark: str


class Table(NamedTuple):
    """Rows of cells under headings. A cell is text, a number, an `Estimate`, or None where there is no value."""

    headings: Sequence[str]
    rows: Iterable[Sequence[Any]]

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Table":
        """A table of dicts with the same keys. They are read one by one and only once, as there may be millions."""
        first, rows = itertools.tee(rows)
        return cls(list(next(first, {})), (list(row.values()) for row in rows))

    def records(self) -> Iterator[Row]:
        """The rows as dicts of plain values. An estimate becomes three: NAME, NAME_low and NAME_high."""
        for row in self.rows:
            record: Row = {}
            for name, cell in zip(self.headings, row, strict=True):
                if isinstance(cell, Estimate):
                    record |= {name: cell.value, f"{name}_low": cell.low, f"{name}_high": cell.high}
                else:
                    record[name] = cell
            yield record

    def write_csv(self, path: Path) -> None:
        """Writes the records to a file, unless there are none."""
        records = self.records()
        if (first := next(records, None)) is None:
            return
        with replacing(path) as file:
            writer = csv.writer(codecs.getwriter("utf-8")(file))
            writer.writerows([first, map(_csv_cell, first.values())])
            writer.writerows(map(_csv_cell, record.values()) for record in records)

    def markdown(self) -> str:
        """The table in Markdown, without the columns that hold only None."""
        rows = list(self.rows)
        kept = [index for index in range(len(self.headings)) if any(row[index] is not None for row in rows)]
        lines = [self.headings, ["---"] * len(self.headings), *rows]
        return "\n".join(f"| {' | '.join(_markdown_cell(line[index]) for index in kept)} |" for line in lines)

    def latex(self) -> str:
        """The table as a tabular for booktabs."""
        header, *body = (" & ".join(map(_latex_cell, line)) + r" \\" for line in [self.headings, *self.rows])
        columns = "l" + "r" * (len(self.headings) - 1)
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
        return "\n".join([*lines, r"\end{tabular}", ""])


def _csv_cell(cell: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would take for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _markdown_cell(cell: Any) -> str:
    match cell:
        case Estimate():
            return show_estimate(cell)
        case float():
            return show_number(cell)
        case int():
            return f"{cell:,}"
    return escape(cell or "")


def _latex_cell(cell: Any) -> str:
    match cell:
        case Marked():
            return rf"{_latex_cell(cell.cell)}$^\{cell.mark}$"
        case Estimate(value, low, high):
            return _latex_cell(value) + ("" if low is None else f" [{_latex_cell(low)}, {_latex_cell(high)}]")
        case float() | int():
            return show_number(cell).replace("-", "$-$")
    return "--" if cell is None else cell.translate(_LATEX_ESCAPES)


def escape(text: str) -> str:
    """Escapes text so that Markdown shows it as it is. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def readable(text: str) -> str:
    """The text as one line of valid Unicode. In an ASCII locale, paths and arguments arrive as undecoded bytes."""
    try:
        encoded = text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        encoded = text.encode("utf-8", "replace")
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", encoded.decode("utf-8", "replace"))


def show_value(value: Any) -> str:
    """A setting's value as text, which is compact JSON unless it is a string."""
    return readable(value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), sort_keys=True))


def show_pairs(settings: dict[str, Any]) -> str:
    """Settings as `name=value name=value`."""
    return " ".join(f"{readable(name)}={show_value(value)}" for name, value in sorted(settings.items()))


def show_number(value: float) -> str:
    """A number with at least three significant digits."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def show_estimate(estimate: Estimate) -> str:
    """An estimate's value, with any interval in brackets."""
    value, low, high = estimate
    return show_number(value) + ("" if low is None or high is None else f" ({show_number(low)} to {show_number(high)})")


def show_some(things: Iterable[object], most: int = 3) -> str:
    """The first few things, and how many more there are."""
    names = [str(thing) for thing in things]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
