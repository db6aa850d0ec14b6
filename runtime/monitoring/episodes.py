"""Raw scores of whole games, read from trajectories."""

import statistics
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from oribi.runtime.component import Component, State, StoredState
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.monitoring.tally import Tally, means_over_hosts
from oribi.steps import Trajectory

RECENT_EPISODES = 100


class Episode(NamedTuple):
    """A whole game."""

    score: float
    length: float


class Games(NamedTuple):
    """Whole games in the order in which they ended, with an entry in each array."""

    run_steps: np.ndarray  # the run's count after the round in which it ended
    envs: np.ndarray
    tasks: np.ndarray
    scores: np.ndarray
    lengths: np.ndarray


Watcher = Callable[[Games], None]


class Episodes(Component):
    """Follows each of this host's envs, and keeps the most recent games that have ended, also for each of `tasks`."""

    def __init__(self, num_envs: int, tasks: tuple[str, ...] = ()) -> None:
        self.recent: deque[Episode] = deque(maxlen=RECENT_EPISODES)
        self.recent_by_task = {task: deque[Episode](maxlen=RECENT_EPISODES) for task in tasks}
        self._unfinished = np.zeros((num_envs, len(Episode._fields)))  # each env's game so far
        self._count = Tally()
        self._watchers: list[Watcher] = []

    def watch(self, watcher: Watcher) -> None:
        """From now on, calls it whenever games end."""
        self._watchers.append(watcher)

    def add(self, envs: np.ndarray, trajectory: Trajectory, run_steps: np.ndarray | int = 0) -> None:
        """Reads the next unroll of each of `envs`. `run_steps` is the run's count at its end, or one for each time."""
        steps, valid = trajectory.steps, trajectory.valid
        finished = steps.game_over[1:] & valid
        cut = ~valid & ~(steps.terminated | steps.truncated)[:-1]  # A restarted env's partial game has no score.
        rows, times = np.nonzero((finished | cut).T)
        sums = self._sum_stretches(envs, np.stack([(steps.reward[1:] * valid).T, valid.T], axis=-1), rows, times)
        in_order = np.lexsort((rows, times))
        whole = in_order[finished[times, rows][in_order]]
        if len(whole):
            rows, times = rows[whole], times[whole]
            tasks = np.zeros_like(rows) if steps.task is None else steps.task[times + 1, rows]
            self.record(Games(np.broadcast_to(run_steps, len(valid))[times], envs[rows], tasks, *sums[whole].T))

    def record(self, games: Games) -> None:
        """Takes games that have ended."""
        self.recent.extend(_latest(games, slice(None)))
        for index, recent in enumerate(self.recent_by_task.values()):
            recent.extend(_latest(games, games.tasks == index))
        self._count.add(len(games.envs))
        for watcher in self._watchers:
            watcher(games)

    def cut(self, envs: np.ndarray) -> None:
        """Forgets the games that those envs were in the middle of."""
        self._unfinished[envs] = 0

    def get_state(self) -> State:
        numbers = {"episodes": self._count.total, "recent_episodes": list(self.recent)}
        by_task = {task: list(games) for task, games in self.recent_by_task.items()}
        return State(numbers | ({"recent_episodes_by_task": by_task} if by_task else {}))

    def set_state(self, stored: StoredState) -> None:
        self._count = Tally(stored.numbers["episodes"])
        self.recent.extend(_read_games(stored.numbers["recent_episodes"]))
        for task, games in self.recent_by_task.items():
            games.extend(_read_games(stored.numbers["recent_episodes_by_task"][task]))

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        """With several tasks, each counts alike in the overall means, however many games it has had."""
        groups = {f"/{task}": games for task, games in self.recent_by_task.items()} or {"": self.recent}
        metrics: dict[str, float] = {"episodes": self._count.sync(hosts)}
        for name, field in (("episode_return", "score"), ("episode_length", "length")):
            values = {name + suffix: [getattr(game, field) for game in games] for suffix, games in groups.items()}
            if means := means_over_hosts(hosts, values):
                metrics |= {name: statistics.fmean(means.values())} | means
        return metrics

    def _sum_stretches(self, envs: np.ndarray, gains: np.ndarray, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The sums of `gains` `[B, T, 2]` over the stretch that ends at each row and time. The rest is carried over."""
        num_rows, length, _ = gains.shape
        # Each row begins with what it has carried over, and ends with a blank, so that no stretch is empty.
        padded = np.concatenate([self._unfinished[envs][:, None], gains, np.zeros((num_rows, 1, 2))], axis=1)
        row_starts, after_ends = np.arange(num_rows) * (length + 2), rows * (length + 2) + times + 2
        starts = np.sort(np.concatenate([row_starts, after_ends]))
        sums = np.add.reduceat(padded.reshape(-1, 2), starts)
        self._unfinished[envs] = sums[starts.searchsorted(row_starts + length + 2) - 1]
        return sums[starts.searchsorted(after_ends) - 1]


def _latest(games: Games, chosen: np.ndarray | slice) -> Iterator[Episode]:
    return map(Episode, *(column[chosen][-RECENT_EPISODES:].tolist() for column in (games.scores, games.lengths)))


def _read_games(stored: list[list[float]]) -> list[Episode]:
    return [Episode(*map(float, game)) for game in stored]
