"""A vector env among a group of Python envs."""

from collections.abc import Callable, Sequence
from typing import Any

from oribi.envs.adapters.adapter import Adapter, Place
from oribi.envs.source import enough_seeds
from oribi.envs.spaces.guard import refuse_beyond_first
from oribi.envs.vector.envs import VectorEnvs
from oribi.envs.vector.methods import call_each
from oribi.envs.vector.standard import standardize
from oribi.envs.wrappers import Wrapper, wrap_vector
from oribi.specs import Spec
from oribi.steps import TimeStep
from oribi.trees import Tree, map_tree


class VectorAdapter(Adapter):
    """It copies each step into the group's, so the env may go on to refill its arrays."""

    def __init__(self, env: Any, place: Place, wrappers: Sequence[Wrapper] = ()) -> None:
        super().__init__(wrap_vector(standardize(env), wrappers), place)
        self.width = self.env.num_envs
        self._rows = slice(place.row, place.row + self.width)

    def start(self) -> Spec:
        self._envs = VectorEnvs(self.env, enough_seeds(self.place.seeds, self.width), self.place.info_keys)
        refuse_beyond_first(self._envs.spec, self.place.first_copy)
        return self._envs.spec

    def conform_to(self, spec: Spec) -> None:
        self._envs.conform_to(spec)

    def reset(self, step: TimeStep) -> None:
        self._write(step, self._envs.reset())

    def step(self, step: TimeStep, actions: Tree) -> None:
        self._write(step, self._envs.step(map_tree(lambda batch: batch[self._rows].copy(), actions)))

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return call_each(self.env, name, args, kwargs)

    def _draw(self, render: Callable[..., Any]) -> Any:
        pictures = render()
        return None if pictures is None else pictures[0]

    def _write(self, step: TimeStep, own: TimeStep) -> None:
        own = own._replace(previous_action=None, task=None)
        map_tree(lambda rows, batch: batch.__setitem__(self._rows, rows), own, step)
        self.place.events.merge(self._envs.take_events(), range(self._rows.start, self._rows.stop))
