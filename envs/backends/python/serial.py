"""Python envs stepped one after another. Each worker process holds one such group."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from oribi.envs.adapters.adapter import Adapter, Place
from oribi.envs.adapters.choose import adapt
from oribi.envs.backends.python.group import EnvGroup, keep_replacing
from oribi.envs.backends.python.making import Order, own_arguments, own_copy
from oribi.envs.batched import BatchedEnv, EnvEvents, RowFault
from oribi.envs.blame import EnvRaised, blame
from oribi.envs.introspection import innermost
from oribi.envs.running_statistics import refuse_running_statistics
from oribi.envs.source import next_seed
from oribi.errors import OribiError
from oribi.interruptions import is_interruption
from oribi.process import importing_from
from oribi.specs import Spec
from oribi.steps import TimeStep
from oribi.trees import Tree, map_tree


@dataclasses.dataclass
class _Copy:
    """One object of the group, and those that replace it."""

    order: Order
    place: Place
    env: Any = None  # as it was made
    core: Any = None  # what lay under its wrappers then
    adapter: Adapter | None = None
    steps_taken: int = 0


# Every group of this process notes its objects here, by the id of what lies under their wrappers.
_in_use: weakref.WeakValueDictionary[int, _Copy] = weakref.WeakValueDictionary()


class SerialEnvs(BatchedEnv):
    """Each object of the group has one row of each step, or several."""

    may_hang = True

    def __init__(self, group: EnvGroup) -> None:
        self._group = group
        self.num_envs, self.events = 0, EnvEvents()
        self._copies: list[_Copy] = []
        self._imports = contextlib.ExitStack()
        self._imports.enter_context(importing_from(*group.import_folders))
        try:
            specs = []
            while self.num_envs < len(group.seeds):
                specs.append(self._add_copy())
            self.conform_to(specs[0])
        except BaseException:
            self.close()
            raise
        first = _adapter(self._copies[0])
        self.width, self.are_players = first.width, first.are_players
        self.frames_per_second = first.metadata.get("render_fps") or self.frames_per_second

    def conform_to(self, spec: Spec) -> None:
        for copy in self._copies:
            with self._blaming(copy) as adapter:
                adapter.conform_to(spec)
        self.spec = spec

    def reset(self) -> TimeStep:
        return self._advance(lambda adapter, step: adapter.reset(step), is_step=False)

    def step(self, actions: Tree) -> TimeStep:
        return self._advance(lambda adapter, step: adapter.step(step, actions), is_step=True)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        results = []
        for copy in self._copies:
            with self._blaming(copy, f"in a call of {name}") as adapter:
                results += adapter.call(name, *own_copy((args, kwargs), copy.order.index))
        self._group = self._group.after_call(name, *own_copy((args, kwargs), 0))
        return results

    def render(self) -> np.ndarray:
        with self._blaming(self._copies[0]) as adapter:
            return adapter.render()

    def close(self, on_progress: Callable[[], None] = lambda: None) -> None:
        """`on_progress` is called before each object is closed."""
        for copy in self._copies:
            on_progress()
            self._discard(copy)
        self._imports.close()

    def _advance(self, move: Callable[[Adapter, TimeStep], None], is_step: bool) -> TimeStep:
        step = self.spec.blank_step(self.num_envs)
        for copy in self._copies:
            try:
                with self._blaming(copy) as adapter:
                    copy.steps_taken += is_step and not adapter.is_between_games
                    move(adapter, step)
            except EnvRaised as fault:
                replace = functools.partial(self._replace, copy, _adapter(copy).width, step)
                keep_replacing(replace, fault, self._group.options, self.events)
        return step

    def _add_copy(self) -> Spec:
        group, row = self._group, self.num_envs
        indices, seeds = list(group.seeds)[row:], list(group.seeds.values())[row:]
        place = Place(row, seeds, group.options.info_keys, self.events, group.first_copy)
        self._copies.append(_Copy(Order(indices[0] // group.width, rows=len(indices)), place))
        spec = self._start(self._copies[-1])
        self.num_envs += _adapter(self._copies[-1]).width
        return spec

    def _start(self, copy: _Copy) -> Spec:
        group, index = self._group, copy.order.index
        try:
            env = group.make(copy.order)
            core = innermost(env)
            if _in_use.setdefault(id(core), copy) is not copy:
                raise OribiError(
                    "it is the very object that another env of this process is. Each needs its own, so make the env "
                    "inside the function, as in `lambda: MyEnv()`."
                )
            copy.env, copy.core = env, core
            copy.adapter = adapt(env, [own_arguments(wrapper, index) for wrapper in group.wrappers], copy.place)
            refuse_running_statistics(copy.adapter.env)
            for name, args, kwargs in group.calls:
                copy.adapter.call(name, *own_copy((args, kwargs), index))
            return copy.adapter.start()
        except BaseException as error:
            raise blame(error, self._where(copy, error))  # noqa: B904

    def _replace(self, copy: _Copy, width: int, step: TimeStep) -> None:
        """Its rows become first steps with no end before them, so their old episodes are cut."""
        self._discard(copy)
        copy.place = dataclasses.replace(copy.place, seeds=[next_seed(seed) for seed in copy.place.seeds[:width]])
        copy.steps_taken = 0
        self._start(copy)
        rows = slice(copy.place.row, copy.place.row + width)
        map_tree(lambda batch, blank: batch.__setitem__(rows, blank), step, self.spec.blank_step(width))
        with self._blaming(copy) as adapter:
            if adapter.width != width:
                raise OribiError(f"it replaces an object with {width} envs or players, but has {adapter.width}.")
            adapter.conform_to(self.spec)
            adapter.reset(step)

    def _discard(self, copy: _Copy) -> None:
        if copy.env is None:
            return
        closing = copy.adapter or copy.env
        del _in_use[id(copy.core)]
        copy.env = copy.core = copy.adapter = None
        try:
            if hasattr(closing, "close") and not self._group.is_borrowed:
                closing.close()
        except BaseException as error:  # A broken env must not keep the others from closing.
            if is_interruption(error):
                raise

    @contextlib.contextmanager
    def _blaming(self, copy: _Copy, when: str = "") -> Iterator[Adapter]:
        try:
            yield _adapter(copy)
        except BaseException as error:
            raise blame(error, self._where(copy, error, when))  # noqa: B904

    def _where(self, copy: _Copy, error: BaseException, when: str = "") -> str:
        row = f", row {error.row}" if isinstance(error, RowFault) else ""
        return f"{self._group.name} (env {copy.order.index}{row}, {when or f'step {copy.steps_taken}'})"


def _adapter(copy: _Copy) -> Adapter:
    if copy.adapter is None:
        raise OribiError("it has been closed.")
    return copy.adapter
