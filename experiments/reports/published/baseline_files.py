"""CSV files of published scores: a line for each env and agent, and a column for each count of steps."""

import csv
import dataclasses
import importlib.resources
import io
import os
from pathlib import Path

import numpy as np

from oribi.errors import OribiError
from oribi.experiments.reports.published.numbers import Cell, read_numbers
from oribi.experiments.reports.text import readable

DOPAMINE = "dopamine"  # the name of the scores that ship with Oribi, and of their Atari protocol
_DOPAMINE_CREDIT = (
    "Dopamine's scores are training returns, as means of five seeds, derived from baselines/atari/data in "
    "google/dopamine (Castro et al. 2018; copyright The Dopamine Authors, Apache License 2.0). They use sticky actions "
    "of 0.25, each game's own actions, and no terminal on a lost life."
)
_TEXT_COLUMNS = ("env", "agent", "protocol")
_Line = tuple[int, list[str]]  # its number and its cells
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
    delimiter, (header_line, header), lines = _read_table(text)
    names = [name.lower() for name in header]
    columns = [index for index, name in enumerate(names) if name and name not in _TEXT_COLUMNS]
    if not columns:
        raise OribiError(f"It has no column of scores. {_EXAMPLE}")
    cells = {(header_line, index): Cell(header_line, header[index], is_heading=True) for index in columns}
    for number, row in lines:
        if any(cell for index, cell in enumerate(row) if index >= len(names) or not names[index]):
            raise OribiError(f"Line {number} has a cell in a column without a heading.")
        cells |= {(number, index): Cell(number, cell) for index, cell in enumerate(row) if cell and index in columns}
    numbers = dict(zip(cells, read_numbers(list(cells.values()), delimiter), strict=True))
    steps = {index: numbers[header_line, index] for index in columns}
    if len({steps.get(index, name) for index, name in enumerate(names) if name}) < len(list(filter(None, names))):
        raise OribiError("Two columns have the same heading.")

    baselines = []
    for number, row in lines:
        env, agent, protocol = (dict(zip(names, row, strict=False)).get(name, "") for name in _TEXT_COLUMNS)
        if not (env and agent):
            raise OribiError(f"Line {number} lacks its env or its agent.")
        if points := sorted((step, numbers[number, at]) for at, step in steps.items() if (number, at) in numbers):
            own_steps, scores = np.array(points).T
            baselines.append(Baseline(env, agent, protocol.lower(), own_steps, scores, credit))
    if not baselines:
        raise OribiError("It holds no scores.")
    return baselines


def _read_table(text: str) -> tuple[str, _Line, list[_Line]]:
    """The delimiter, the line of headings and the lines below it. A title or `sep=;` above it is passed over."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        lines = [(reader.line_num, [readable(cell).strip() for cell in cells]) for cells in reader]
        for position, (_, cells) in enumerate(lines):
            if {"env", "agent"} <= {cell.lower() for cell in cells}:
                return delimiter, lines[position], [line for line in lines[position + 1 :] if any(line[1])]
    raise OribiError(f"No line has the headings env and agent. {_EXAMPLE}")
