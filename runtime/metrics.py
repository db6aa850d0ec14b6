"""Metrics: the learner's, from compiled code to reports, and those of a run's progress and time.

A loss gives each metric for each transition. `mean_gradient` averages it over a minibatch, `sum_updates` adds up the
updates of a batch, the learner adds up the batches, and `mean_metrics` turns those sums into the means of a report.
"""

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from oribi.agents import Agent, Batch, Loss
from oribi.agents.agent import REWARD_SQUARE, mask_name
from oribi.runtime.component import Component, State, StoredState
from oribi.runtime.hosts import Hosts
from oribi.types import Array

# Names that begin with an underscore are not reported. The learner's own have a prefix, so that no agent's are alike.
COUNT = "_learner/count"  # valid transitions in the updates that were applied
UPDATES = "_learner/updates"  # skipped ones included
SKIPPED = "_learner/skipped"  # updates that were not finite
SKIPPED_AT_THE_END = "_learner/skipped_at_the_end"  # those of them after the last update that was applied
FIRST_APPLIED = "_learner/first_applied"  # 1 if the first update was applied

_LEAST_VARIANCE = 1e-5  # as a share of the mean square. The means are float32, so less is mostly rounding.

# The names that Oribi gives a meaning in a report, and that nothing else may therefore take.
_COUNTS = ("step", "episodes", "updates", "skipped_updates", "env_restarts", "replay_size")
_TIMES = ("seconds", "steps_per_second", "actor_wait", "learner_wait", "policy_lag")
_RESULTS = ("episode_return", "episode_length", "evaluation_return", "evaluation_capped", "loss", "gradient_norm")
_DIAGNOSTICS = ("explained_variance", "reward_rms", "value_rms", "dormant_units")
_GROUPS = ("info", "setting", "agent", "task", "evaluation_info", "fleet")
_MOVED = "agent/"


def is_reserved(name: str) -> bool:
    """Whether a metric of that name is Oribi's own, or lies in one of Oribi's groups such as info/."""
    start, slash, _ = name.partition("/")
    return start in _COUNTS + _TIMES + _RESULTS + _DIAGNOSTICS or (bool(slash) and start in _GROUPS)


def reported_name(name: str) -> str:
    """The name under which a metric of an agent's own is reported."""
    return _MOVED + name if is_reserved(name) else name


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Metrics:
    """Named arrays stacked into one. Compiled code sums and returns one array much faster than a dozen."""

    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    values: Array  # [names, ...]

    @classmethod
    def stack(cls, arrays: Mapping[str, Any]) -> Self:
        """Stacks arrays of one shape, as float32."""
        return cls(tuple(arrays), jnp.stack(list(arrays.values()), dtype=jnp.float32))

    def unstack(self) -> dict[str, jax.Array]:
        """The arrays by name."""
        return dict(zip(self.names, self.values, strict=True))

    def fetch(self) -> dict[str, float]:
        """Scalars by name, as Python numbers. It waits for the device."""
        return dict(zip(self.names, jax.device_get(self.values).tolist(), strict=True))


def array_statistics(loss: Loss) -> dict[str, jax.Array]:
    """The loss's unreported metrics that have further axes, `[T, B, ...]`. Only the agent gets their means."""
    return {name: x for name, x in loss.metrics.items() if name.startswith("_") and jnp.ndim(x) > 2}


def per_transition(agent: Agent, loss: Loss, batch: Batch) -> dict[str, jax.Array]:
    """The agent's metrics and the learner's, each `[unroll_length, B]`. A metric that has a mask is 0 outside it."""
    own = {name: x for name, x in loss.metrics.items() if name not in array_statistics(loss)}
    terms = {reported_name(name): jnp.broadcast_to(x, loss.per_step.shape) for name, x in own.items()}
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


