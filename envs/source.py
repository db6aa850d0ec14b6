"""An env as a run names it, from which batches of it are made."""

import abc
import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from oribi.envs.batched import AsyncEnvs, BatchedEnv, EnvOptions
from oribi.errors import OribiError
from oribi.specs import Spec

if TYPE_CHECKING:
    from oribi.envs.backends.jax.stepping import Stepper

_log = logging.getLogger("oribi")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnvSource(abc.ABC):
    """Each backend has a subclass. `workers` is its unit of parallelism, such as threads or processes."""

    backend: ClassVar[str]
    most_evaluation_envs: ClassVar[int] = 10
    is_one_object: ClassVar[bool] = False  # whether the user made the env, so that there can be no more of it
    is_pure: ClassVar[bool] = False  # whether it has a `stepper`, so that all of training can be compiled

    name: str
    kwargs: dict[str, Any]
    maker: Any = None  # the class, function, partial, env object or gymnasium `EnvSpec` behind the name
    wrappers: tuple[Callable[[Any], Any], ...] = ()
    atari_protocol: str | None = None
    # As in `BatchedEnv`. They are known once the source has been examined.
    width: int = 1
    are_players: bool = False

    @abc.abstractmethod
    def open(self, seeds: dict[int, int], workers: int, options: EnvOptions | None = None) -> BatchedEnv:
        """One env for each index and seed in `seeds`, or more if they come in objects of several."""

    @abc.abstractmethod
    def open_to_film(self, seeds: dict[int, int], workers: int, options: EnvOptions | None = None) -> BatchedEnv:
        """The same, with a first env that can render."""

    def stepper(self, info_keys: tuple[str, ...] = ()) -> "Stepper":
        """Any number of these envs as pure functions."""
        raise NotImplementedError

    @property
    def can_step_apart(self) -> bool:
        """Whether it has `open_apart`."""
        return False

    def open_apart(self, seeds: dict[int, int], workers: int, at_once: int) -> AsyncEnvs:
        """Envs as from `open`, which need not step together. So many are received at once."""
        raise NotImplementedError

    @abc.abstractmethod
    def default_workers(self, cores: int) -> int:
        """The workers that training uses on so many cores."""

    def evaluation_workers(self, cores: int) -> int:
        """The workers that `evaluate` uses on so many cores."""
        return self.default_workers(cores)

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
                "The protocols impala, r2d2, machado, dopamine and envpool are for envpool's Atari ids, as Pong-v5 is."
            )
        return dataclasses.replace(self, atari_protocol=protocol)

    @property
    def tasks(self) -> dict[str, "EnvSource"]:
        """Each task by its name, if there are several."""
        return {}

    def as_one_of_several(self) -> Self:
        """The same env as a task beside others, with which it has to share its actions."""
        return self

    def for_policy(self, spec: Spec) -> Self:
        """The same env, with the choice of actions that a policy for that spec was trained with."""
        return self

    def examine(self, in_process: bool) -> tuple[Self, Spec]:
        """Makes one env, in this process or in a worker. Returns this source with what that has shown, and the spec."""
        options = EnvOptions(from_any_thread=False)
        with contextlib.closing(self.open({0: 0}, 0 if in_process else 1, options)) as envs:
            return dataclasses.replace(self, width=envs.width, are_players=envs.are_players), envs.spec

    def fit_num_envs(self, wanted: int, is_given: bool) -> int:
        """A number of envs that whole objects fill, from the user's or the preset's."""
        whole = math.ceil(wanted / self.width) * self.width
        if self.are_players:
            if is_given and whole != wanted:
                _log.warning(
                    f"Each of {self.width} players counts as an env, so num_envs={wanted} is raised to {whole}."
                )
            return whole
        if not is_given and (self.width > 1 or self.is_one_object):
            return self.width
        if whole != wanted:
            raise OribiError(
                f"num_envs={wanted} cannot be made of {self.name}, which is a vector env of {self.width}. "
                "Leave out num_envs, or give a function that requires num_envs and makes one of that size."
            )
        return wanted


def next_seed(seed: int) -> int:
    """A seed that follows from this one, and is unrelated to it."""
    return int(np.random.default_rng(seed).integers(2**31 - 8))


def enough_seeds(seeds: list[int], count: int) -> list[int]:
    """The first `count` of them, with further ones if there are too few."""
    return [*seeds[:count], *env_seeds(range(len(seeds), count), seeds[0]).values()]


def env_seeds(indices: Iterable[int], *stream: int) -> dict[int, int]:
    """An unrelated seed for each env. envpool's own `seed + index` would give runs 0 and 1 the same envs."""
    return {index: int(np.random.default_rng([*stream, index]).integers(2**31 - 8)) for index in indices}
