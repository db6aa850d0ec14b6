"""An env as two pure functions. Every suite's envs are brought into this form."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

from oribi.errors import OribiError


@dataclasses.dataclass(frozen=True, eq=False)
class JaxEnv:
    """One env, written in JAX. Oribi batches it, resets it, and applies its time limit.

    Either function may return an `info` dict last. Oribi reads its "action_mask", its "truncated", and the numbers
    that `info_keys` names.

    Attributes:
        reset: from a key to `(state, observation)`. The state is any nest of arrays.
        step: from `(key, state, action)` to `(state, observation, reward, terminated)`. It must not reset.
        observation_space: a gymnasium space.
        action_space: a gymnasium space.
        max_steps: the steps after which an episode is truncated, or None for no limit.
        costly_reset: whether a reset takes much longer than a step. It is then computed only where one is due.
    """

    reset: Callable[..., tuple[Any, ...]]
    step: Callable[..., tuple[Any, ...]]
    observation_space: Any
    action_space: Any
    max_steps: int | None = None
    costly_reset: bool = False

    def __post_init__(self) -> None:
        for name in ("reset", "step"):
            if not callable(getattr(self, name)):
                raise OribiError(f"JaxEnv needs a function as its {name}, but got {getattr(self, name)!r}.")
        if self.max_steps is not None and not (isinstance(self.max_steps, numbers.Real) and self.max_steps >= 1):
            raise OribiError(f"JaxEnv(max_steps={self.max_steps!r}) is not valid: it should be 1 or more, or None.")
