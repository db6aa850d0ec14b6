"""Stacked observations, kept as a ring of single frames for each env."""

import numpy as np

from oribi.specs import Leaf

_SPARE_SHARE = 0.03  # room for the whole stacks that begin episodes


def ring_shape(leaf: Leaf, num_envs: int, steps: int, fewest_steps: int) -> tuple[int, int, int]:
    """`[envs, frames, pixels]`, for about `steps` steps of each env, and `fewest_steps` even if each adds a stack."""
    frames = max(int(steps * (1 + _SPARE_SHARE)), leaf.frames * fewest_steps) + leaf.frames
    return num_envs, frames, leaf.size // leaf.frames


class FrameStore:
    """A stack that continues the one before adds one frame, and any other adds them all. Nothing is lost.

    A stack's position is the count of frames that its env had written before the stack's oldest.
    """

    def __init__(self, leaf: Leaf, shape: tuple[int, int, int]) -> None:
        self._leaf = leaf
        num_envs, self._length, _ = shape
        self._frames = np.zeros(shape, leaf.encoded_dtype)
        self._written = np.full(num_envs, leaf.frames, np.int64)  # Position 0 is a stack of zeros, for padding.

    def add(self, envs: np.ndarray, stacks: np.ndarray) -> np.ndarray:
        """Stores `[T, B, ...]` stacks and returns their `[T, B]` positions."""
        frames, written, depth = self._frames, self._written, self._leaf.frames
        stacks = stacks.reshape(*stacks.shape[:2], depth, -1)
        previous = self.get(envs, written[envs][None] - depth).reshape(stacks.shape[1:])
        positions = np.empty(stacks.shape[:2], np.int64)
        for time, stack in enumerate(stacks):
            begins_anew = (stack[:, :-1] != previous[:, 1:]).any((1, 2))
            for unroll in np.flatnonzero(begins_anew):
                env = envs[unroll]
                frames[env, (written[env] + np.arange(depth - 1)) % self._length] = stack[unroll, :-1]
                written[env] += depth - 1
            frames[envs, written[envs] % self._length] = stack[:, -1]
            written[envs] += 1
            positions[time] = written[envs] - depth
            previous = stack
        return positions

    def get(self, envs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The stacks `[T, B, ...]` at the `[T, B]` positions of the `[B]` envs."""
        places = (positions[..., None] + np.arange(self._leaf.frames)) % self._length
        return self._frames[envs[:, None], places].reshape(*positions.shape, *self._leaf.shape)

    def holds(self, envs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Whether each of those stacks is still whole."""
        return positions >= self._written[envs] - self._length

    def get_state(self) -> dict[str, np.ndarray]:
        """The live arrays, by name."""
        return {"frames": self._frames, "written": self._written}
