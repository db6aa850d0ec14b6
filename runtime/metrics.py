"""The names in a report that Oribi gives a meaning, and that nothing else may therefore take.

Counts and sums over all hosts.

Where a thread's time goes.

How far a run has come, in steps and in seconds.

The learner's metrics, from compiled code to reports.
"""

import dataclasses
import math
import time
from collections import Counter, defaultdict
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from oribi.agents import Agent, Batch, Loss
from oribi.agents.agent import REWARD_SQUARE, mask_name
from oribi.runtime.component import Component, State, StoredState
from oribi.runtime.hosts import Hosts
from oribi.types import Array

_COUNTS = ("step", "episodes", "updates", "skipped_updates", "env_restarts", "replay_size")
_TIMES = ("seconds", "steps_per_second", "actor_wait", "learner_wait", "policy_lag")
_RESULTS = ("episode_return", "episode_length", "evaluation_return", "evaluation_capped", "loss", "gradient_norm")
_DIAGNOSTICS = ("explained_variance", "reward_rms", "value_rms", "dormant_units")
_GROUPS = ("info", "setting", "agent", "task", "evaluation_info", "fleet")
_MOVED = "agent/"


def is_reserved(name: str) -> bool:
    """Whether it is one of those, or lies in a group of Oribi's such as info/."""
    start, slash, _ = name.partition("/")
    return start in _COUNTS + _TIMES + _RESULTS + _DIAGNOSTICS or (bool(slash) and start in _GROUPS)


def reported_name(name: str) -> str:
    """Where a metric of an agent's own is reported."""
    return _MOVED + name if is_reserved(name) else name


def agents_name(reported: str) -> str:
    """The inverse of `reported_name`."""
    return reported.removeprefix(_MOVED)


class Tally:
    """A count over all hosts and all starts of a run. Hosts learn of each other's additions when they `sync`."""

    def __init__(self, total: int = 0) -> None:
        self._synced = int(total)
        self._added_here = 0

    @property
    def total(self) -> int:
        """The count as far as this host knows it."""
        return self._synced + self._added_here

    def add(self, count: int) -> None:
        """Counts what has happened on this host."""
        self._added_here += count

    def sync(self, hosts: Hosts) -> int:
        """The whole count. All of `hosts` call this together."""
        self._synced += int(hosts.sum(self._added_here))
        self._added_here = 0
        return self._synced


def sum_over_hosts(hosts: Hosts, values: np.ndarray) -> np.ndarray:
    """The sum of every host's array. All of `hosts` call this together, with arrays of one shape."""
    if not values.size:
        return values
    gathered = hosts.gather(**{str(index): value for index, value in enumerate(values.flat)})
    return np.reshape([each.sum() for each in gathered.values()], values.shape)


class Stopwatch:
    """Each lap is charged to one activity, so the activities add up to the whole."""

    def __init__(self) -> None:
        self._seconds: Counter[str] = Counter()
        self._since = time.perf_counter()

    def lap(self, activity: str) -> None:
        """Charges the time since the last lap."""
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
        """From the time so far, by activity."""
        spent, self._reported = seconds - self._reported, seconds
        return spent["wait"] / (spent.total() or 1)


class Hyperparameters(NamedTuple):
    """Progress as compiled code gets it, in float32 scalars."""

    steps: Array
    progress: Array  # from 0 to 1
    settings: Any = None  # the agent's `FloatSettings` at that step


ZERO_HPARAMS = Hyperparameters(np.float32(0), np.float32(0))


class Progress(Component):
    """The steps of all hosts, and the seconds in training, which go on from those of earlier starts.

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

    @property
    def hparams(self) -> Hyperparameters:
        """The steps so far, for schedules."""
        return Hyperparameters(np.float32(self.steps), np.float32(self.steps / self.total_steps))

    def start(self) -> None:
        """Starts the seconds, unless they are running."""
        self.started = True
        if self._running_since is None:
            self._running_since = time.monotonic()

    def pause(self) -> None:
        """Stops the seconds, as while the user's own code runs between two reports."""
        if self._running_since is not None:
            self._unreported_seconds += time.monotonic() - self._running_since
        self._running_since = None

    def advance(self, steps: int, acting_seconds: dict[int, float] | None = None) -> None:
        """Counts the steps of one round, up to the run's last. `acting_seconds` is from `Collector.least_seconds`."""
        self.steps = min(self.total_steps, self.steps + steps)
        self._acting_seconds.update(acting_seconds)

    def passed_multiple_of(self, period: int) -> bool:
        """Whether that has happened since the last report."""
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
