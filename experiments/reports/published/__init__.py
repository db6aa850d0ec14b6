"""Published scores: reading them, and matching them to a report's tasks.

Baselines come from a user's CSV file, or from Dopamine's scores, which lie in this folder. So do the random, human and
Cleanba scores of the 57 Atari games.
"""

import csv
import dataclasses
import functools
import importlib.resources
import io
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oribi.errors import OribiError
from oribi.experiments.reports.curves import is_number
from oribi.experiments.reports.results import Result, by_task
from oribi.experiments.reports.runs import Notes, Task
from oribi.experiments.reports.tables import readable, show_some

DOPAMINE = "dopamine"  # the name of the scores that ship with Oribi, and of their Atari protocol
CLEANBA = "Cleanba IMPALA, published, 200M frames"
_CLEANBA_PROTOCOL = "machado"
_DOPAMINE_CREDIT = (
    "Dopamine's scores are training returns, as means of five seeds, derived from baselines/atari/data in "
    "google/dopamine (Castro et al. 2018; copyright The Dopamine Authors, Apache License 2.0). They use sticky actions "
    "of 0.25, each game's own actions, and no terminal on a lost life."
)
_SAME_BUDGET = 0.01  # Dopamine's last scores, at 49.75M steps, stand for 50M.
# With these, a game or its rewards may not be those of the random and human scores.
_ANOTHER_GAME = re.compile(r"(^| )(wrappers|mode|difficulty)=")


@dataclasses.dataclass(frozen=True)
class Baseline:
    """One agent's published scores on one env."""

    env: str
    agent: str
    protocol: str  # Atari's, or empty if it is not stated
    steps: np.ndarray
    scores: np.ndarray
    credit: str


@dataclasses.dataclass(frozen=True)
class MatchedBaseline:
    """A baseline that is shown beside the runs on a task."""

    task: Task
    title: str
    baseline: Baseline
    caveat: str  # why it is not comparable with the runs, or empty
    runs_step: int  # how far the runs on the task have come

    @property
    def label(self) -> str:
        """The baseline's name in tables and figures."""
        return f"{self.baseline.agent}, published" + (f" (not comparable: {self.caveat})" if self.caveat else "")

    @property
    def step(self) -> int:
        """The step nearest to the runs' that the published scores cover."""
        return int(min(max(self.runs_step, self.baseline.steps[0]), self.baseline.steps[-1]))

    @property
    def score(self) -> float:
        """The score at `step`, by linear interpolation between the published ones."""
        return float(np.interp(float(self.step), self.baseline.steps, self.baseline.scores))

    @property
    def has_same_budget(self) -> bool:
        """Whether the published scores cover the step that the runs have reached."""
        return abs(self.step - self.runs_step) <= _SAME_BUDGET * self.runs_step


def match_baselines(name: str, baselines: list[Baseline], results: list[Result], notes: Notes) -> list[MatchedBaseline]:
    """Matches the baselines from the file `name` to the tasks that they have scores for."""
    matched = []
    for task, rivals in by_task(results).items():
        by_agent: dict[str, list[Baseline]] = {}
        for baseline in baselines:
            if _same_env(task, baseline):
                by_agent.setdefault(baseline.agent, []).append(baseline)
        for agent, found in by_agent.items():
            if len({baseline.protocol for baseline in found}) < len(found):
                raise OribiError(f"{name} has two lines for {agent} on {task.env}. Keep one.")
            step = max(result.step for result in rivals)
            for baseline in [one for one in found if one.protocol == task.protocol] or found:
                matched.append(MatchedBaseline(task, rivals[0].title, baseline, _caveat(task, baseline), step))
    if not matched:
        envs = show_some(dict.fromkeys(baseline.env for baseline in baselines))
        notes.add(f"{name} has no scores for these tasks. It has {envs}.")
    for caveat in dict.fromkeys(one.caveat for one in matched if one.caveat):
        titles = show_some(dict.fromkeys(one.title for one in matched if one.caveat == caveat))
        notes.add(f"The scores of {name} are not comparable on {titles}, and stay out of aggregates: {caveat}.")
    return matched


def _same_env(task: Task, baseline: Baseline) -> bool:
    if task.protocol:
        return _envpool_id(task.env) == _envpool_id(baseline.env)
    return task.env == baseline.env


def _caveat(task: Task, baseline: Baseline) -> str:
    """Why a baseline is not comparable with the runs on a task, or nothing if it is."""
    if task.protocol and baseline.protocol != task.protocol:
        return f"{baseline.protocol} protocol" if baseline.protocol else "no protocol stated"
    if task.env_kwargs:
        return "without the runs' env_kwargs"
    return "the runs have several variants of the env" if task.variant else ""


