"""One row of a batch, for envs that show one observation at a time: a single env, or one player of a game."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from oribi.envs.adapters.adapter import Place
from oribi.envs.spaces import masks
from oribi.envs.spaces.actions import like_sample
from oribi.envs.spaces.describe import describe_spaces
from oribi.envs.spaces.guard import ActionGuard, refuse_beyond_first
from oribi.envs.spaces.observations import encode_observation
from oribi.envs.spaces.values import encode_scalar
from oribi.errors import OribiError
from oribi.specs import Spec
from oribi.steps import TimeStep
from oribi.trees import Tree, map_tree


class Seat:
    """`spaces` gives the observation space and the action space as they are now, since a reset may change them."""

    def __init__(
        self,
        place: Place,
        spaces: Callable[[], tuple[Any, Any]],
        ask_for_mask: Callable[[], masks.Offer] | None = None,
        frames: int = 1,
    ) -> None:
        self._place, self._row = place, place.row
        self._spaces, self._ask_for_mask, self._frames = spaces, ask_for_mask, frames
        self._unseen_mask: np.ndarray | None = None  # one that the policy was trained without

    def describe(self, observation: Any, info: Mapping[str, Any]) -> Spec:
        """Reads its own spec, given what a reset has shown. This comes before all else."""
        observation_space, action_space = self._spaces()
        spec = describe_spaces(observation_space, action_space, info, self._frames)
        self._known_spaces = self._fingerprint()
        self._sample = copy.deepcopy(action_space).sample()  # of a copy, so that the env's own draws stay the same
        self._masks = masks.MaskReader(spec, self._place.events.warn, self._ask_for_mask if spec.choices else None)
        encode_observation(spec.observation, observation)
        self._masks.read(observation, info)
        self._own = self._masks.complete_spec()
        refuse_beyond_first(self._own, self._place.first_copy)
        return self._own

    def conform_to(self, spec: Spec) -> None:
        """As in `BatchedEnv`."""
        self._spec = spec
        self._guard = ActionGuard(self._own, spec, self._place.seeds[0], self._place.events.warn)

    def action(self, actions: Tree) -> Any:
        """This row's, as the env's own space would give it."""
        if self._unseen_mask is None and not self._guard.is_needed:
            return like_sample(self._sample, actions, self._row)
        own_row = map_tree(lambda batch: batch[self._row, None], actions)
        mask = None if self._unseen_mask is None else self._unseen_mask[None]
        return like_sample(self._sample, self._guard(own_row, mask), 0)

    def write_start(self, step: TimeStep, observation: Any, info: Mapping[str, Any]) -> None:
        """Writes the first step of an episode."""
        if self._fingerprint() != self._known_spaces:
            self.describe(observation, info)
            self.conform_to(self._spec)
        self._write_observation(step, observation, info)

    def write_transition(
        self, step: TimeStep, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Mapping[str, Any]
    ) -> bool:
        """Writes any other step, and returns whether it ends the episode."""
        row = self._row
        step.first[row] = False
        step.reward[row] = encode_scalar(reward, "the reward")
        step.terminated[row] = terminated = bool(encode_scalar(terminated, "terminated"))
        step.truncated[row] = truncated = bool(encode_scalar(truncated, "truncated")) and not terminated
        step.game_over[row] = terminated or truncated
        self._write_observation(step, observation, info)
        for key in self._place.info_keys:
            if info.get(key) is not None:
                self._place.events.add_info(key, [row], [float(encode_scalar(info[key], f"info[{key!r}]"))])
        return terminated or truncated

    def _write_observation(self, step: TimeStep, observation: Any, info: Mapping[str, Any]) -> None:
        row = self._row
        encoded = encode_observation(self._spec.observation, observation)
        map_tree(lambda batch, value: batch.__setitem__(row, value), step.observation, encoded)
        # Targets bootstrap from a truncated episode's final state, so its mask counts, if the env gives one.
        if step.terminated[row]:
            return
        mask = self._masks.read(observation, info)
        if step.action_mask is None:
            if self._own.mask_source:
                self._unseen_mask = mask
            elif mask is not None and not (mask.all() or step.truncated[row]):
                raise OribiError(self._masks.describe_late_mask())
        elif mask is not None:
            step.action_mask[row] = mask
            if not (mask.any() or step.truncated[row]):
                raise OribiError(masks.ALLOWS_NOTHING)
        elif not step.truncated[row]:
            raise OribiError(masks.MISSING)

    def _fingerprint(self) -> Any:
        observation_space, action_space = self._spaces()
        sizes = ("shape", "n", "nvec", "start")
        return _outline(observation_space, sizes), _outline(action_space, (*sizes, "low", "high", "dtype"))


def _outline(space: Any, attributes: tuple[str, ...]) -> Any:
    """Those attributes of all its parts, as a value that compares quickly and does not change with the space."""
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        return {key: _outline(part, attributes) for key, part in parts.items()}
    if parts is not None:
        return [_outline(part, attributes) for part in parts]
    values = [getattr(space, name, None) for name in attributes]
    return [value.tobytes() if isinstance(value, np.ndarray) else value for value in values]