def for_the_agent(means: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """A minibatch's means of `per_transition`, as `Agent.next_params` and `Agent.next_state` get them."""
    means = _within_masks(means)
    return {name.removeprefix(_MOVED): mean for name, mean in means.items()} | {"loss": means["loss"]}


def sum_updates(means: Metrics, transitions: jax.Array, finite: jax.Array) -> Metrics:
    """The metric sums of a batch: each metric summed over the transitions of the applied updates, and the counts above.

    Each argument has a leading axis of updates.
    """
    applied = finite & (transitions > 0)
    sums = jnp.where(applied[:, None], means.values * transitions[:, None], 0.0).sum(0)
    counts = Metrics.stack(
        {
            COUNT: (applied * transitions).sum(),
            UPDATES: len(applied),
            SKIPPED: (~finite).sum(),
            SKIPPED_AT_THE_END: (~finite & (applied[::-1].cumsum()[::-1] == 0)).sum(),
            FIRST_APPLIED: applied[0],
        }
    )
    return Metrics(means.names + counts.names, jnp.concatenate([sums, counts.values]))


def mean_metrics(sums: Mapping[str, float]) -> dict[str, float]:
    """The means that a report shows, from metric sums. A metric is left out if no transition has counted toward it."""
    if not (count := sums.get(COUNT)):
        return {}
    means = _within_masks({name: total / count for name, total in sums.items()})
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


def _within_masks(means: dict[str, Any]) -> dict[str, Any]:
    """Turns means over all transitions into means over those of each metric's mask. An empty mask gives 0."""
    shares = {name: means[mask_name(name)] for name in means if mask_name(name) in means}
    return means | {name: means[name] / (share + (share == 0)) for name, share in shares.items()}


class Progress(Component):
    """How far a run has come: the steps of all hosts and the seconds in training, over all starts of the run.

    Actors work ahead, before the first round and between reports. So steps count as having taken at least as long as
    the actors took to collect them.
    """

    def __init__(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self.steps = 0
        self._reported_steps = 0
        self._reported_seconds = 0.0
        self.started = False  # whether this start of the run has begun to train
        self._running_since: float | None = None
        self._unreported_seconds = 0.0
        self._acting_seconds: Counter[int] = Counter()  # since the last report, for each actor

    @property
    def finished(self) -> bool:
        """Whether all steps have been taken."""
        return self.steps >= self.total_steps

    @property
    def has_news(self) -> bool:
        """Whether steps have been taken since the last report."""
        return self.steps > self._reported_steps

    def start(self) -> None:
        """Starts counting seconds, unless it is counting already."""
        self.started = True
        if self._running_since is None:
            self._running_since = time.monotonic()

    def pause(self) -> None:
        """Stops counting seconds, as while the user's own code runs between two reports."""
        if self._running_since is not None:
            self._unreported_seconds += time.monotonic() - self._running_since
        self._running_since = None

    def advance(self, steps: int, acting_seconds: dict[int, float] | None = None) -> None:
        """Counts the steps of one round, up to the run's last. `acting_seconds` is from `Collector.least_seconds`."""
        self.steps = min(self.total_steps, self.steps + steps)
        self._acting_seconds.update(acting_seconds)

    def passed_multiple_of(self, period: int) -> bool:
        """Whether the steps have passed a multiple of `period` since the last report."""
        return self.steps // period > self._reported_steps // period

    def get_state(self) -> State:
        return State({"step": self.steps, "seconds": self._reported_seconds})

    def set_state(self, stored: StoredState) -> None:
        self.steps = self._reported_steps = stored.numbers["step"]
        self._reported_seconds = float(stored.numbers["seconds"])

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        if self._running_since is not None:
            self.pause()
            self.start()
        own = max([self._unreported_seconds, *self._acting_seconds.values(), 1e-9])
        elapsed = float(hosts.gather(seconds=own)["seconds"].max())
        rate = (self.steps - self._reported_steps) / elapsed
        self._reported_steps, self._unreported_seconds, self._acting_seconds = self.steps, 0.0, Counter()
        self._reported_seconds += elapsed
        return {"step": self.steps, "seconds": self._reported_seconds, "steps_per_second": rate}


class Stopwatch:
    """A thread's time by activity. Each lap is charged to one activity, so they add up to the whole."""

    def __init__(self) -> None:
        self._seconds: Counter[str] = Counter()
        self._since = time.perf_counter()

    def lap(self, activity: str) -> None:
        """Charges the time since the last lap to that activity."""
        now = time.perf_counter()
        self._seconds[activity] += now - self._since  # type: ignore[assignment]
        self._since = now

    def skip(self) -> None:
        """Charges the time since the last lap to nothing."""
        self._since = time.perf_counter()

    def seconds(self) -> Counter[str]:
        """The time so far, by activity. Any thread may ask."""
        return Counter(dict(self._seconds))


class WaitingShare:
    """The share of time spent waiting, from one report to the next."""

    def __init__(self) -> None:
        self._reported: Counter[str] = Counter()

    def take(self, seconds: Counter[str]) -> float:
        """The share since the last call, given the time so far by activity."""
        spent, self._reported = seconds - self._reported, seconds
        return spent["wait"] / (spent.total() or 1)
