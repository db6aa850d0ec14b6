"""The `Agent` interface, and the types that pass between an agent and the runtime.

An agent is a group of settings with pure methods. Actors call `act` on the network's `Prediction`. The learner hands
`loss` a `Batch` of unrolls, differentiates the `Loss` that comes back, and applies `make_optimizer`'s update.

In shapes, `T` counts transitions, `B` unrolls and `N` envs. An action is a float32 row of `A` numbers: the index of
each discrete choice, then each continuous value on a scale where -1 and 1 are the bounds.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pydantic

from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.networks.model import Q_OUTPUTS, Model, Needs, Network, Outputs, Prediction, Spaces
from oribi.settings import (
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    Settings,
    is_float_setting,
    read_float_or_schedule,
)
from oribi.specs import Spec
from oribi.types import Array, TimeStep, Trajectory, Tree

REWARD_SQUARE = "_learner/reward_square"  # a metric that the learner adds to those of every loss
_RMSPROP_DECAY = 0.99

# What `Agent.act` returns: the actions, the extras and, optionally, the next acting state.
Choice = tuple[jax.Array, dict[str, jax.Array]] | tuple[jax.Array, dict[str, jax.Array], Tree]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """The run's progress, random keys and the mode of acting, for one call of an agent's method.

    Attributes:
        steps: agent steps so far, as a float32 scalar.
        progress: a scalar from 0 at the start of the run to 1 at its end.
        key: a random key that is fresh on every call.
        env_position: `[N]`, in `act` alone: 0 for the run's first env and 1 for its last.
        exploring: true in training, and false in evaluation, a saved policy or an export. It is a plain bool.
        greedy: whether a saved policy is asked for its most likely action. It is a plain bool too.
        unroll_keys: `[B]`, in `loss` alone: a key for each unroll, which is the same on any number of devices.
        updates: in `loss` and the optimisers' methods: the count of updates before this one, as an int32 scalar.
        acting_state: `[N, ...]`, in `act` alone: each env's state, from `initial_acting_state` or the last `act`.
        learned_state: in `act` alone: what `state_for_acting` returned.
    """

    steps: jax.Array
    progress: jax.Array
    key: jax.Array
    env_position: jax.Array | None = None
    exploring: bool = dataclasses.field(default=True, metadata={"static": True})
    greedy: bool = dataclasses.field(default=False, metadata={"static": True})
    unroll_keys: jax.Array | None = None
    updates: jax.Array | None = None
    acting_state: Tree = None
    learned_state: Tree = None


@dataclasses.dataclass(frozen=True)
class Batch:
    """`B` unrolls of `T` transitions. They may be only a part of the whole batch, so treat each unroll on its own.

    Attributes:
        steps: `[T + 1, B, ...]`, the observations, raw rewards and episode boundaries.
        memory: `[B, ...]`, the network's recurrent state before the first step.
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

    @property
    def info(self) -> dict[str, jax.Array]:
        """The entries that `Agent.info_entries` names, as each `[T, B, ...]` came with a transition's reward.

        `steps.info` has them for each observation instead. They are 0 after a reset that gave none.
        """
        return {name: values[1:] for name, values in (self.steps.info or {}).items()}

    def __getitem__(self, transitions: slice) -> "Batch":
        """A span of time, with the steps on both sides of its transitions. `memory` is carried over as it is."""
        start, stop, _ = transitions.indices(len(self.valid))
        steps = jax.tree.map(lambda x: x[start : stop + 1], self.steps)
        timed = {name: getattr(self, name) for name in ("actions", "rewards", "discounts", "valid", "extras")}
        return Batch(steps, self.memory, **jax.tree.map(lambda x: x[start:stop], timed))


@dataclasses.dataclass(frozen=True)
class Episode:
    """One env's episode of `T` transitions, in NumPy arrays. Its length is `T`.

    Attributes:
        steps: `[T + 1, ...]`, from the first observation to the final one. A step holds the reward and the action
            that led to it.
        extras: arrays `[T, ...]` from `act`, by name.
    """

    steps: TimeStep
    extras: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.steps.first) - 1

    def __getitem__(self, transitions: slice) -> "Episode":
        """A span of time, with the steps on both sides of its transitions."""
        start, stop, _ = transitions.indices(len(self))
        steps = jax.tree.map(lambda x: x[start : stop + 1], self.steps)
        return Episode(steps, {name: x[start:stop] for name, x in self.extras.items()})


