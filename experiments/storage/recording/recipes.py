"""What a policy knows of how its env was made and run, so that an evaluation can meet the same one."""

import abc
import dataclasses
import functools
import os
import threading
from pathlib import Path
from typing import Any

from oribi.envs.lookup import list_tasks
from oribi.envs.source import EnvSource
from oribi.envs.wrappers import Wrapper, name_of
from oribi.errors import OribiError
from oribi.experiments.storage.recording.env_arguments import decode_argument, describe_arguments, stored_arguments
from oribi.experiments.storage.trust import stored_wrapper
from oribi.process import importing_from


@dataclasses.dataclass(frozen=True)
class Recipe(abc.ABC):
    """`record` is that of the policy's run."""

    record: dict[str, Any]

    @abc.abstractmethod
    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """The given `env_kwargs`, and those of training for any that were left out."""

    @abc.abstractmethod
    def wrappers(self) -> tuple[Wrapper, ...]:
        """Those of training."""

    @abc.abstractmethod
    def may_be_running(self, progress: float) -> bool:
        """Whether the run's own envs may be open, given the share of its steps that the policy has behind it."""

    def was_trained_on(self, task: Any) -> bool:
        """Whether that is its env, or one of its tasks. A name such as <lambda> does not show that."""
        name = task if isinstance(task, str) else name_of(task) if callable(task) else ""
        return "<lambda>" not in name and name in list_tasks(self.record["env"]["name"])

    def with_env(self) -> dict[str, Any]:
        """What a `TrainedModel` holds as its `env`."""
        return self.record["env"] | {"recipe": self}


@dataclasses.dataclass(frozen=True)
class LiveRecipe(Recipe):
    """That of a run in this process, which has the objects themselves."""

    source: EnvSource
    running: threading.Event

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        return self.source.kwargs | given

    def wrappers(self) -> tuple[Wrapper, ...]:
        return self.source.wrappers

    def may_be_running(self, progress: float) -> bool:
        return self.running.is_set()

    def was_trained_on(self, task: Any) -> bool:
        is_local = callable(task) and "<locals>" in name_of(task)  # Many functions may have that name.
        return any(task is maker for maker in self.source.code()) or (not is_local and super().was_trained_on(task))


@dataclasses.dataclass(frozen=True)
class StoredRecipe(Recipe):
    """That of a stored run, which is data. No code is imported from inside `untrusted`."""

    untrusted: Path

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        return stored_arguments(self.record, given, exact=False)

    def wrappers(self) -> tuple[Wrapper, ...]:
        return tuple(self._rebuild(described) for described in self.record["env"].get("wrappers", ()))

    def may_be_running(self, progress: float) -> bool:
        return progress < 1

    def _rebuild(self, described: dict[str, Any]) -> Wrapper:
        name = described["name"]
        try:
            if name.startswith("__main__:") or "<" in name:  # as in <locals> and <lambda>
                raise OribiError("it was put together in a script")
            if "value" not in described:
                raise OribiError("its arguments are not stored as data")
            with importing_from(os.getcwd()):
                wrapper = stored_wrapper(name, self.untrusted)
            args, keywords = decode_argument(name, described["value"])
            return functools.partial(wrapper, *args, **keywords)
        except (OribiError, TypeError, ValueError) as error:
            raise OribiError(
                f"The run's wrapper {name} is not applied on the run's word alone: {error}. Pass its wrappers again."
            ) from None


def describe_wrappers(wrappers: tuple[Wrapper, ...]) -> list[dict[str, Any]]:
    """Each one's `name`, a `digest` of the arguments that are bound to it, and their `value` if that is data."""
    described = []
    for wrapper in wrappers:
        bound = (wrapper.args, wrapper.keywords) if isinstance(wrapper, functools.partial) else ((), {})
        name = name_of(wrapper)
        described.append({"name": name} | describe_arguments({name: bound})[name])
    return described
