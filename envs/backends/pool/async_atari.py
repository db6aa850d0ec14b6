"""Atari games in envpool's asynchronous mode, in which a slow reset holds up no other game."""

from typing import Any

import numpy as np

from oribi.envs.batched import AsyncEnvs, EnvEvents
from oribi.envs.spaces.describe import describe_spaces
from oribi.specs import Spec
from oribi.steps import TimeStep
from oribi.trees import Tree


class AsyncAtari(AsyncEnvs):
    """`pool` was made with a `batch_size`, which is how many games `receive` gives."""

    def __init__(self, pool: Any, num_envs: int) -> None:
        self.num_envs, self.events, self._pool = num_envs, EnvEvents(), pool
        self.spec = describe_spaces(pool.single_observation_space, pool.single_action_space, {})
        self._ended = np.ones(num_envs, bool)
        pool.async_reset()

    def conform_to(self, spec: Spec) -> None:
        self.spec = spec

    def receive(self) -> tuple[np.ndarray, TimeStep]:
        observation, reward, terminated, truncated, info = self._pool.recv()
        rows = info["env_id"]
        first = self._ended[rows]  # After a lost life, nothing in envpool's output marks the reset.
        terminated, truncated = terminated & ~first, truncated & ~first
        self._ended[rows] = terminated | truncated
        return rows, TimeStep(
            observation=observation,
            reward=np.where(first, np.float32(0), reward),
            first=first,
            terminated=terminated,
            truncated=truncated,
            game_over=truncated | (terminated & info["terminated"].astype(bool)),
            action_mask=None,
            previous_action=None,
        )

    def send(self, rows: np.ndarray, actions: Tree) -> None:
        self._pool.send(actions, rows.astype(np.int32))

    def close(self) -> None:
        self._pool = None  # Only dropping the pool stops its threads.
