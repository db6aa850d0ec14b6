"""What passes between an agent and the runtime.

`T` counts transitions, `B` unrolls and `N` envs. An action is a float32 row of `A` numbers: the index of each
discrete choice, then each continuous value on a scale where -1 and 1 are the bounds.

The settings that every agent has, and what Oribi makes of them: the optimiser, and the batch that a loss gets.

The interface between an algorithm and the runtime. Shapes are named as in `data.py`.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import optax
import pydantic

from oribi.errors import OribiError
from oribi.networks import Model, Network, Prediction
from oribi.networks.model import Q_OUTPUTS, Needs, Outputs, Spaces
from oribi.settings import (
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    Settings,
    is_float_setting,
    read_float_or_schedule,
)
from oribi.types import TimeStep, Trajectory, Tree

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


_RMSPROP_DECAY = 0.99


class AgentSettings(Settings):
    """Any float setting, here or in a subclass, may be a schedule."""

    learning_rate: NonNegative = 1e-3
    """Step size of the optimiser."""
    anneal_learning_rate: bool = True
    """Lower the learning rate linearly to 0 by the end of the run."""
    learning_rate_hold: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
    """The share of the run that passes before the learning rate starts to fall."""
    discount: Fraction = 0.99
    """Weight of the next step's return."""
    unroll_length: PositiveCount = 16
    """Steps in each unroll that is trained on."""
    batch_size: PositiveCount = 32
    """Unrolls in each batch, over all devices and hosts."""
    optimizer: Literal["adam", "rmsprop", "rmsprop_tf"] = "adam"
    """rmsprop adds epsilon outside the root and starts at 0; rmsprop_tf adds it inside and starts at 1."""
    optimizer_epsilon: Positive = 1e-6
    """Epsilon of the optimiser."""
    max_gradient_norm: Positive | None = 1.0
    """Longer gradients are scaled down to this norm."""
    max_update_size: Positive | None = None
    """Cap on an update's root mean square, in learning rates. A rare large gradient can move RMSProp by 10."""
    loss_reduction: Literal["mean", "sum", "sum_over_time"] = "mean"
    """Scale of the gradient that clipping and the optimiser see, over one minibatch. The papers sum."""
    clip_rewards: bool = False
    """Learn from rewards clipped to [-1, 1]. Reported returns stay raw."""
    normalize_rewards: bool = False
    """Learn from rewards divided by their running size. Reported returns stay raw."""

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _float_or_schedule(cls, value: Any, validate: Callable[[Any], Any], field: pydantic.ValidationInfo) -> Any:
        is_float = is_float_setting(cls.model_fields[str(field.field_name)].annotation)
        return read_float_or_schedule(value, validate) if is_float else validate(value)


def usual_optimizer(agent: AgentSettings, progress: jax.Array, minibatches: int) -> optax.GradientTransformation:
    """The optimiser that the settings describe, at that share of the run."""
    rate: Any = agent.learning_rate
    if agent.anneal_learning_rate:
        rate = rate * jnp.minimum((1 - progress) / (1 - agent.learning_rate_hold), 1.0)
    # The learner hands over the gradient of a minibatch's mean.
    unrolls = agent.batch_size / minibatches
    scale = {"mean": 1, "sum_over_time": agent.unroll_length, "sum": agent.unroll_length * unrolls}
    if agent.optimizer == "adam":
        adapt = optax.scale_by_adam(eps=agent.optimizer_epsilon)
    elif agent.optimizer == "rmsprop":
        adapt = optax.scale_by_rms(_RMSPROP_DECAY, agent.optimizer_epsilon, initial_scale=0.0, eps_in_sqrt=False)
    else:
        adapt = optax.scale_by_rms(_RMSPROP_DECAY, agent.optimizer_epsilon, initial_scale=1.0, eps_in_sqrt=True)
    clip = optax.identity() if agent.max_gradient_norm is None else optax.clip_by_global_norm(agent.max_gradient_norm)
    cap = optax.identity() if agent.max_update_size is None else optax.clip_by_block_rms(agent.max_update_size)
    # Checkpoints name the optimiser's state by its place in this chain, so the order must stay.
    chain = optax.chain(optax.scale(scale[agent.loss_reduction]), clip, adapt, cap, optax.scale(-rate))
    # On one long vector, the optimiser compiles and dispatches faster than leaf by leaf.
    return optax.flatten(chain)


def make_batch(agent: AgentSettings, trajectory: Trajectory, reward_scale: jax.Array | float = 1.0) -> Batch:
    """A trajectory as the agent sees it, with its own discount and with rewards clipped and scaled."""
    steps = trajectory.steps
    rewards = jnp.clip(steps.reward[1:], -1, 1) if agent.clip_rewards else steps.reward[1:]
    return Batch(
        steps=steps,
        memory=trajectory.memory,
        actions=steps.previous_action[1:],
        rewards=rewards * reward_scale,
        discounts=jnp.where(steps.terminated[1:], 0.0, agent.discount),
        valid=trajectory.valid,
        extras=trajectory.extras,
    )


