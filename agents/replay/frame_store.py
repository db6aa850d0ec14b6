"""Stacked observations, kept as a ring of single frames for each env."""

import math

import numpy as np

from oribi.specs import Leaf

_SPARE_SHARE = 0.03  # room for the whole stacks that begin episodes
_XLA_ALIGNMENT = 64  # in bytes


def ring_shape(leaf: Leaf, num_envs: int, steps: int, fewest_steps: int) -> tuple[int, int, int]:
    """`[envs, frames, pixels]`, for about `steps` steps of each env, and `fewest_steps` even if each adds a stack."""
    frames = max(int(steps * (1 + _SPARE_SHARE)), leaf.frames * fewest_steps) + leaf.frames
    return num_envs, frames, leaf.size // leaf.frames


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that XLA can use on a CPU without copying it."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _XLA_ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _XLA_ALIGNMENT :][:size].view(dtype).reshape(shape)


class Frames:
    """The rings of all envs end to end, in host memory: a row of pixels for each frame."""

    def __init__(self, shape: tuple[int, int], dtype: np.dtype) -> None:
        self._rows = np.zeros(shape, dtype)

    def write(self, rows: np.ndarray, frames: np.ndarray) -> None:
        """Replaces those rows."""
        self._rows[rows] = frames

    def read(self, rows: np.ndarray) -> np.ndarray:
        """`[..., pixels]` for rows of any shape."""
        frames = _aligned((*rows.shape, self._rows.shape[1]), self._rows.dtype)
        return self._rows.take(rows, axis=0, out=frames, mode="clip")  # Another mode would go through a buffer.

    def get_state(self) -> np.ndarray:
        """All rows. Here they are the live array."""
        return self._rows

    def set_state(self, frames: np.ndarray) -> None:
        """Replaces all rows."""
        if not np.may_share_memory(frames, self._rows):
            np.copyto(self._rows, frames)


class FrameStore:
    """A stack that continues the one before adds one frame, and any other adds them all. Nothing is lost.

    A stack's position is the count of frames that its env had written before the stack's oldest. `frames` has room
    for `shape`, and is a new `Frames` by default.
    """

    def __init__(self, leaf: Leaf, shape: tuple[int, int, int], frames: Frames | None = None) -> None:
        self._leaf, self._shape = leaf, shape
        num_envs, self._length, pixels = shape
        self._frames = frames or Frames((num_envs * self._length, pixels), leaf.encoded_dtype)
        self._written = np.full(num_envs, leaf.frames, np.int64)  # Position 0 is a stack of zeros, for padding.
        self._newest = np.zeros((num_envs, leaf.frames, pixels), leaf.encoded_dtype)  # each env's last stack

    def add(self, envs: np.ndarray, stacks: np.ndarray) -> np.ndarray:
        """Stores `[T, B, ...]` stacks and returns their `[T, B]` positions."""
        depth = self._leaf.frames
        stacks = stacks.reshape(*stacks.shape[:2], depth, -1)
        pairs = zip([self._newest[envs], *stacks[:-1]], stacks, strict=True)
        begins_anew = np.stack([(stack[:, :-1] != previous[:, 1:]).any((1, 2)) for previous, stack in pairs])
        positions = self._written[envs][None] + np.where(begins_anew, depth, 1).cumsum(0) - depth
        is_new = begins_anew[..., None] | (np.arange(depth) == depth - 1)
        self._frames.write(self.rows(envs, positions)[is_new], stacks[is_new])
        self._written[envs], self._newest[envs] = positions[-1] + depth, stacks[-1]
        return positions

    def rows(self, envs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """`[T, B, frames]`: where the stacks at the `[T, B]` positions of the `[B]` envs lie in `Frames`."""
        places = (positions[..., None] + np.arange(self._leaf.frames)) % self._length
        return envs[:, None] * self._length + places

    def get(self, envs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Those stacks, `[T, B, ...]`."""
        return self._frames.read(self.rows(envs, positions)).reshape(*positions.shape, *self._leaf.shape)

    def holds(self, envs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Whether each of those stacks is still whole."""
        return positions >= self._written[envs] - self._length

    def get_state(self) -> dict[str, np.ndarray]:
        """The arrays by name, live wherever they are in host memory."""
        return {"frames": self._frames.get_state().reshape(self._shape), "written": self._written}

    def set_state(self, frames: np.ndarray, written: np.ndarray) -> None:
        """Takes on such arrays."""
        frames = frames.reshape(-1, frames.shape[-1])
        self._frames.set_state(frames)
        self._written[:] = written
        (newest_rows,) = self.rows(np.arange(len(written)), written[None] - self._leaf.frames)
        self._newest = frames[newest_rows]
