"""What passes between an agent and the runtime.

`T` counts transitions, `B` unrolls and `N` envs. An action is a float32 row of `A` numbers: the index of each
discrete choice, then each continuous value on a scale where -1 and 1 are the bounds.
"""

import dataclasses

import jax

from oribi.errors import OribiError
from oribi.steps import TimeStep
from oribi.trees import Tree

REWARD_SQUARE = "_learner/reward_square"  # a metric that the learner adds to those of every loss


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """Where the run stands.

    Attributes:
        steps: agent steps so far, as a float32 scalar.
        progress: a scalar from 0 at the start of the run to 1 at its end.
        key: a random key that is fresh on every call.
        env_position: `[N]`, in `act` alone: 0 for the run's first env and 1 for its last.
        exploring: false where a saved policy acts. It is a plain bool, so `if` can test it.
        greedy: whether a saved policy is asked for its most likely action. It is a plain bool too.
        unroll_keys: `[B]`, in `loss` alone: a key for each unroll, which is the same on any number of devices.
    """

    steps: jax.Array
    progress: jax.Array
    key: jax.Array
    env_position: jax.Array | None = None
    exploring: bool = dataclasses.field(default=True, metadata={"static": True})
    greedy: bool = dataclasses.field(default=False, metadata={"static": True})
    unroll_keys: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Batch:
    """Some unrolls of `T` transitions. They may be only a part of the batch, so treat each unroll on its own.

    Attributes:
        steps: `[T + 1, B, ...]`, what the envs showed.
        memory: `[B, ...]`, the network's state before the first step.
        actions: `[T, B, A]`.
        rewards: `[T, B]`, clipped and normalised as the settings say.
        discounts: `[T, B]`, 0 on termination and the agent's `discount` elsewhere.
        valid: `[T, B]`, false for resets and padding.
        extras: arrays `[T, B, ...]` from `act` and `prepare`, by name.
    """

    steps: TimeStep
    memory: Tree
    actions: jax.Array
    rewards: jax.Array
    discounts: jax.Array
    valid: jax.Array
    extras: dict[str, jax.Array]

    def __getitem__(self, transitions: slice) -> "Batch":
        """A span of time, with the steps on both sides of its transitions. `memory` is carried over as it is."""
        start, stop, _ = transitions.indices(len(self.valid))
        steps = jax.tree.map(lambda x: x[start : stop + 1], self.steps)
        timed = {name: getattr(self, name) for name in ("actions", "rewards", "discounts", "valid", "extras")}
        return Batch(steps, self.memory, **jax.tree.map(lambda x: x[start:stop], timed))


@dataclasses.dataclass(frozen=True)
class Loss:
    """What `Agent.loss` returns. The learner averages it over the valid transitions of all devices.

    Attributes:
        per_step: `[unroll_length, B]`, the loss of each transition.
        metrics: arrays `[unroll_length, B]` or scalars, by name. Their means are reported, unless the name begins with
            an underscore.
        values: `[unroll_length, B]`. With `targets`, they give the explained variance.
        targets: `[unroll_length, B]`, what `values` are trained toward.
        priorities: `[B]`, for prioritised replay.
    """

    per_step: jax.Array
    metrics: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    values: jax.Array | None = None
    targets: jax.Array | None = None
    priorities: jax.Array | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Replay:
    """How an agent learns from replay. Sizes are in steps, over all hosts.

    Attributes:
        capacity: steps that replay holds.
        min_size: steps in replay before learning starts. At most half of the capacity and of the run is waited for.
        ratio: trained steps for each new step. Every epoch over a batch counts.
        fraction: in place of `ratio`, the share of each batch that is replayed. The rest is fresh, and sets the pace.
        period: steps between the starts of stored sequences, up to `unroll_length`.
        burn_in: steps before the `unroll_length` trained ones of a sequence.
        priority_exponent: a sequence is drawn in proportion to its priority to this power. 0 draws uniformly.
        importance_exponent: how far importance weights undo the bias of those draws, from 0 to 1.
        batches_at_once: with `ratio`, batches that are drawn together and learned from in one compiled call, which
            is faster for small ones. They share one `prepare`, and their priorities change together.
    """

    capacity: int
    min_size: int
    period: int
    ratio: float | None = None
    fraction: float | None = None
    burn_in: int = 0
    priority_exponent: float = 0.0
    importance_exponent: float = 0.0
    batches_at_once: int = 1


def mask_name(metric: str) -> str:
    """The name of an optional boolean metric, which limits the mean of `metric` to the steps that it marks."""
    return f"_mask/{metric}"


def required_extra(batch: Batch, name: str, method: str) -> jax.Array:
    """An array of `batch.extras` that a built-in agent's `method` records, and that a subclass may have left out."""
    if name not in batch.extras:
        raise OribiError(
            f"The agent needs batch.extras[{name!r}], but its {method} does not return that. "
            f"Add your extras to those of super().{method}(...)."
        )
    return batch.extras[name]
