"""Checks whether an env's wrappers change what a policy sees or does, which an exported file would leave out.

Env workers import this module, so it imports no JAX.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from oribi.envs.masks import MASK_NAMES
from oribi.envs.wrappers import Wrapper, innermost, is_vector_wrapper, layers, name_of
from oribi.errors import OribiError

_NEUTRAL = ("TimeLimit", "RecordEpisodeStatistics", "OrderEnforcing")
_FOR_REWARDS = ("TransformReward", "ClipReward", "NormalizeReward")


def is_known_to_be_neutral(name: str, reads_reward: bool) -> bool:
    """Whether an import path is that of one of gymnasium's wrappers that change none of a policy's inputs."""
    module, _, kind = name.partition(":")
    return module.startswith("gymnasium.wrappers") and (kind in _NEUTRAL or (kind in _FOR_REWARDS and not reads_reward))


class WrapperCheck(NamedTuple):
    """A wrapper of training, applied so that the env raises as soon as it changes an input of the policy or an action.

    Attributes:
        wrapper: None if a stored run cannot rebuild it.
        may_be_applied: whether the env may have it already, as from a function that returns the wrapped env.
    """

    name: str
    wrapper: Wrapper | None
    may_be_applied: bool
    reads_reward: bool

    def as_wrapper(self) -> Wrapper:
        """The check as a wrapper of the kind that it checks, for single envs or for vector envs."""
        is_for_vectors = self.wrapper is not None and is_vector_wrapper(self.wrapper)
        return functools.partial(_CheckedVectorEnv, check=self) if is_for_vectors else self.apply

    def apply(self, env: Any) -> Any:
        """The env under the wrapper, or as it is if it has that wrapper already."""
        present = {name_of(type(layer)) for layer in layers(env)} if self.may_be_applied else set()
        if self.name in present or (self.wrapper is None and is_known_to_be_neutral(self.name, self.reads_reward)):
            return env
        if self.wrapper is None:
            raise OribiError(f"the wrapper {self.name} cannot be rebuilt from the run's folder.")
        inner = _CallRecorder(env)
        try:
            wrapped = self.wrapper(env)
        except Exception:
            if self.may_be_applied and env is not innermost(env):  # Some cannot be applied twice.
                return env
            raise
        if wrapped is not env and {name_of(type(layer)) for layer in layers(wrapped)} <= present:
            return env
        _CallRecorder(wrapped, functools.partial(self._compare, inner))
        return wrapped

    def _compare(self, inner: "_CallRecorder", outer: "_CallRecorder") -> None:
        seen = {"observations": (inner.observation, outer.observation), "action masks": (inner.masks, outer.masks)}
        if outer.actions:  # A reset may take steps of its own.
            seen["actions"] = inner.actions, outer.actions
            if self.reads_reward:
                seen["rewards, which this network reads"] = inner.reward, outer.reward
        inner.actions, outer.actions = [], []
        for what, pair in seen.items():
            try:
                np.testing.assert_equal(*pair)
            except (AssertionError, ValueError):
                raise OribiError(f"the wrapper {self.name} changes {what}.") from None


class _CheckedVectorEnv(gymnasium.vector.VectorWrapper):
    """A `WrapperCheck` as a class, because only a class counts as a wrapper for vector envs."""

    def __init__(self, env: Any, check: WrapperCheck) -> None:
        super().__init__(check.apply(env))


class _CallRecorder:
    """Records the actions that an env gets and what it last returned, and calls `after` at each step and reset.

    It replaces the methods of that one env object, because a further wrapper would have to suit every env API.
    """

    def __init__(self, env: Any, after: Callable[["_CallRecorder"], None] = lambda calls: None) -> None:
        self.actions: list[Any] = []
        self.observation: Any = None
        self.reward: Any = None
        self.masks: Any = None
        self._step, self._reset, self._after = env.step, env.reset, after
        # Oribi reads the signature of reset, to see how it takes a seed.
        env.reset = functools.wraps(env.reset)(lambda *args, **kwargs: self._record_reset(*args, **kwargs))
        env.step = self._record_step

    def _record_step(self, action: Any) -> Any:
        self.actions.append(copy.deepcopy(action))
        result = self._step(action)
        self._record(result[0], result[1], result[-1])
        return result

    def _record_reset(self, *args: Any, **kwargs: Any) -> Any:
        result = self._reset(*args, **kwargs)
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        self._record(result[0] if has_info else result, None, result[1] if has_info else {})
        return result

    def _record(self, observation: Any, reward: Any, info: Mapping[str, Any] | None) -> None:
        masks = {name: value for name, value in (info or {}).items() if name in MASK_NAMES}
        self.observation, self.reward, self.masks = copy.deepcopy((observation, reward, masks))
        self._after(self)
