"""Several envs with the same spaces, on which one policy trains."""

import contextlib
import dataclasses
import math
from typing import Any, Self

import numpy as np

from oribi.envs.backends.tasks.envs import Part, TaskEnvs
from oribi.envs.batched import BatchedEnv, EnvOptions
from oribi.envs.source import EnvSource
from oribi.envs.spaces.guard import SAME_ACTIONS, have_same_bounds, refuse_beyond_first
from oribi.errors import OribiError
from oribi.specs import Spec
from oribi.trees import leaves, named_leaves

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