@dataclasses.dataclass(frozen=True)
class Loss:
    """The loss of each transition, with metrics. The learner averages both over the valid transitions of all devices.

    Attributes:
        per_step: `[unroll_length, B]`, the loss of each transition.
        metrics: arrays `[unroll_length, B]` or scalars, by name. Their means are reported, unless the name begins with
            an underscore. Such a metric may have further axes, which its mean keeps.
        values: `[unroll_length, B]`. With `targets`, they give the explained variance.
        targets: `[unroll_length, B]`, what `values` are trained toward.
        priorities: `[B]`, for prioritised replay.
        samples: arrays `[unroll_length, B]` by name, for a statistic other than the mean. `next_state` gets each among
            its metrics, as one vector of the whole minibatch in no particular order, with NaN for invalid transitions.
    """

    per_step: jax.Array
    metrics: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    values: jax.Array | None = None
    targets: jax.Array | None = None
    priorities: jax.Array | None = None
    samples: dict[str, jax.Array] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Replay:
    """The replay buffer that an agent learns from, and how it is sampled. Sizes are in steps, over all hosts.

    Attributes:
        capacity: steps that replay holds.
        min_size: steps in replay before learning starts. At most half of the capacity and of the run is waited for.
        ratio: the replay ratio, in trained steps for each new step. Every epoch over a batch counts.
        fraction: in place of `ratio`, the share of each batch that is replayed. The rest is fresh, and used once.
        period: steps between the starts of stored sequences, up to `unroll_length`.
        burn_in: steps before the `unroll_length` trained ones of a sequence.
        priority_exponent: a sequence is drawn in proportion to its priority to this power. 0 draws uniformly.
        importance_exponent: how far importance weights undo the bias of those draws, from 0 to 1.
        batches_at_once: with `ratio`, batches that are drawn together and learned from in one compiled call, which
            is faster for small ones. They share one `prepare`, and their priorities change together. Without a
            recurrent state, actors then collect the steps between two calls as one unroll.
        demonstration_share: in a run with `demonstrations`, the chance that a replayed sequence is drawn from them.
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
    demonstration_share: float = 0.25


class Agent(Settings):
    """An algorithm: its settings, how it acts and its loss. Only `loss` must be written.

    Every method that takes arrays runs under `jax.jit`, and must have no side effects. A float setting may be
    given as a schedule. Those methods then see its present value as a traced scalar, so a change compiles nothing.
    """

    learning_rate: NonNegative = 1e-3
    """Step size of the optimiser."""
    anneal_learning_rate: bool = True
    """Lower the learning rate linearly to 0 by the end of the run."""
    learning_rate_hold: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
    """The share of the run that passes before the learning rate starts to fall."""
    discount: Fraction = 0.99
    """Gamma, the weight of the next step's return."""
    unroll_length: PositiveCount = 16
    """The rollout length: steps in each unroll that is trained on."""
    batch_size: PositiveCount = 32
    """Unrolls in each batch, over all devices and hosts."""
    optimizer: Literal["adam", "radam", "rmsprop", "rmsprop_tf"] = "adam"
    """radam is rectified Adam. rmsprop adds epsilon outside the root and starts at 0; rmsprop_tf inside, from 1."""
    optimizer_epsilon: Positive = 1e-6
    """Epsilon of the optimiser."""
    max_gradient_norm: Positive | None = 1.0
    """Longer gradients are scaled down to this norm."""
    max_update_size: Positive | None = None
    """Cap on an update's root mean square, as a multiple of the learning rate. Uncapped, RMSProp's can reach 10."""
    loss_reduction: Literal["mean", "sum", "sum_over_time"] = "mean"
    """Scale of the gradient that clipping and the optimiser see, over one minibatch. The papers sum."""
    clip_rewards: bool = False
    """Learn from rewards clipped to [-1, 1]. Reported returns stay raw."""
    normalize_rewards: bool = False
    """Learn from rewards divided by their running size. Reported returns stay raw."""
    reward_multiplier: Positive = 1.0
    """The reward scale: a factor on the rewards, after any clipping and normalising. Reported returns stay raw."""

    stale_gradients: ClassVar[bool] = False
    """Take each gradient at the parameters that acted, and apply it to the current ones."""
    shuffles_transitions: ClassVar[bool] = False
    """Without a memory, fill minibatches with shuffled single transitions, which `loss` gets as unrolls of one."""

    def outputs(self) -> Outputs:
        """The meaning of the network's outputs: "policy", "squashed_policy", "deterministic", "q" or "dueling_q"."""
        return "policy"

    def network_needs(self, spaces: Spaces, network: Network) -> Needs:
        """The agent's requirements of its network. To refuse an env, raise `oribi.OribiError` here.

        Args:
            spaces: the env's spaces.
            network: the settings as the user and the preset left them.
        """
        return Needs()

    def own_parts(self, model: Model) -> dict[str, Any]:
        """Extra modules and parameters to learn, by name: each a `Module`, or a plain parameter's initial value.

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

    def update_periods(self) -> dict[str, int]:
        """The parts that are stepped only in every n-th update: n for "network" or for any of `own_parts`, by name."""
        return {}

    def info_entries(self) -> dict[str, tuple[int, ...]]:
        """The entries of the env's info that reach `batch.info`, each with its shape. Every step must give them."""
        return {}

    def replay(self) -> Replay | None:
        """The agent's replay buffer, or None to learn from a queue of fresh unrolls."""
        return None

    def rewrite_episode(self, episode: Episode, env: Any, rng: np.random.Generator) -> list[Episode]:
        """The episodes that replay stores in place of one that has ended. This runs in NumPy, and is not traced.

        Args:
            episode: as it happened. One of over 1,000 transitions comes in truncated pieces of about that length.
            env: the methods and attributes of a closed copy of a gymnasium env, for pure ones like `compute_reward`.
            rng: a generator that follows from the run's seed.
        """
        return [episode]

    def rewrites_episodes(self) -> bool:
        """Whether `rewrite_episode` is called, which it is by default if the agent overrides it."""
        return type(self).rewrite_episode is not Agent.rewrite_episode

    def passes(self) -> tuple[int, int]:
        """Epochs over each batch, and minibatches in each epoch. Each minibatch makes one update."""
        return 1, 1

    def initial_acting_state(self, spaces: Spaces, key: jax.Array) -> Tree:
        """The state with which `act` begins an episode in one env, such as its noise or its skill. None for no state.

        Args:
            spaces: the env's spaces.
            key: a random key for this episode.
        """
        return None

    def state_for_acting(self, state: Tree) -> Tree:
        """The part of the agent's state that `act` reads, as `context.learned_state`. It is saved with the policy.

        Args:
            state: from `initial_state` and `next_state`.
        """
        return None

    def act(self, prediction: Prediction, context: Context) -> Choice:
        """Chooses an action for each of `N` envs. A saved policy does so too, with `context.exploring` false.

        Args:
            prediction: the network's prediction for their current steps, `[N, ...]`.
            context: the run's progress, a key and each env's position.

        Returns:
            Actions `[N, A]`, and arrays `[N, ...]` that reach the learner as `batch.extras`. A third result replaces
            `context.acting_state` for the next step.
        """
        policy = prediction.policy
        action = policy.sample(context.key)
        return action, {"log_prob": policy.log_prob(action)}

    def learned_value(self, prediction: Prediction, action: jax.Array) -> jax.Array:
        """The value estimate `[N]` that a saved policy shows as its `value`.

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
        """Computes arrays that stay the same through all epochs over a batch, such as PPO's advantages.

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
            params: the parameters to differentiate.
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
            params: the run's initial parameters.
        """
        return {}

    def next_state(self, state: Tree, params: Tree, metrics: dict[str, jax.Array], updates: jax.Array) -> Tree:
        """The agent's state after an update, with the structure and shapes that it had.

        Args:
            state: the state before the update.
            params: the parameters after the update.
            metrics: the minibatch's mean of "loss" and of each of `Loss.metrics`, and `Loss.samples`.
            updates: the count of updates, this one included.
        """
        return state

    def next_params(self, params: Tree, metrics: dict[str, jax.Array], updates: jax.Array) -> Tree:
        """The parameters after an update, for changes that no gradient makes. This is called before `next_state`.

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
        rate: Any = self.learning_rate
        if self.anneal_learning_rate:
            rate = rate * jnp.minimum((1 - context.progress) / (1 - self.learning_rate_hold), 1.0)
        # The learner hands over the gradient of a minibatch's mean loss.
        _, minibatches = self.passes()
        unrolls = self.batch_size / minibatches
        scale = {"mean": 1, "sum_over_time": self.unroll_length, "sum": self.unroll_length * unrolls}
        if self.optimizer == "adam":
            adapt = optax.scale_by_adam(eps=self.optimizer_epsilon)
        elif self.optimizer == "radam":
            adapt = optax.scale_by_radam(eps=self.optimizer_epsilon)
        elif self.optimizer == "rmsprop":
            adapt = optax.scale_by_rms(_RMSPROP_DECAY, self.optimizer_epsilon, initial_scale=0.0, eps_in_sqrt=False)
        else:
            adapt = optax.scale_by_rms(_RMSPROP_DECAY, self.optimizer_epsilon, initial_scale=1.0, eps_in_sqrt=True)
        clip = optax.identity() if self.max_gradient_norm is None else optax.clip_by_global_norm(self.max_gradient_norm)
        cap = optax.identity() if self.max_update_size is None else optax.clip_by_block_rms(self.max_update_size)
        # Checkpoints name the optimiser's state by its position in this chain, so the order must stay.
        chain = optax.chain(optax.scale(scale[self.loss_reduction]), clip, adapt, cap, optax.scale(-rate))
        # On one long vector, the optimiser compiles and dispatches faster than leaf by leaf.
        return optax.flatten(chain)

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _float_or_schedule(cls, value: Any, validate: Callable[[Any], Any], field: pydantic.ValidationInfo) -> Any:
        is_float = is_float_setting(cls.model_fields[str(field.field_name)].annotation)
        return read_float_or_schedule(value, validate) if is_float else validate(value)

    @classmethod
    def _hint(cls, name: str) -> str:
        owners = agents_with_setting(name)
        return (f" It is a setting of {', '.join(owners)}." if owners else "") + super()._hint(name)


