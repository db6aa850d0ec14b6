"""An env as a run names it, from which batches of it are made."""

import abc
import contextlib
import dataclasses
from typing import Any, ClassVar, Self

import numpy as np

from oribi.envs.batched import BatchedEnv, EnvOptions
from oribi.errors import OribiError
from oribi.specs import Spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnvSource(abc.ABC):
    """Each backend has a subclass. `workers` is its unit of parallelism, such as threads or processes."""

    backend: ClassVar[str]
    most_evaluation_envs: ClassVar[int]

    name: str
    kwargs: dict[str, Any]
    atari_protocol: str | None = None

    @abc.abstractmethod
    def open(self, seeds: dict[int, int], workers: int, options: EnvOptions | None = None) -> BatchedEnv:
        """One env for each index and seed in `seeds`."""

    @abc.abstractmethod
    def open_to_film(self, seeds: dict[int, int], workers: int) -> BatchedEnv:
        """The same, with a first env that can render."""

    @abc.abstractmethod
    def default_workers(self, cores: int) -> int:
        """The workers that training uses on so many cores."""

    @abc.abstractmethod
    def evaluation_workers(self, cores: int) -> int:
        """The workers that `evaluate` uses on so many cores."""

    @abc.abstractmethod
    def describe(self, workers: int) -> str:
        """Who steps the envs, in words."""

    @abc.abstractmethod
    def idle_settings(self, workers: int) -> dict[str, str]:
        """The run's settings that have no effect on such envs, each with the reason."""

    @property
    def protocols(self) -> tuple[str, ...]:
        """The Atari protocols that this env can follow."""
        return () if self.atari_protocol is None else (self.atari_protocol,)

    def code(self) -> list[Any]:
        """The Python classes or functions that make the env."""
        return []

    def with_protocol(self, protocol: str) -> Self:
        """The same env under that Atari protocol."""
        if protocol not in self.protocols:
            raise OribiError(
                f"atari_protocol={protocol!r} does not apply to {self.name}. "
                "The protocols impala, r2d2, machado, envpool are for envpool's Atari ids, such as Pong-v5."
            )
        return dataclasses.replace(self, atari_protocol=protocol)

    def read_spec(self, in_process: bool) -> Spec:
        """Makes one env to see its spaces, in this process or in a worker."""
        with contextlib.closing(self.open({0: 0}, workers=0 if in_process else 1)) as envs:
            return envs.spec


def env_seeds(indices: range, *stream: int) -> dict[int, int]:
    """An unrelated seed for each env. envpool's own `seed + index` would give runs 0 and 1 the same envs."""
    return {index: int(np.random.default_rng([*stream, index]).integers(2**31 - 8)) for index in indices}
