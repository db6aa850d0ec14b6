"""Sampling in proportion to weights, and changing them, in O(log n) for a whole batch at once."""

import math

import numpy as np

_BRANCHES = 32  # A wide tree has few levels, and each level costs a round of NumPy calls.


class SumTree:
    """An array of weights, with a tree of their partial sums above it."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # leaves first
        while not self._levels or size > 1:
            size = math.ceil(size / _BRANCHES)
            self._levels.append(np.zeros((size, _BRANCHES)))

    @property
    def total(self) -> float:
        """The sum of all weights."""
        return float(self._levels[-1].sum())

    def __getitem__(self, indices: np.ndarray | slice) -> np.ndarray:
        return self._levels[0].reshape(-1)[indices]

    def __setitem__(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        for level in self._levels:
            level.reshape(-1)[indices] = weights
            indices = indices // _BRANCHES
            weights = level[indices].sum(-1)  # Summing afresh lets no rounding error build up.

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The index at each fraction, in [0, 1), of the cumulative weight. Its weight is never zero."""
        remaining = fractions * self.total
        indices, rows = np.zeros(len(fractions), np.int64), np.arange(len(fractions))
        for level in reversed(self._levels):
            weights = level[indices]
            ends = weights.cumsum(-1)
            remaining = np.clip(remaining, 0, np.nextafter(ends[:, -1], 0))
            branch = (ends > remaining[:, None]).argmax(-1)
            remaining = remaining - (ends[rows, branch] - weights[rows, branch])
            indices = indices * _BRANCHES + branch
        return indices