def build_model(agent: Agent, network: Network, spec: Spec, needs: Needs) -> BuiltModel:
    """The model for an agent without schedules, with room for its parts and for the states that its `act` reads."""
    spec = dataclasses.replace(spec, info=_info_shapes(agent))
    model = BuiltModel(network, spec, agent.outputs(), needs, agent.own_parts)

    def states(params: Tree) -> tuple[Tree, Tree]:
        acting_state = agent.initial_acting_state(model.spaces, jax.random.key(0))
        return acting_state, agent.state_for_acting(agent.initial_state(params))

    name, methods = type(agent).__name__, ("initial_acting_state", "state_for_acting")
    if any(getattr(type(agent), method) is not getattr(Agent, method) for method in methods):
        acting_state, learned_state = jax.eval_shape(states, model.param_shapes)
        if any(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in jax.tree.leaves((acting_state, learned_state))):
            raise OribiError(f"The states that {name}.act reads cannot hold a key. Keep its jax.random.key_data.")
        model.add_agent_states(acting_state, learned_state)
        if len(jax.tree.leaves(jax.eval_shape(states, model.param_shapes)[1])) != len(jax.tree.leaves(learned_state)):
            raise OribiError(
                f"{name}.state_for_acting returns a copy of all params, which hold its own result. Return a part, "
                "such as the copy's 'weights' or 'parts'."
            )
    return model


