"""The learner's metrics, from compiled code to reports."""

import dataclasses
import math
from collections import defaultdict
from typing import Self

import jax
import jax.numpy as jnp

from oribi.agents import Loss
from oribi.steps import Array

# Names with an underscore are for the learner's own use, and are not reported.
COUNT = "_count"  # of the valid transitions behind an update
FINITE = "_finite"  # whether the update was


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Metrics:
    """Named arrays as one. Compiled code sums and returns one array much faster than a dozen."""

    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    values: Array  # [names, ...]

    @classmethod
    def stack(cls, arrays: dict[str, jax.Array]) -> Self:
        """From arrays of one shape."""
        return cls(tuple(arrays), jnp.stack(list(arrays.values()), dtype=jnp.float32))

    def unstack(self) -> dict[str, jax.Array]:
        """The arrays by name again."""
        return dict(zip(self.names, self.values, strict=True))


def moment_terms(loss: Loss, rewards: jax.Array) -> dict[str, jax.Array]:
    """Numbers for each transition, from whose means `MetricMeans` works out sizes and the explained variance."""
    terms = {"_reward_square": rewards**2}
    if loss.values is None or loss.targets is None:
        return terms
    errors = loss.targets - loss.values
    terms |= {"_target": loss.targets, "_target_square": loss.targets**2}
    return terms | {"_error": errors, "_error_square": errors**2}


def by_update(metrics: Metrics) -> list[dict[str, float]]:
    """Fetches the metrics of several updates, whose values are `[updates, names]`, from the device."""
    return [dict(zip(metrics.names, row, strict=True)) for row in jax.device_get(metrics.values).tolist()]


class MetricMeans:
    """Means over all transitions that were trained on between two reports."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._sums[COUNT] = 0.0

    def add(self, update: dict[str, float]) -> None:
        """Takes the means of one update."""
        self.add_sums({name: mean * update[COUNT] for name, mean in update.items()} | {COUNT: update[COUNT]})

    def add_sums(self, sums: dict[str, float]) -> None:
        """Takes sums over transitions, with their `COUNT`."""
        for name, total in sums.items():
            self._sums[name] += total

    def means(self) -> dict[str, float]:
        """By name, or nothing if nothing was trained on."""
        count = self._sums[COUNT]
        means = {name: total / count for name, total in self._sums.items()} if count else {}
        if "_reward_square" in means:
            means.setdefault("reward_rms", math.sqrt(means["_reward_square"]))
        if "_target" in means:
            means.setdefault("value_rms", math.sqrt(means["_target_square"]))
            target_variance = means["_target_square"] - means["_target"] ** 2
            error_variance = means["_error_square"] - means["_error"] ** 2
            if target_variance > 0:
                means["explained_variance"] = 1 - error_variance / target_variance
        return {name: mean for name, mean in means.items() if not name.startswith("_")}
