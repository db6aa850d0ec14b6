"""Playing without an agent: a saved policy samples its distribution, or takes the best Q-value."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from oribi.envs.spaces.actions import ActionDecoder
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.runtime.keys import make_key, wrap_key
from oribi.steps import Array, TimeStep
from oribi.trees import Tree

_EVALUATION_EPSILON = 0.001  # as in the R2D2 paper


class Decision(NamedTuple):
    """An action for each of `N` episodes, and what lay behind it."""

    action: Array  # [N, A]
    outputs: Array  # [N, n]: the distribution's parameters, or the Q-values
    value: Array  # [N]
    memory: Tree  # [N, ...], afterwards


@functools.lru_cache(maxsize=4)
def _compile_decide(model: BuiltModel, greedy: bool) -> Callable[..., tuple[Decision, Array]]:
    """Players of one model share this. With the model as a static argument, JAX would keep every model's code."""
    return jax.jit(functools.partial(_decide, model, greedy))


def _decide(
    model: BuiltModel, greedy: bool, params: Tree, step: TimeStep, memory: Tree, key_data: Array
) -> tuple[Decision, Array]:
    key, next_key = jax.random.split(wrap_key(key_data))
    prediction, memory = model.step(params, step, memory)
    if model.outputs == "policy":
        action = prediction.policy.mode() if greedy else prediction.policy.sample(key)
        decision = Decision(action, prediction.outputs, prediction.value, memory)
    else:
        action = prediction.epsilon_greedy(key, 0.0 if greedy else _EVALUATION_EPSILON)
        decision = Decision(action, prediction.q_values, prediction.q_values.max(-1), memory)
    return decision, jax.random.key_data(next_key)


class Player:
    """Acts on encoded steps, in any number of episodes at once. It keeps their memory and previous actions."""

    def __init__(self, model: BuiltModel, params: Tree, seed: int) -> None:
        self._model, self._params = model, params
        self._decode = ActionDecoder(model.spec)
        self._deciders: dict[bool, Callable[..., tuple[Decision, Array]]] = {}  # by `greedy`
        self.last: Decision | None = None  # None before the first action and after a reset of all episodes
        self._beginning = np.ones(0, bool)  # the episodes whose next step is their first
        self.reseed(seed)

    def reseed(self, seed: int) -> None:
        """Starts sampling anew."""
        self._key = make_key(seed)

    def reset(self, where: Array | None = None) -> None:
        """Begins new episodes: all, or those `where` it is true."""
        if where is None:
            self.last = None
        elif self.last is not None:
            if np.size(where) != len(self._beginning):
                rows = len(self._beginning)
                raise OribiError(f"reset needs one boolean for each of the {rows} rows, not {np.size(where)}.")
            self._beginning = self._beginning | np.asarray(where, bool).reshape(-1)

    def act(self, step: TimeStep, greedy: bool) -> Tree:
        """Actions `[N, ...]` in the env's space. The step's own `first` and `previous_action` are ignored."""
        rows, network = len(step.reward), self._model.network
        if self.last is not None and rows != len(self._beginning):
            if network.memory != "none" or network.previous_action:
                remembered = len(self._beginning)
                raise OribiError(f"The policy remembers {remembered} episode(s) but got {rows}. Call reset() first.")
            self.reset()
        if self.last is None:
            self._beginning = np.ones(rows, bool)
            previous_action, memory = self._model.spec.blank_step(rows).previous_action, self._model.blank_memory(rows)
        else:
            previous_action, memory = self.last.action, self.last.memory
        mask = step.action_mask if self._model.spec.mask_source else None
        step = step._replace(first=self._beginning, previous_action=previous_action, action_mask=mask)
        if greedy not in self._deciders:
            self._deciders[greedy] = _compile_decide(self._model, greedy)
        self.last, self._key = self._deciders[greedy](self._params, step, memory, self._key)
        self._beginning = np.zeros(rows, bool)
        return self._decode(np.asarray(self.last.action))
