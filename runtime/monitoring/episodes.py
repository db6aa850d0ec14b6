"""Raw scores of whole games, read from trajectories."""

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


class Episodes(Component):
    """Follows each of this host's envs, and keeps the most recent games that have ended."""

    def __init__(self, num_envs: int) -> None:
        self.recent: deque[Episode] = deque(maxlen=RECENT_EPISODES)
        self._count = Tally()
        self._watchers: list[Callable[[int, Episode], None]] = []
        self._unfinished = np.zeros((num_envs, len(Episode._fields)))

    def watch(self, watcher: Callable[[int, Episode], None]) -> None:
        """From now on, calls it with the env and the game whenever one ends."""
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
                self.recent.append(Episode(*(sums[time, unroll] - at_start[unroll]).tolist()))
                self._count.add_one()
                for watcher in self._watchers:
                    watcher(int(envs[unroll]), self.recent[-1])
            at_start[unroll] = sums[time, unroll]
        self._unfinished[envs] = sums[-1] - at_start

    def get_state(self) -> State:
        return State({"episodes": self._count.total, "recent_episodes": list(self.recent)})

    def set_state(self, stored: StoredState) -> None:
        self._count = Tally(stored.numbers["episodes"])
        self.recent.extend(Episode(*map(float, episode)) for episode in stored.numbers["recent_episodes"])

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        scores, lengths = [game.score for game in self.recent], [game.length for game in self.recent]
        means = means_over_hosts(hosts, {"episode_return": scores, "episode_length": lengths})
        return {"episodes": self._count.sync(hosts)} | means
