"""Raw scores of whole games, read from trajectories."""

import statistics
from collections import deque
from collections.abc import Callable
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


Watcher = Callable[[int, int, Episode], None]  # of the env, the index of its task, and the game


class Episodes(Component):
    """Follows each of this host's envs, and keeps the most recent games that have ended, also for each of `tasks`."""

    def __init__(self, num_envs: int, tasks: tuple[str, ...] = ()) -> None:
        self.recent: deque[Episode] = deque(maxlen=RECENT_EPISODES)
        self.recent_by_task = {task: deque[Episode](maxlen=RECENT_EPISODES) for task in tasks}
        self._tasks = tasks
        self._count = Tally()
        self._watchers: list[Watcher] = []
        self._unfinished = np.zeros((num_envs, len(Episode._fields)))

    def watch(self, watcher: Watcher) -> None:
        """From now on, calls it whenever a game ends."""
        self._watchers.append(watcher)

    def add(self, envs: np.ndarray, trajectory: Trajectory) -> None:
        """Reads the next unroll of each of `envs`."""
        steps, valid = trajectory.steps, trajectory.valid
        finished = steps.game_over[1:] & valid
        cut = ~valid & ~(steps.terminated | steps.truncated)[:-1]  # A restarted env's partial game has no score.
        # A game's score and length are what these running sums have gained since it began.
        sums = np.stack([steps.reward[1:] * valid, valid], axis=-1).cumsum(0, dtype=np.float64)
        at_start = -self._unfinished[envs]
        for time, unroll in np.argwhere(finished | cut).tolist():
            if finished[time, unroll]:
                task = 0 if steps.task is None else int(steps.task[time + 1, unroll])
                self._record(int(envs[unroll]), task, Episode(*(sums[time, unroll] - at_start[unroll]).tolist()))
            at_start[unroll] = sums[time, unroll]
        self._unfinished[envs] = sums[-1] - at_start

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

    def _record(self, env: int, task: int, game: Episode) -> None:
        self.recent.append(game)
        if self._tasks:
            self.recent_by_task[self._tasks[task]].append(game)
        self._count.add_one()
        for watcher in self._watchers:
            watcher(env, task, game)


def _read_games(stored: list[list[float]]) -> list[Episode]:
    return [Episode(*map(float, game)) for game in stored]
