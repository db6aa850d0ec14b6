"""Raw scores of whole games, read from trajectories."""

from collections import deque

import numpy as np

from oribi.steps import Trajectory

RECENT_EPISODES = 100


class Episodes:
    def __init__(self, num_envs: int) -> None:
        self.count = 0
        self.recent: deque[tuple[float, float]] = deque(maxlen=RECENT_EPISODES)  # return and length
        self._running = np.zeros((num_envs, 2))

    def add(self, envs: np.ndarray, trajectory: Trajectory) -> None:
        steps, valid = trajectory.steps, trajectory.valid
        finished = steps.game_over[1:] & valid
        cut = ~valid & ~(steps.terminated | steps.truncated)[:-1]  # A restarted env's partial game has no score.
        totals = np.stack([steps.reward[1:] * valid, valid], axis=-1).cumsum(0, dtype=np.float64)
        start = -self._running[envs]
        for time, column in np.argwhere(finished | cut).tolist():
            if finished[time, column]:
                self.recent.append(tuple((totals[time, column] - start[column]).tolist()))
                self.count += 1
            start[column] = totals[time, column]
        self._running[envs] = totals[-1] - start