class Agent(AgentSettings):
    """An algorithm: its settings, how it acts and its loss. Only `loss` must be written.

    Every method that takes arrays runs under `jax.jit`, and must have no side effects. A float setting may be
    given as a schedule. Those methods see its present value as a traced scalar, so that changing it compiles nothing.
    """

    stale_gradients: ClassVar[bool] = False
    """Take each gradient at the parameters that acted, and apply it to the current ones."""

    def outputs(self) -> Outputs:
        """What the network's outputs mean: "policy", "squashed_policy", "q" or "dueling_q"."""
        return "policy"

    def network_needs(self, spaces: Spaces, network: Network) -> Needs:
        """What the agent asks of its network. To refuse an env, raise `oribi.OribiError` here.

        Args:
            spaces: those of the env.
            network: the settings as the user and the preset left them.
        """
        return Needs()

    def own_parts(self, model: Model) -> dict[str, Any]:
        """Further things to learn, by name: each a `Module`, or a plain parameter's first value.

        Args:
            model: the network. Its `spaces` and `example` give the shapes.
        """
        return {}

    def part_optimizers(self, context: Context) -> dict[str, optax.GradientTransformation]:
        """Optimisers for `own_parts`, by name. Each part that is left out gets one of its own from `make_optimizer`.

        Args:
            context: the run's progress.
        """
        return {}

    def replay(self) -> Replay | None:
        """How the agent learns from replay, or None to learn from a queue of fresh unrolls."""
        return None

    def passes(self) -> tuple[int, int]:
        """Epochs over each batch, and minibatches in each epoch. Each minibatch makes one update."""
        return 1, 1

    def act(self, prediction: Prediction, context: Context) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Chooses an action for each of `N` envs. A saved policy does so too, with `context.exploring` false.

        Args:
            prediction: the network's prediction for their current steps, `[N, ...]`.
            context: the run's progress, a key and each env's position.

        Returns:
            Actions `[N, A]`, and arrays `[N, ...]` that reach the learner as `batch.extras`.
        """
        policy = prediction.policy
        action = policy.sample(context.key)
        return action, {"log_prob": policy.log_prob(action)}

    def learned_value(self, prediction: Prediction, action: jax.Array) -> jax.Array:
        """`[N]`, what a saved policy shows as its `value`.

        Args:
            prediction: as in `act`.
            action: `[N, A]`, what `act` chose.
        """
        return prediction.q_values.max(-1) if self.outputs() in Q_OUTPUTS else prediction.value

    def unscaled_value(self, value: jax.Array) -> jax.Array:
        """A value as a sum of `batch.rewards`, for an agent that learns its values on another scale.

        Args:
            value: `[N]`, from `learned_value` or `Loss.targets`.
        """
        return value

    def prepare(self, model: Model, params: Tree, state: Tree, batch: Batch) -> dict[str, jax.Array]:
        """Computes what stays the same through all epochs over a batch.

        Args:
            model: the network, to unroll.
            params: the parameters before the batch's first update.
            state: the agent's own state, from `initial_state` and `next_state`.
            batch: some of the batch's unrolls, with their burn-in if they come from replay.

        Returns:
            Arrays `[T, B, ...]` that are added to `batch.extras`.
        """
        return {}

    def loss(self, model: Model, params: Tree, state: Tree, batch: Batch, context: Context) -> Loss:
        """The loss of each transition, which the learner differentiates with respect to `params`.

        Args:
            model: the network, to unroll.
            params: its parameters.
            state: the agent's own state, from `initial_state` and `next_state`.
            batch: some of the minibatch's unrolls. `T` is `unroll_length` plus any burn-in.
            context: the run's progress and a key.

        Returns:
            A `Loss` for the last `unroll_length` transitions.
        """
        raise OribiError(f"{type(self).__name__} needs a method loss(self, model, params, state, batch, context).")

    def first_priorities(self, batch: Batch) -> jax.Array | None:
        """The priorities of sequences that enter replay.

        Args:
            batch: the sequences, with the extras of `act` alone and without their observations.

        Returns:
            `[B]`, or None for the highest priority so far.
        """
        return None

    def initial_state(self, params: Tree) -> Tree:
        """Arrays that the loss needs besides the parameters, such as a target network. They are checkpointed.

        Args:
            params: the run's first parameters.
        """
        return {}

    def next_state(self, state: Tree, params: Tree, metrics: dict[str, jax.Array], updates: jax.Array) -> Tree:
        """The agent's state after an update, with the structure and shapes that it had.

        Args:
            state: the state before the update.
            params: the parameters after it.
            metrics: the minibatch's mean of "loss" and of each of `Loss.metrics`, as scalars.
            updates: the count of updates, this one included.
        """
        return state

    def next_params(self, params: Tree, metrics: dict[str, jax.Array], updates: jax.Array) -> Tree:
        """The parameters after an update, for changes that no gradient makes. It comes before `next_state`.

        Args:
            params: as the optimisers left them.
            metrics: as in `next_state`.
            updates: as in `next_state`.
        """
        return params

    def make_optimizer(self, context: Context) -> optax.GradientTransformation:
        """The network's optimiser. It is built anew inside each update, and its state must keep one structure.

        Args:
            context: the run's progress, for schedules.
        """
        _, minibatches = self.passes()
        return usual_optimizer(self, context.progress, minibatches)

    @classmethod
    def _hint(cls, name: str) -> str:
        owners = agents_with_setting(name)
        return (f" It is a setting of {', '.join(owners)}." if owners else "") + super()._hint(name)


def agents_with_setting(name: str) -> list[str]:
    """The names of the agent classes defined so far that have such a setting."""
    return list(dict.fromkeys(kind.__name__ for kind in agent_classes() if name in kind.model_fields))


def agent_classes(parent: type[Agent] = Agent) -> list[type[Agent]]:
    """Its descendants that have been defined so far, the oldest first among siblings."""
    return [found for child in parent.__subclasses__() for found in (child, *agent_classes(child))]
