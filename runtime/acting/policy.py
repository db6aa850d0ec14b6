"""A trained policy, in the env's own spaces."""

from typing import Any, NamedTuple

import jax
import numpy as np

from oribi.envs.spaces.actions import single_action
from oribi.envs.spaces.describe import MASK_KEY
from oribi.envs.spaces.observations import encode_mask, encode_observation
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.runtime.acting.player import Player
from oribi.specs import Leaf
from oribi.trees import Tree


class TrainedModel(NamedTuple):
    """What a policy is made of."""

    model: BuiltModel
    params: Tree
    env: dict[str, Any]  # the name, backend and atari_protocol that it was trained with


class Policy:
    """Acts on one observation or a batch, and keeps its own memory and previous action.

    Get one from `run.policy`, `trainer.policy` or `oribi.load`. After acting on a batch of `N`, its `outputs`,
    `value` and `memory` have a leading axis of `N`. Before the first action and after `reset()`, they are None.
    """

    def __init__(self, trained: TrainedModel, seed: int = 0) -> None:
        self._trained = trained._replace(params=jax.device_put(trained.params))
        self._spec = trained.model.spec
        self._player = Player(trained.model, self._trained.params, seed)
        self._batched = False

    @property
    def params(self) -> Tree:
        """The weights and the normaliser's statistics."""
        return self._trained.params

    @property
    def outputs(self) -> np.ndarray | None:
        """`[n]`: the distribution's parameters, or the Q-values, behind the last action."""
        last = self._player.last
        return None if last is None else self._show(last.outputs)

    @property
    def value(self) -> np.ndarray | None:
        """The value of the last observation, on the scale that the agent learned it on."""
        last = self._player.last
        return None if last is None else self._show(last.value)

    @property
    def memory(self) -> Tree:
        """The memory's state after the last action. With separate_value, a dict of "policy" and "value"."""
        last = self._player.last
        return None if last is None else self._show(last.memory.get("shared", last.memory))

    def reset(self, where: Any = None, *, seed: int | None = None) -> None:
        """Begins new episodes.

        Args:
            where: `[N]` booleans, to begin them only in those rows of a batch. By default, in all.
            seed: starts sampling anew from this seed.
        """
        if seed is not None:
            self._player.reseed(seed)
        self._player.reset(where)

    def act(self, observation: Any, reward: Any = 0.0, greedy: bool = False, *, action_mask: Any = None) -> Any:
        """Chooses an action.

        Args:
            observation: one from the env, or a batch with a leading axis of `N` on every leaf, as gymnasium's
                vector envs give.
            reward: the one that came with the observation, or `[N]` of them.
            greedy: take the most likely action instead of sampling.
            action_mask: `[choices]` or `[N, choices]`, only for envs that give their mask in `info`.

        Returns:
            An action in the env's space, or a batch of them.
        """
        leading = _batch_axis(self._spec.observation, observation)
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
        actions = self._player.act(step, bool(greedy))
        self._batched = bool(leading)
        return actions if self._batched else single_action(actions, 0)

    def _show(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: np.asarray(x) if self._batched else np.asarray(x)[0], tree)


def trained_model_of(policy: Policy) -> TrainedModel:
    """This is a function because every member of `Policy` without an underscore is public for good."""
    return policy._trained  # noqa: SLF001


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
