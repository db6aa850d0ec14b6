"""A trained policy, in the env's own spaces."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oribi.envs.spaces.actions import ActionDecoder, single_action
from oribi.envs.spaces.describe import MASK_KEY
from oribi.envs.spaces.observations import encode_mask, encode_observation
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.runtime.acting.act import make_key, wrap_key
from oribi.specs import Leaf
from oribi.steps import Array, TimeStep
from oribi.trees import Tree

_EVALUATION_EPSILON = 0.001  # as in the R2D2 paper


@functools.partial(jax.jit, static_argnames=("model", "greedy"))
def _choose(model: BuiltModel, greedy: bool, params: Tree, step: TimeStep, memory: Tree, key_data: Array) -> Tree:
    key, next_key = jax.random.split(wrap_key(key_data))
    prediction, memory = model.step(params, step, memory)
    if model.outputs == "policy":
        action = prediction.policy.mode() if greedy else prediction.policy.sample(key)
        seen = prediction.outputs, prediction.value
    else:
        action = prediction.epsilon_greedy(key, 0.0 if greedy else _EVALUATION_EPSILON)
        seen = prediction.q_values, jnp.max(prediction.q_values, axis=-1)
    return action, seen, memory, jax.random.key_data(next_key)


class Policy:
    """Acts on one observation or a batch, and keeps its own memory and previous action. Get one from a run."""

    def __init__(self, model: BuiltModel, params: Tree, env: dict[str, Any], seed: int = 0) -> None:
        self._env = env  # the name, backend and protocol that it was trained with
        self._model, self._spec = model, model.spec
        self._params = jax.device_put(params)
        self._decode = ActionDecoder(self._spec)
        self._key = make_key(seed)
        self._rows = 0
        self.reset()

    @property
    def params(self) -> Tree:
        """The weights and the normaliser's statistics."""
        return self._params

    @property
    def outputs(self) -> np.ndarray | None:
        """The distribution's parameters, or the Q-values, behind the last action."""
        return self._show(self._seen[0])

    @property
    def value(self) -> np.ndarray | None:
        """The value of the last observation, on the scale that the agent learned it on."""
        return self._show(self._seen[1])

    @property
    def memory(self) -> Tree:
        """The memory's state after the last action. With separate_value, a dict of "policy" and "value"."""
        return self._show(self._memory.get("shared", self._memory)) if self._seen[0] is not None else None

    def reset(self, where: Any = None, *, seed: int | None = None) -> None:
        """Begins new episodes: in all rows, or in the rows of a batch `where` it is true. `seed` reseeds sampling."""
        if seed is not None:
            self._key = make_key(seed)
        if where is None:
            self._first: np.ndarray | None = None
            self._seen: Tree = None, None
        elif self._first is not None:
            if np.size(where) != self._rows:
                raise OribiError(f"reset needs one boolean for each of the {self._rows} rows, not {np.size(where)}.")
            self._first = self._first | np.asarray(where, bool).reshape(-1)

    def act(self, observation: Any, reward: Any = 0.0, greedy: bool = False, *, action_mask: Any = None) -> Any:
        """An action in the env's space. `reward` is the one that came with the observation.

        For a batch, give every leaf a leading axis, as gymnasium's vector envs do. `action_mask` is needed only
        for envs that give their mask in `info`.
        """
        self._leading = leading = _batch_axis(self._spec.observation, observation)
        rows = leading[0] if leading else 1
        if self._spec.mask_source == "info" and action_mask is None:
            raise OribiError(f"This policy was trained with masks. Pass action_mask=info[{MASK_KEY!r}].")
        if self._spec.mask_source != "info" and action_mask is not None:
            raise OribiError("This policy's env gave no mask in its info, so leave out action_mask.")
        if np.size(reward) not in (1, rows):
            raise OribiError(f"There are {np.size(reward)} rewards for {rows} observation(s).")
        encoded = encode_observation(self._spec.observation, observation, leading)
        mask = encode_mask(self._spec, observation, {MASK_KEY: action_mask}, leading)
        if not leading:
            encoded, mask = jax.tree.map(lambda x: x[None], (encoded, mask))
        step = self._spec.blank_step(rows)._replace(observation=encoded, action_mask=mask)
        step.reward[:] = np.ravel(reward)
        actions = self._act(step, greedy)
        return actions if leading else single_action(actions, 0)

    def _act(self, step: TimeStep, greedy: bool) -> Tree:
        rows = len(step.reward)
        stateful = self._model.network.memory != "none" or self._model.network.previous_action
        if self._first is not None and rows != self._rows and stateful:
            raise OribiError(f"The policy remembers {self._rows} episode(s) but got {rows}. Call reset() first.")
        if rows != self._rows:
            self._rows, self._first = rows, None
            self._memory = self._model.blank_memory(rows)
            self._previous_action = self._spec.blank_step(rows).previous_action
        first = np.ones(rows, bool) if self._first is None else self._first
        step = step._replace(first=first, previous_action=self._previous_action)
        action, self._seen, self._memory, self._key = _choose(
            self._model, bool(greedy), self._params, step, self._memory, self._key
        )
        self._first, self._previous_action = np.zeros(rows, bool), np.asarray(action)
        return self._decode(self._previous_action)

    def _show(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: np.asarray(x) if self._leading else np.asarray(x)[0], tree)


def _batch_axis(spec: Tree, value: Any) -> tuple[int, ...]:
    """(N,) if the observation's first leaf has one axis more than its space, and () otherwise."""
    try:
        while not isinstance(spec, Leaf):
            key = next(iter(spec)) if isinstance(spec, dict) else 0
            spec, value = spec[key], value[key]
        if spec.kind == "text":
            single = isinstance(value, str | bytes) or (np.ndim(value) == 1 and np.asarray(value).dtype == np.uint8)
            return () if single else (len(value),)
        return np.shape(value)[:1] if np.ndim(value) == len(spec.shape) + 1 else ()
    except (LookupError, TypeError, ValueError):
        return ()  # Encoding names what is wrong with it.
