"""The interfaces through which actors and evaluation see envs.

Errors in a user's envs, as messages that say which env it was.

An env as a run names it, from which batches of it are made.
"""

import abc
import contextlib
import copy
import dataclasses
import logging
import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from oribi.errors import OribiError, is_interruption
from oribi.specs import Spec
from oribi.types import TimeStep, Tree

if TYPE_CHECKING:
    from oribi.envs.jax.stepping import Stepper


@dataclasses.dataclass(frozen=True)
class EnvOptions:
    """What a run asks of its envs besides stepping."""

    info_keys: tuple[str, ...] = ()  # entries of `info` whose values are collected
    restart: bool = False  # whether an env that fails is replaced
    timeout: float = math.inf  # seconds after which a step counts as hung
    max_restarts: int = 10  # how often in a row a replacement is tried
    from_any_thread: bool = True  # whether other threads than the one that opens the envs will use them


@dataclasses.dataclass
class EnvEvents:
    """What envs have to report besides their steps."""

    faults: list[str] = dataclasses.field(default_factory=list)  # one account for each restart
    warnings: list[str] = dataclasses.field(default_factory=list)  # Several envs may give the same.
    info: dict[str, list[float]] = dataclasses.field(default_factory=lambda: defaultdict(list))
    info_rows: dict[str, list[int]] = dataclasses.field(default_factory=lambda: defaultdict(list))  # whose each is

    def warn(self, text: str) -> None:
        """Adds a warning, unless it is here already."""
        if text not in self.warnings:
            self.warnings.append(text)

    def add_info(self, key: str, rows: list[int], values: list[float]) -> None:
        """Adds the value that each of those rows gave for a key of `info`."""
        self.info[key] += values
        self.info_rows[key] += rows

    def merge(self, other: "EnvEvents", rows: Sequence[int] | None = None) -> None:
        """Adds the other's events after these. `rows` has the row here for each of the other's."""
        self.faults += other.faults
        for text in other.warnings:
            self.warn(text)
        for key, values in other.info.items():
            theirs = other.info_rows[key]
            self.add_info(key, theirs if rows is None else [rows[row] for row in theirs], values)

    def take(self) -> "EnvEvents":
        """Moves all events into a new object."""
        taken = copy.copy(self)
        vars(self).update(vars(EnvEvents()))
        return taken


class RowFault(OribiError):
    """One env of a batch has returned something that cannot be used."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


class TracedEnvs(NamedTuple):
    """A batch of envs as a function that JAX can compile."""

    state: Tree
    step: Callable[[Tree, TimeStep, Tree], tuple[Tree, TimeStep]]  # from the state, the previous step and actions


class OpenEnvs(abc.ABC):
    """Envs that have been made. `previous_action` in their steps is for the caller to fill in."""

    spec: Spec
    num_envs: int
    events: EnvEvents
    may_hang = False  # whether a step can block for ever, beyond the reach of `interrupt`

    @abc.abstractmethod
    def conform_to(self, spec: Spec) -> None:
        """Takes that spec for its own, before the first reset. It raises if an env's spaces do not fit."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the envs, with their threads and processes."""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of every env between two steps, and returns their results."""
        raise OribiError(f"These envs have no methods to call, such as {name}. That needs envs written in Python.")

    def interrupt(self) -> None:  # noqa: B027
        """Makes a step that another thread is waiting for give up, where that is possible."""

    def take_events(self) -> EnvEvents:
        """The events since the last call."""
        return self.events.take()


class BatchedEnv(OpenEnvs):
    """Envs that step together."""

    width = 1  # the neighbouring rows that come from one object, such as a vector env or a game of several players
    are_players = False  # whether those rows are the players of one game
    shifting_frames = 1  # the depth of a stack of frames that is known to move on by exactly one in each step
    frames_per_second = 30.0  # for a video

    @abc.abstractmethod
    def reset(self) -> TimeStep:
        """Starts a new game in every env."""

    @abc.abstractmethod
    def step(self, actions: Tree) -> TimeStep:
        """Steps every env. One whose episode has just ended ignores its action and resets."""

    def begin_step(self, actions: Tree) -> Callable[[], TimeStep]:
        """`step` in two halves, so that several batches can work at once. Calling the result finishes it."""
        return lambda: self.step(actions)

    def traced(self) -> TracedEnvs | None:
        """These envs in a form that JAX can compile, if they have one and it is faster."""
        return None

    def render(self) -> np.ndarray:
        """The first env as a uint8 picture `[H, W, 3]`, for envs from `EnvSource.open_to_film`."""
        raise NotImplementedError


class AsyncEnvs(OpenEnvs):
    """Envs that each go at their own pace, from a reset on."""

    @abc.abstractmethod
    def receive(self) -> tuple[np.ndarray, TimeStep]:
        """The rows of the first few envs to have finished a step, and their steps."""

    @abc.abstractmethod
    def send(self, rows: np.ndarray, actions: Tree) -> None:
        """Starts a step of those envs."""


class EnvRaised(OribiError):
    """The env's own code raised, which a restart may cure. A broken contract is a plain OribiError."""


def blame(error: BaseException, where: str) -> BaseException:
    """What to raise in place of the error that is being handled. A signal's stays as it is."""
    if is_interruption(error):
        return error
    if isinstance(error, OribiError):
        blamed = OribiError(f"{where}: {error}")
        blamed.__suppress_context__ = True
    else:
        blamed = EnvRaised(f"{where} raised an error:\n{traceback.format_exc().rstrip()}")
        blamed.__cause__ = error
    return blamed


_log = logging.getLogger("oribi")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnvSource(abc.ABC):
    """Each backend has a subclass. `workers` is its unit of parallelism, such as threads or processes."""

    backend: ClassVar[str]
    most_evaluation_envs: ClassVar[int] = 10
    is_one_object: ClassVar[bool] = False  # whether the user made the env, so that there can be no more of it
    jittable: ClassVar[bool] = False  # whether it has a `stepper`, so that all of training can be compiled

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
    def can_step_asynchronously(self) -> bool:
        """Whether it has `open_async`."""
        return False

    def open_async(self, seeds: dict[int, int], workers: int, at_once: int) -> AsyncEnvs:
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
