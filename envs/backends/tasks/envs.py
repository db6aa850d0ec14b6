"""Batches of several tasks as one."""

import contextlib
import dataclasses
import operator
from typing import Any, NamedTuple

import numpy as np

from oribi.envs.batched import BatchedEnv, EnvEvents
from oribi.specs import Spec
from oribi.steps import TimeStep
from oribi.trees import Tree, map_tree


class Part(NamedTuple):
    """The envs of one task."""

    task: int
    envs: BatchedEnv
    rows: np.ndarray  # where they stand in the whole batch


class TaskEnvs(BatchedEnv):
    """The parts step at the same time, where they have threads or processes of their own."""

    def __init__(self, parts: list[Part], names: tuple[str, ...]) -> None:
        self._parts = parts
        self.num_envs, self.events = sum(len(part.rows) for part in parts), EnvEvents()
        self._order = np.argsort(np.concatenate([part.rows for part in parts]))
        self._tasks = np.concatenate([np.full(len(part.rows), part.task, np.int32) for part in parts])[self._order]
        first = parts[0].envs
        self.width, self.are_players = first.width, first.are_players
        self.may_hang = any(part.envs.may_hang for part in parts)
        self.shifting_frames = min(part.envs.shifting_frames for part in parts)
        self.spec = dataclasses.replace(first.spec, tasks=names)

    def conform_to(self, spec: Spec) -> None:
        for part in self._parts:
            part.envs.conform_to(dataclasses.replace(spec, tasks=()))
        self.spec = spec

    def reset(self) -> TimeStep:
        return self._join([part.envs.reset() for part in self._parts])

    def step(self, actions: Tree) -> TimeStep:
        pending = [part.envs.begin_step(map_tree(operator.itemgetter(part.rows), actions)) for part in self._parts]
        return self._join([finish() for finish in pending])

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        results = [result for part in self._parts for result in part.envs.call(name, *args, **kwargs)]
        return [results[position] for position in self._order]

    def interrupt(self) -> None:
        for part in self._parts:
            part.envs.interrupt()

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for part in self._parts:
                closing.callback(part.envs.close)

    def take_events(self) -> EnvEvents:
        for part in self._parts:
            self.events.merge(part.envs.take_events(), part.rows.tolist())
        return super().take_events()

    def _join(self, steps: list[TimeStep]) -> TimeStep:
        def interleave(*arrays: np.ndarray) -> np.ndarray:
            whole = np.empty((self.num_envs, *arrays[0].shape[1:]), arrays[0].dtype)
            for part, array in zip(self._parts, arrays, strict=True):
                whole[part.rows] = array
            return whole

        blank_actions = np.zeros((self.num_envs, len(self.spec.choices) + self.spec.continuous_size), np.float32)
        joined = map_tree(interleave, *(step._replace(previous_action=None) for step in steps))
        return joined._replace(previous_action=blank_actions, task=self._tasks)