def _info_shapes(agent: Agent) -> dict[str, tuple[int, ...]]:
    def is_shape(shape: Any) -> bool:
        return isinstance(shape, tuple) and all(isinstance(size, int) and size > 0 for size in shape)

    entries = agent.info_entries()
    if not (isinstance(entries, dict) and all(isinstance(key, str) and is_shape(entries[key]) for key in entries)):
        raise OribiError(
            f"{type(agent).__name__}.info_entries returned {entries!r}. Return each key with its shape, "
            'as in {"cost": (), "position": (2,)}.'
        )
    return entries


def make_batch(agent: Agent, trajectory: Trajectory, reward_scale: jax.Array | float = 1.0) -> Batch:
    """A trajectory as a `Batch`, with the agent's discount and with rewards clipped and scaled."""
    steps = trajectory.steps
    return Batch(
        steps=steps,
        memory=trajectory.memory,
        actions=steps.previous_action[1:],
        rewards=clipped_rewards(agent, trajectory) * reward_scale,
        discounts=jnp.where(steps.terminated[1:], 0.0, agent.discount),
        valid=trajectory.valid,
        extras=trajectory.extras,
    )


def clipped_rewards(agent: Agent, trajectory: Trajectory) -> Array:
    """The reward of each transition, clipped if the agent asks for that."""
    rewards = trajectory.steps.reward[1:]
    return jnp.clip(rewards, -1, 1) if agent.clip_rewards else rewards


def mask_name(metric: str) -> str:
    """The name of an optional boolean metric, which limits the mean of `metric` to the steps that it marks."""
    return f"_mask/{metric}"


def required_extra(batch: Batch, name: str, method: str) -> jax.Array:
    """An array that a built-in agent's `method` adds to `batch.extras`. Raises if a subclass has left it out."""
    if name not in batch.extras:
        raise OribiError(
            f"The agent needs batch.extras[{name!r}], but its {method} does not return that. "
            f"Add your extras to those of super().{method}(...)."
        )
    return batch.extras[name]


def agents_with_setting(name: str) -> list[str]:
    """The names of the agents defined so far that have a setting. Base classes without a loss are left out."""
    agents = [kind for kind in agent_classes() if kind.loss is not Agent.loss]
    return list(dict.fromkeys(kind.__name__ for kind in agents if name in kind.model_fields))


def agent_classes(parent: type[Agent] = Agent) -> list[type[Agent]]:
    """The subclasses of `parent`, at any depth, that have been defined so far. Among siblings the oldest is first."""
    return [found for child in parent.__subclasses__() for found in (child, *agent_classes(child))]
