"""What a process is told in order to make some Python envs, and how often it tries."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, TypeVar

from oribi.envs.backends.python.making import Order
from oribi.envs.batched import EnvEvents, EnvOptions
from oribi.envs.source import next_seed
from oribi.envs.wrappers import Wrapper
from oribi.errors import OribiError
from oribi.specs import Spec

Result = TypeVar("Result")
Call = tuple[str, tuple[Any, ...], dict[str, Any]]  # a method's name and its arguments
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5  # seconds between tries, for a simulator that is still shutting down


@dataclasses.dataclass(frozen=True)
class EnvGroup:
    """Objects are made until there is a row for each seed. The last may bring more rows than that."""

    name: str
    make: Callable[[Order], Any]
    seeds: dict[int, int]  # by the row's index over the whole run
    options: EnvOptions
    import_folders: tuple[str, ...] = ()
    wrappers: tuple[Wrapper, ...] = ()
    width: int = 1  # the rows of each object, if that is known
    first_copy: Spec | None = None  # as in `PythonSource`
    is_borrowed: bool = False  # whether `make` gives the user's own object, which stays open
    calls: tuple[Call, ...] = ()  # what each object is told, in order, before its first reset

    def reseeded(self) -> "EnvGroup":
        """The same envs with new seeds, so that replacements do not run into the same fault."""
        return dataclasses.replace(self, seeds={index: next_seed(seed) for index, seed in self.seeds.items()})

    def after_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "EnvGroup":
        """The same envs, whose replacements get this call too."""
        return dataclasses.replace(self, calls=(*self.calls, (name, args, kwargs)))


def keep_replacing(replace: Callable[[], Result], fault: OribiError, options: EnvOptions, events: EnvEvents) -> Result:
    """Calls `replace` until it works. Each try is one restart, which answers the fault before it."""
    if not options.restart:
        raise fault
    for failures in range(options.max_restarts):
        events.faults.append(str(fault))
        if failures:
            time.sleep(min(_FIRST_PAUSE * 2 ** min(failures, 10), _LONGEST_PAUSE))
        try:
            return replace()
        except OribiError as error:
            fault = error
    raise OribiError(f"Envs have failed more than max_restarts={options.max_restarts} times. {fault}")