class AtariReference(NamedTuple):
    """The reference scores of one Atari game.

    Random and human scores are for 30 no-op starts, as tabulated in google-deepmind/dqn_zoo. Cleanba's are its IMPALA's
    after 200M frames under the machado protocol, from vwxyzjn/cleanba.
    """

    random: float
    human: float
    cleanba: float


@functools.cache
def references() -> dict[str, AtariReference]:
    """The reference scores of the 57 Atari games, by envpool's id."""
    lines = importlib.resources.files(__package__).joinpath("atari57.csv").read_text(encoding="utf-8").splitlines()
    return {env: AtariReference(*map(float, scores)) for env, *scores in csv.reader(lines[1:])}


def _envpool_id(env: str) -> str:
    """envpool's id for an Atari game, from its id in envpool or in ale-py."""
    return re.sub(r"^ALE/|(NoFrameskip)?-v\d+$", "", env) + "-v5"


def reference_for(env: str) -> AtariReference | None:
    """The reference scores of an Atari game, by its id in envpool or in ale-py."""
    return references().get(_envpool_id(env))


def random_and_human_scores(task: Task) -> tuple[float, float] | None:
    """The scores of a random player and of a human, if the task is one of the 57 Atari games as it is."""
    is_unchanged = task.protocol and not task.variant and not _ANOTHER_GAME.search(task.env_kwargs)
    reference = reference_for(task.env) if is_unchanged else None
    return None if reference is None else (reference.random, reference.human)


def cleanba_score(task: Task) -> float | None:
    """Cleanba's published score, if the task is the same game under the same protocol."""
    reference = reference_for(task.env)
    same_protocol = (task.protocol, task.env_kwargs, task.variant) == (_CLEANBA_PROTOCOL, "", "")
    return reference.cleanba if reference and same_protocol else None


_TEXT_COLUMNS = ("env", "agent", "protocol")
_Line = tuple[int, list[str]]  # its number and its cells
_EXAMPLE = "Its first line should be like env,agent,500000,1000000, with a column for each count of steps."
_EXPONENTS = {"k": 3, "m": 6, "g": 9, "b": 9}
_SAME_MEANING = str.maketrans({"\u2212": "-", "\u2019": "'", "\xa0": " ", "\u2009": " ", "\u202f": " "})
_OTHER_MARK = {".": ",", ",": "."}
_CAUSES = {  # of a cell that is not a number, by a pattern in its text
    r"%": "Give the return itself, and not a percentage.",
    r"frame": "Count agent steps, which on Atari are a quarter of the frames.",
    r"\d+([./-])\d\d?\1\d|^\d\d?[./ -]+[a-z]{3}\b|^[a-z]{3}[./ -]+\d\d$": "A spreadsheet may have made it a date.",
}


def read_baselines(name: str) -> list[Baseline]:
    """The baselines in a CSV file, or Dopamine's if `name` is "dopamine"."""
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
    """Parses a table with a line for each env and agent, and a column for each count of steps."""
    delimiter, (header_line, header), lines = _read_table(text)
    names = [name.lower() for name in header]
    columns = [index for index, name in enumerate(names) if name and name not in _TEXT_COLUMNS]
    if not columns:
        raise OribiError(f"It has no column of scores. {_EXAMPLE}")
    cells = {(header_line, index): _CsvCell(header_line, header[index], is_heading=True) for index in columns}
    for number, row in lines:
        if any(cell for index, cell in enumerate(row) if index >= len(names) or not names[index]):
            raise OribiError(f"Line {number} has a cell in a column without a heading.")
        cells |= {
            (number, index): _CsvCell(number, cell) for index, cell in enumerate(row) if cell and index in columns
        }
    numbers = dict(zip(cells, _read_numbers(list(cells.values()), delimiter), strict=True))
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


class _CsvCell(NamedTuple):
    """A score, or the heading of a column, which is a count of steps."""

    line: int
    text: str
    is_heading: bool = False


def _read_numbers(cells: list[_CsvCell], delimiter: str) -> list[float]:
    """The value of each cell, as a spreadsheet in any locale may have written it.

    A file has one decimal mark, which its own cells must show. Raises if a cell is not a number, or if the file can be
    read in two ways.
    """
    with_point, with_comma = ([_read_number(cell, mark) for cell in cells] for mark in ".,")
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


def _read_number(cell: _CsvCell, mark: str) -> float | None:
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


def _not_a_number(cell: _CsvCell) -> str:
    cause = next((cause for pattern, cause in _CAUSES.items() if re.search(pattern, cell.text.lower())), None)
    if cell.is_heading:
        return f"The column {cell.text!r} is not a count of steps. {cause or 'Write one like 500000 or 500k.'}"
    remedy = cause or "Leave a cell empty if there is none."
    return f"Line {cell.line} has a score that is not a number: {cell.text!r}. {remedy}"
