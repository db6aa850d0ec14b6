"""Numbers as spreadsheets write them. One file has one decimal mark, which its own cells must show."""

import re
from typing import NamedTuple

from oribi.errors import OribiError
from oribi.experiments.reports.reading.metrics import is_number

_EXPONENTS = {"k": 3, "m": 6, "g": 9, "b": 9}
_SAME_MEANING = str.maketrans({"\u2212": "-", "\u2019": "'", "\xa0": " ", "\u2009": " ", "\u202f": " "})
_OTHER_MARK = {".": ",", ",": "."}
_CAUSES = {
    r"%": "Give the return itself, and not a percentage.",
    r"frame": "Count agent steps, which on Atari are a quarter of the frames.",
    r"\d+([./-])\d\d?\1\d|^\d\d?[./ -]+[a-z]{3}\b|^[a-z]{3}[./ -]+\d\d$": "A spreadsheet may have made it a date.",
}


class Cell(NamedTuple):
    """A score, or the heading of a column, which is a count of steps."""

    line: int
    text: str
    is_heading: bool = False


def read_numbers(cells: list[Cell], delimiter: str) -> list[float]:
    """The value of each cell. Raises if one is no number, or if the file can be read in two ways."""
    with_point, with_comma = ([_read(cell, mark) for cell in cells] for mark in ".,")
    for cell, *readings in zip(cells, with_point, with_comma, strict=True):
        if readings == [None, None]:
            raise OribiError(_not_a_number(cell))
    if None in with_point and None in with_comma:
        one, other = (cells[values.index(None)] for values in (with_point, with_comma))
        raise OribiError(
            f"{one.text!r} in line {one.line} and {other.text!r} in line {other.line} use points and commas in "
            "different ways. Write all numbers like 10500.5, with nothing between thousands."
        )
    if None not in with_point and None not in with_comma:
        for cell, one_way, other_way in zip(cells, with_point, with_comma, strict=True):
            # Where commas part the cells, a point is the decimal mark, as in the format's own example.
            if one_way != other_way and (delimiter != "," or "," in cell.text):
                raise OribiError(
                    f"{cell.text!r} in line {cell.line} may be {one_way:g} or {other_way:g}. "
                    "Write nothing between thousands, or give it a fourth decimal."
                )
    return [value for value in (with_comma if None in with_point else with_point) if value is not None]


def _read(cell: Cell, mark: str) -> float | None:
    """The cell's value if `mark` is the decimal mark, or None if it then has none."""
    text = cell.text.translate(_SAME_MEANING).lower()
    text = text.removesuffix("steps").strip() if cell.is_heading else text
    between = f"[ '_{_OTHER_MARK[mark]}]"
    grouped = rf"[1-9]\d{{0,2}}(?:{between}\d{{3}})+|[1-9]\d?(?:{between}\d\d)+{between}\d{{3}}"  # or lakhs
    found = re.fullmatch(rf"([+-]?)({grouped}|\d*)(?:[{mark}](\d*))?(?:e([+-]?\d+)| ?([kmgb]))?", text)
    if not found or not (found[2] or found[3]):
        return None
    sign, whole, decimals, exponent, suffix = found.groups("")
    value = float(f"{sign}0{re.sub(between, '', whole)}.{decimals}e{exponent or _EXPONENTS.get(suffix, 0)}")
    # Nobody writes a hundred steps as 100.000.
    has_thousands = len(decimals) == 3 and 0 < len(whole) <= 3 and whole != "0" and not (exponent or suffix)
    is_count = value >= 0 and value.is_integer() and not has_thousands
    return value if is_number(value) and (is_count or not cell.is_heading) else None


def _not_a_number(cell: Cell) -> str:
    cause = next((cause for pattern, cause in _CAUSES.items() if re.search(pattern, cell.text.lower())), None)
    if cell.is_heading:
        return f"The column {cell.text!r} is not a count of steps. {cause or 'Write one like 500000 or 500k.'}"
    remedy = cause or "Leave a cell empty if there is none."
    return f"Line {cell.line} has a score that is not a number: {cell.text!r}. {remedy}"
