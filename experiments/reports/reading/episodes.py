"""Mean returns or lengths from a run's log of games.

All envs begin together, so the first games to end are the short ones, and a mean of the latest games favours them.
Here every env counts with the same number of its own latest games. An env's latest game is a fair draw as soon as a
long one has had time to end.
"""

import array
import itertools
import math
from pathlib import Path

import numpy as np

from oribi.errors import OribiError
from oribi.experiments.reports.reading.metrics import LARGEST

EPISODES_FOLDER = "episodes"
_GAME = np.dtype([("step", float), ("value", float), ("env", float), ("task", float)])


def read_games(folder: Path, num_envs: int, column: str, with_tasks: bool = False) -> np.ndarray:
    """Every host's games in the order of their ends: `step`, `env`, `task`, and the column's `value`.

    It raises at any damage. Unless it is `with_tasks`, every game's task is 0.
    """
    columns = ("step", column, "env", "task") if with_tasks else ("step", column, "env")
    rows = array.array("d")
    for path in sorted((folder / EPISODES_FOLDER).glob("host-*.csv")):
        try:
            if path.is_file():
                _read_host(path, num_envs, columns, rows)
        except OSError as error:
            raise OribiError(f"{path} cannot be read: {error.strerror}.") from None
    games = np.frombuffer(rows, _GAME)
    return games[np.argsort(games["step"], kind="stable")]


def _read_host(path: Path, num_envs: int, columns: tuple[str, ...], rows: "array.array[float]") -> None:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        # A killed run may have left half of its last line.
        lines = ((number, line) for number, line in enumerate(file, 1) if line.endswith("\n") and not line.isspace())
        _, header = next(lines, (0, ",".join(columns)))
        names = header.strip().split(",")
        if not set(columns) <= set(names):
            raise OribiError(f"{path} lacks the columns {', '.join(columns)}.")
        step_at, value_at, env_at, *task_at = map(names.index, columns)
        for number, line in lines:
            cells = line.split(",")
            try:
                step, value, env = float(cells[step_at]), float(cells[value_at]), int(cells[env_at])
                task = float(cells[task_at[0]]) if task_at else 0
                sound = len(cells) == len(names) and 0 <= step < LARGEST and abs(value) < LARGEST
            except (ValueError, IndexError):
                sound = False
            if not (sound and 0 <= env < num_envs):
                raise OribiError(f"{path} is damaged in line {number:,}.")
            rows.extend((step, value, env, task))


def balanced_means(games: np.ndarray, num_envs: int, starts: list[int], steps: np.ndarray, window: int) -> np.ndarray:
    """At each of `steps`, the mean over each env's last `ceil(window / num_envs)` games.

    While some env has finished fewer, all count with that many, and while one has finished none the mean is NaN.
    The envs begin together again at each of `starts`, so the rule holds within each start, and earlier starts fill
    what is left of the window.
    """
    share = math.ceil(window / num_envs)
    totals, taken = np.zeros(len(steps)), np.zeros(len(steps), int)
    edges = [0, *np.searchsorted(games["step"], sorted(starts), side="right"), len(games)]
    for begin, end in reversed(list(itertools.pairwise(edges))):
        by_env = _split_by_env(games[begin:end])
        if len(by_env) < num_envs:
            continue
        counts = [np.searchsorted(own["step"], steps, side="right") for own in by_env]
        take = np.minimum(np.min(counts, axis=0), share - taken)
        for own, count in zip(by_env, counts, strict=True):
            totals += _sum_of_last(own, count, take)
        taken += take
    return _divide(totals, taken * num_envs)


def latest_means(games: np.ndarray, steps: np.ndarray, window: int) -> np.ndarray:
    """At each of `steps`, the mean of the last `window` games to end, or NaN before the first."""
    count = np.searchsorted(games["step"], steps, side="right")
    take = np.minimum(count, window)
    return _divide(_sum_of_last(games, count, take), take)


def _split_by_env(games: np.ndarray) -> list[np.ndarray]:
    ordered = games[np.argsort(games["env"], kind="stable")]
    return np.split(ordered, np.flatnonzero(np.diff(ordered["env"])) + 1) if len(games) else []


def _sum_of_last(games: np.ndarray, count: np.ndarray, take: np.ndarray) -> np.ndarray:
    """The summed values of the last `take` among the first `count` games."""
    sums = np.concatenate([[0], games["value"].cumsum()])
    return sums[count] - sums[count - take]


def _divide(totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.divide(totals, counts, out=np.full(len(totals), np.nan), where=counts > 0)
