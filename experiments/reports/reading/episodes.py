"""Mean returns or lengths from a run's episode log.

All envs begin together, so the first episodes to end are the short ones, and a mean of the latest episodes favours
them. Here every env counts with the same number of its own latest episodes. An env's latest episode is a fair draw as
soon as a long one has had time to end.
"""

import array
import itertools
import math
from pathlib import Path

import numpy as np

from oribi.errors import OribiError
from oribi.experiments.reports.reading.metrics import LARGEST
from oribi.experiments.storage.run_folder import EPISODES_FOLDER

USUAL_WINDOW = 100  # episodes
RECENT_SHARE = 0.05  # The end of a run, or of its steps so far, is this share of them.
MOST_WAITING = 0.25  # the share of envs that may lack a recent episode
_LONGEST_WAIT = 0.1  # the share of a run for which its curve waits for every env to finish an episode
_EPISODE = np.dtype([("step", float), ("value", float), ("env", float), ("task", float)])


def read_games(folder: Path, num_envs: int, column: str, with_tasks: bool = False) -> np.ndarray:
    """Every host's episodes in the order of their ends: `step`, `env`, `task`, and the column's `value`.

    It raises at any damage. Unless it is `with_tasks`, every episode's task is 0.
    """
    columns = ("step", column, "env", "task") if with_tasks else ("step", column, "env")
    rows = array.array("d")
    for path in sorted((folder / EPISODES_FOLDER).glob("host-*.csv")):
        try:
            if path.is_file():
                _read_host(path, num_envs, columns, rows)
        except OSError as error:
            raise OribiError(f"{path} cannot be read: {error.strerror}.") from None
    log = np.frombuffer(rows, _EPISODE)
    return log[np.argsort(log["step"], kind="stable")]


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


def count_playing_envs(log: np.ndarray, num_envs: int, players: int) -> int:
    """The number of envs, without the players who never joined a game that others have played more than once."""
    envs, counts = np.unique(log["env"], return_counts=True)
    repeated = np.unique(envs[counts > 1] // players)
    return num_envs - players * len(repeated) + int(np.isin(envs // players, repeated).sum())


def episodes_per_env(log: np.ndarray, num_envs: int, steps: np.ndarray, window: int | None) -> np.ndarray:
    """At each of `steps`, how many episodes of each env make up the window.

    Unless the user has chosen the window, it holds no more than an env finishes on average in the recent steps.
    """
    most = math.ceil((window or USUAL_WINDOW) / num_envs)
    if window:
        return np.full(len(steps), most)
    before, now = np.searchsorted(log["step"], [(1 - RECENT_SHARE) * steps, steps], side="right")
    return np.clip((now - before) // num_envs, 1, most)


def balanced_means(
    log: np.ndarray, num_envs: int, starts: list[int], steps: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """At each of `steps`, the mean over each env's last `wanted` episodes, or NaN where there is no fair one.

    While some env has finished fewer, all count with that many. The envs begin together again at each of `starts`, so
    the rule holds within each start, and earlier starts fill what is left of the window.
    """
    by_start = _usable_starts(log, num_envs, starts, steps[-1])
    longest = max((np.diff(own["step"], prepend=start).max() for start, envs in by_start for own in envs), default=0)
    oldest = steps - np.maximum(RECENT_SHARE * steps, 2 * longest)  # An env whose last episode is older has stalled.
    totals, sizes, taken, recent = np.zeros(len(steps)), *np.zeros((3, len(steps)), int)
    for _, by_env in reversed(by_start):
        counts = [np.searchsorted(own["step"], steps, side="right") for own in by_env]
        take = np.minimum(np.min(counts, axis=0), wanted - taken)
        is_newest = (take > 0) & (taken == 0)
        for own, count in zip(by_env, counts, strict=True):
            sums = np.concatenate([[0], own["value"].cumsum()])
            totals += sums[count] - sums[count - take]
            recent += is_newest & (own["step"][count - 1] >= oldest)
        taken += take
        sizes += take * len(by_env)
    return np.divide(totals, sizes, out=np.full(len(steps), np.nan), where=recent >= (1 - MOST_WAITING) * num_envs)


def _usable_starts(
    log: np.ndarray, num_envs: int, starts: list[int], last_step: float
) -> list[tuple[float, list[np.ndarray]]]:
    """Each start's step and its episodes by env. A brief start counts only if every env finished an episode in it."""
    usable = []
    for begin, end in itertools.pairwise([-1, *sorted(step for step in starts if 0 < step < last_step), last_step]):
        part = log[slice(*np.searchsorted(log["step"], [begin, end], side="right"))]
        part = part[np.argsort(part["env"], kind="stable")]
        by_env = np.split(part, np.flatnonzero(np.diff(part["env"])) + 1) if len(part) else []
        is_brief = end - begin <= _LONGEST_WAIT * last_step
        if len(by_env) >= (1 if is_brief else 1 - MOST_WAITING) * num_envs:
            usable.append((begin, by_env))
    return usable
