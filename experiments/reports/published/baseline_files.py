"""CSV files of published scores: a line for each env and agent, and a column for each count of steps."""

import csv
import dataclasses
import importlib.resources
import io
import math
import os
import re
from pathlib import Path

import numpy as np

from oribi.errors import OribiError
from oribi.experiments.reports.reading.metrics import is_number
from oribi.experiments.reports.text import readable

DOPAMINE = "dopamine"  # the name of the scores that ship with Oribi, and of their Atari protocol
_DOPAMINE_CREDIT = (
    "Dopamine's scores are training returns, as means of five seeds, derived from baselines/atari/data in "
    "google/dopamine (Castro et al. 2018; copyright The Dopamine Authors, Apache License 2.0). They use sticky actions "
    "of 0.25, each game's own actions, and no terminal on a lost life."
)
_TEXT_COLUMNS = ("env", "agent", "protocol")
_EXAMPLE = "Its first line should be like env,agent,500000,1000000, with a column for each count of steps."


@dataclasses.dataclass(frozen=True)
class Baseline:
    """One agent's published scores on one env."""

    env: str
    agent: str
    protocol: str  # Atari's, or empty if it is not stated
    steps: np.ndarray
    scores: np.ndarray
    credit: str


def read_baselines(name: str) -> list[Baseline]:
    """From the file with that name, or Dopamine's."""
    if name == DOPAMINE:
        text = importlib.resources.files(__package__).joinpath("dopamine_atari.csv").read_text(encoding="utf-8")
        found = _parse(text, _DOPAMINE_CREDIT)
        return [dataclasses.replace(one, agent=f"Dopamine {one.agent}", protocol=DOPAMINE) for one in found]
    path = Path(os.path.expanduser(name))
    try:
        return _parse(path.read_text(encoding="utf-8-sig"), readable(f"Published scores are from {path.name}."))
    except OSError as error:
        raise OribiError(f"Cannot read {name}: {error.strerror}. A baseline is a CSV file, or {DOPAMINE}.") from None
    except UnicodeDecodeError:
        raise OribiError(f"{name} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    except (OribiError, csv.Error) as error:
        raise OribiError(f"{name}: {error}") from None


def _parse(text: str, credit: str) -> list[Baseline]:
    # Where the decimal mark is a comma, spreadsheets put semicolons between cells.
    decimal_comma = ";" in text.lstrip().partition("\n")[0]
    reader = csv.reader(io.StringIO(text), delimiter=";" if decimal_comma else ",", skipinitialspace=True)
    numbered = [(reader.line_num, [readable(cell).strip() for cell in cells]) for cells in reader]
    lines = [(number, cells) for number, cells in numbered if any(cells)]
    header = [name.lower() for name in lines[0][1]] if lines else []
    steps = _steps_of_columns(header, decimal_comma)
    baselines = []
    for number, cells in lines[1:]:
        if any(cell for index, cell in enumerate(cells) if index >= len(header) or not header[index]):
            raise OribiError(f"Line {number} has a cell in a column without a heading.")
        row = dict(zip(header, cells, strict=False))
        if not (row.get("env") and row.get("agent")):
            raise OribiError(f"Line {number} lacks its env or its agent.")
        points = sorted((step, _number(row[name], decimal_comma)) for name, step in steps.items() if row.get(name))
        if not all(is_number(score) for _, score in points):
            raise OribiError(f"Line {number} has a score that is not a number. Leave a cell empty if there is none.")
        if points:
            own_steps, scores = np.array(points).T
            protocol = row.get("protocol", "").lower()
            baselines.append(Baseline(row["env"], row["agent"], protocol, own_steps, scores, credit))
    if not baselines:
        raise OribiError("It holds no scores.")
    return baselines


def _steps_of_columns(header: list[str], decimal_comma: bool) -> dict[str, float]:
    names = [name for name in header if name]
    steps = {name: _number(name, decimal_comma) for name in names if name not in _TEXT_COLUMNS}
    if not ({"env", "agent"} <= set(names) and steps):
        raise OribiError(_EXAMPLE)
    for name, step in steps.items():
        if not (is_number(step) and step >= 0 and step.is_integer()):
            raise OribiError(f"The column {name!r} is not a count of steps. {_EXAMPLE}")
    if len({steps.get(name, name) for name in names}) < len(names):
        raise OribiError("Two columns have the same heading.")
    return steps


def _number(cell: str, decimal_comma: bool) -> float:
    """NaN if it is none."""
    if decimal_comma:
        cell = (cell.replace(".", "") if "," in cell or cell.count(".") > 1 else cell).replace(",", ".")
    elif re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d*)?", cell):
        cell = cell.replace(",", "")
    try:
        return float(cell)
    except ValueError:
        return math.nan
