"""The learner's metrics, from compiled code to reports."""

import dataclasses
import math
from collections import defaultdict
from typing import Any, Self

import jax
import jax.numpy as jnp

from oribi.agents import Agent, Batch, Loss
from oribi.agents.data import REWARD_SQUARE, mask_name
from oribi.runtime.monitoring.names import agents_name, reported_name
from oribi.steps import Array

# Names that begin with an underscore are not reported. The learner's own have a prefix, so that no agent's are alike.
COUNT = "_learner/count"  # the number of valid transitions behind an update
FINITE = "_learner/finite"  # whether the update's result was finite
_LEAST_VARIANCE = (
    1e-5  # as a share of the mean square. The means are float32, so a smaller variance is mostly rounding.
)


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


def per_transition(agent: Agent, loss: Loss, batch: Batch) -> dict[str, jax.Array]:
    """The agent's metrics and the learner's, each `[unroll_length, B]`. A metric that has a mask is 0 outside it."""
    terms = {reported_name(name): jnp.broadcast_to(x, loss.per_step.shape) for name, x in loss.metrics.items()}
    terms |= {"loss": loss.per_step, REWARD_SQUARE: batch.rewards[-agent.unroll_length :] ** 2}
    if loss.values is not None and loss.targets is not None:
        errors, unscaled = loss.targets - loss.values, agent.unscaled_value(loss.targets.ravel())
        moments = {"_learner/target": loss.targets, "_learner/target_square": loss.targets**2}
        moments |= {"_learner/error": errors, "_learner/error_square": errors**2}
        moments |= {"_learner/value_square": unscaled.reshape(errors.shape) ** 2}
        terms |= moments
        if mask_name("loss") in terms:  # A step that the loss leaves out has no target.
            terms |= {mask_name(name): terms[mask_name("loss")] for name in moments}
    masks = {name: terms[mask_name(name)] for name in terms if mask_name(name) in terms}
    return terms | {name: jnp.where(mask, terms[name], 0) for name, mask in masks.items()}


def _within_masks(means: dict[str, Any]) -> dict[str, Any]:
    """Turns means over all transitions into means over those of each metric's mask. An empty mask gives 0."""
    shares = {name: means[mask_name(name)] for name in means if mask_name(name) in means}
    return means | {name: means[name] / (share + (share == 0)) for name, share in shares.items()}


def for_the_agent(means: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """A minibatch's means of `per_transition`, as `Agent.next_params` and `Agent.next_state` get them."""
    means = _within_masks(means)
    return {agents_name(name): mean for name, mean in means.items()} | {"loss": means["loss"]}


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
        """The means by name. A metric is left out if no transition has counted toward it."""
        count = self._sums[COUNT]
        if not count:
            return {}
        means = _within_masks({name: total / count for name, total in self._sums.items()})
        means = {name: mean for name, mean in means.items() if means.get(mask_name(name)) != 0}
        for name, square in (("reward_rms", REWARD_SQUARE), ("value_rms", "_learner/value_square")):
            if square in means:
                means[name] = math.sqrt(means[square])
        if "_learner/target" in means:
            target_variance = means["_learner/target_square"] - means["_learner/target"] ** 2
            error_variance = max(means["_learner/error_square"] - means["_learner/error"] ** 2, 0.0)
            if target_variance > _LEAST_VARIANCE * means["_learner/target_square"]:
                means["explained_variance"] = 1 - error_variance / target_variance
        return {name: mean for name, mean in means.items() if not name.startswith("_")}
