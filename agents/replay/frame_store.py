"""Stacked observations, kept as a ring of single frames for each env."""

import numpy as np

from oribi.specs import Leaf

_SPARE_SHARE = 0.03  # room for the whole stacks that begin episodes


class FrameStore:
    """A stack that continues the one before adds one frame, and any other adds them all. Nothing is lost."""

    def __init__(self, leaf: Leaf, rows: int, num_envs: int, longest_span: int) -> None:
        self._leaf = leaf
        shape = self.shape(leaf, rows, num_envs, longest_span)
        self._length = shape[1]
        self.arrays = {
            "frames": np.zeros(shape, leaf.encoded_dtype),
            "written": np.full(num_envs, leaf.frames, np.int64),  # Position 0 is a stack of zeros, for padding.
        }

    @staticmethod
    def shape(leaf: Leaf, rows: int, num_envs: int, longest_span: int) -> tuple[int, int, int]:
        length = max(int(rows * (1 + _SPARE_SHARE)), leaf.frames * longest_span) + leaf.frames
        return num_envs, length, leaf.size // leaf.frames

    def add(self, envs: np.ndarray, stacks: np.ndarray) -> np.ndarray:
        """Stores `[T, B, ...]` stacks and returns the `[T, B]` positions of their oldest frames."""
        frames, written, depth = self.arrays["frames"], self.arrays["written"], self._leaf.frames
        stacks = stacks.reshape(*stacks.shape[:2], depth, -1)
        previous = self.get(envs, written[envs][None] - depth).reshape(stacks.shape[1:])
        positions = np.empty(stacks.shape[:2], np.int64)
        for t, stack in enumerate(stacks):
            for column in np.flatnonzero((stack[:, :-1] != previous[:, 1:]).any((1, 2))):
                env = envs[column]
                frames[env, (written[env] + np.arange(depth - 1)) % self._length] = stack[column, :-1]
                written[env] += depth - 1
            frames[envs, written[envs] % self._length] = stack[:, -1]
            written[envs] += 1
            positions[t], previous = written[envs] - depth, stack
        return positions

    def get(self, envs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        places = (positions[..., None] + np.arange(self._leaf.frames)) % self._length
        return self.arrays["frames"][envs[:, None], places].reshape(*positions.shape, *self._leaf.shape)

    def holds(self, envs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return positions >= self.arrays["written"][envs] - self._length
