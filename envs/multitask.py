"""Batches of several tasks as one.

Several envs with the same spaces, on which one policy trains.
"""

import contextlib
import dataclasses
import math
import operator
from typing import Any, NamedTuple, Self

import numpy as np

from oribi.envs.actions import SAME_ACTIONS, have_same_bounds, refuse_beyond_first
from oribi.envs.batched import BatchedEnv, EnvEvents, EnvOptions, EnvSource
from oribi.errors import OribiError
from oribi.specs import Spec
from oribi.types import TimeStep, Tree, leaves, map_tree, named_leaves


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

        dummy_actions = np.zeros((self.num_envs, len(self.spec.choices) + self.spec.continuous_size), np.float32)
        joined = map_tree(interleave, *(step._replace(previous_action=None) for step in steps))
        return joined._replace(previous_action=dummy_actions, task=self._tasks)


SEPARATOR = ","


@dataclasses.dataclass(frozen=True, kw_only=True)
class TasksSource(EnvSource):
    """The run's envs are dealt to the tasks in turn, so each actor and each device has an even share of every task."""

    sources: tuple[EnvSource, ...]

    @classmethod
    def from_sources(cls, sources: list[EnvSource]) -> Self:
        """Its name lists theirs, and so names the same tasks again."""
        protocols = {source.atari_protocol for source in sources}
        if len(protocols) > 1:
            raise OribiError(
                f"The tasks follow different Atari protocols: {protocols}. List Atari games only with each other, and "
                "either all by envpool's ids, as Pong-v5 is, or all by ale-py's, as ALE/Pong-v5 is."
            )
        return cls(
            name=SEPARATOR.join(source.name for source in sources),
            kwargs=sources[0].kwargs,
            wrappers=sources[0].wrappers,
            atari_protocol=protocols.pop(),
            sources=tuple(source.as_one_of_several() for source in sources),
        )

    @property
    def backend(self) -> str:  # type: ignore[override]
        """That of all the tasks, or "auto" where they differ."""
        backends = {source.backend for source in self.sources}
        return backends.pop() if len(backends) == 1 else "auto"

    @property
    def is_one_object(self) -> bool:  # type: ignore[override]
        """Whether any of the tasks is."""
        return any(source.is_one_object for source in self.sources)

    @property
    def tasks(self) -> dict[str, EnvSource]:
        """Where several have one name, as lambdas do, each gets its position in the list too."""
        names = [source.name for source in self.sources]
        return {
            source.name if names.count(source.name) == 1 else f"{source.name}#{position}": source
            for position, source in enumerate(self.sources)
        }

    def examine(self, in_process: bool) -> tuple[Self, Spec]:
        sources, specs = zip(*(source.examine(in_process) for source in self.sources), strict=True)
        first_name, *_ = names = list(self.tasks)
        for name, source, spec in zip(names, sources, specs, strict=True):
            differences = specs[0].differences(spec)
            if spec.mask_source and not specs[0].mask_source:
                differences.append("the env gave no action mask and now gives one")
            if source.width != sources[0].width:
                differences.append(f"one object held {sources[0].width} env(s) or players and now holds {source.width}")
            if differences:
                raise OribiError(
                    f"One policy needs the same spaces in every task, but from {first_name} to {name}, "
                    f"{'; '.join(differences)}. Give them the same with a wrapper, or train on each by itself."
                )
            _refuse_other_bounds(first_name, specs[0], name, spec)
        examined = dataclasses.replace(
            self, sources=sources, width=sources[0].width, are_players=sources[0].are_players
        )
        return examined, dataclasses.replace(specs[0], tasks=tuple(names))

    def for_policy(self, spec: Spec) -> Self:
        return dataclasses.replace(self, sources=tuple(source.for_policy(spec) for source in self.sources))

    def fit_num_envs(self, wanted: int, is_given: bool) -> int:
        one_each = self.width * len(self.sources)
        if not is_given:
            return (
                one_each if self.is_one_object else math.ceil(super().fit_num_envs(wanted, False) / one_each) * one_each
            )
        if wanted < one_each:
            raise OribiError(f"num_envs={wanted} is too few for {len(self.sources)} tasks. Raise it to {one_each}.")
        return super().fit_num_envs(wanted, is_given)

    def open(self, seeds: dict[int, int], workers: int, options: EnvOptions | None = None) -> BatchedEnv:
        task_of_row = np.array(list(seeds)) // self.width % len(self.sources)
        present, items, parts = np.unique(task_of_row).tolist(), list(seeds.items()), []
        with contextlib.ExitStack() as opened:
            for position, task in enumerate(present):
                source, rows = self.sources[task], np.flatnonzero(task_of_row == task)
                dealt = max(1, len(range(position, workers, len(present)))) if workers else 0
                envs = source.open(dict(items[row] for row in rows), dealt, options)
                opened.callback(envs.close)
                if envs.num_envs != len(rows):
                    raise OribiError(f"{source.name} has {envs.num_envs} envs or players where {len(rows)} are needed.")
                parts.append(Part(task, envs, rows))
            joined = TaskEnvs(parts, tuple(self.tasks))
            joined.conform_to(joined.spec)
            opened.pop_all()
        return joined

    def open_to_film(self, seeds: dict[int, int], workers: int, options: EnvOptions | None = None) -> BatchedEnv:
        raise NotImplementedError("Each task is evaluated, and so filmed, by itself.")

    def evaluation_workers(self, cores: int) -> int:
        return min(source.evaluation_workers(cores) for source in self.sources)

    def default_workers(self, cores: int) -> int:
        return max(source.default_workers(cores) for source in self.sources)

    def describe(self, workers: int) -> str:
        each = max(1, workers // len(self.sources)) if workers else 0
        return "each task " + " or ".join(dict.fromkeys(source.describe(each) for source in self.sources))

    def idle_settings(self, workers: int) -> dict[str, str]:
        first, *others = [source.idle_settings(workers) for source in self.sources]
        return {name: reason for name, reason in first.items() if all(name in other for other in others)}

    def code(self) -> list[Any]:
        return [thing for source in self.sources for thing in source.code()]


def _refuse_other_bounds(first_name: str, first: Spec, name: str, spec: Spec) -> None:
    """A policy has one range of actions, in training and afterwards, so a task may not have a narrower one either."""
    for (path, firsts), leaf in zip(named_leaves(first.action, "action"), leaves(spec.action), strict=True):
        if not have_same_bounds(firsts, leaf):
            raise OribiError(
                f"One policy acts within one set of bounds, but {path} is {firsts} in {first_name} and {leaf} in "
                f"{name}. {SAME_ACTIONS}"
            )
    try:
        refuse_beyond_first(spec, first)
    except OribiError as error:
        raise OribiError(f"{name}: {error}") from None
