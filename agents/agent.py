"""The interface between an algorithm and the runtime. Every method that takes arrays runs under `jax.jit`."""

import dataclasses
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import optax

from oribi.errors import OribiError
from oribi.networks.model import Model, Outputs, Prediction
from oribi.settings import Fraction, NonNegative, Positive, PositiveCount, Settings
from oribi.steps import TimeStep, Trajectory
from oribi.trees import Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """Where the run stands."""

    steps: jax.Array  # agent steps so far, as float32
    progress: jax.Array  # from 0 at the start of the run to 1 at its end
    key: jax.Array  # fresh on every call
    env_position: jax.Array | None = None  # [N], in `act`: 0 for the run's first env and 1 for its last


@dataclasses.dataclass(frozen=True)
class Batch:
    """Some unrolls of T transitions. They may be a part of the batch, so treat each unroll on its own."""

    steps: TimeStep  # [T + 1, B, ...]
    memory: Tree  # [B, ...]: the state before the first step
    actions: jax.Array  # [T, B, width]
    rewards: jax.Array  # [T, B], clipped and normalised as the settings say
    discounts: jax.Array  # [T, B]: 0 on termination
    valid: jax.Array  # [T, B]: false for resets and padding
    extras: dict[str, jax.Array]  # [T, B, ...]: from `act` and `prepare`

    def __getitem__(self, transitions: slice) -> "Batch":
        """A span of time. `memory` is carried over as it is."""
        start, stop, _ = transitions.indices(len(self.valid))
        steps = jax.tree.map(lambda x: x[start : stop + 1], self.steps)
        timed = {name: getattr(self, name) for name in ("actions", "rewards", "discounts", "valid", "extras")}
        return Batch(steps, self.memory, **jax.tree.map(lambda x: x[start:stop], timed))


@dataclasses.dataclass(frozen=True)
class Loss:
    """The learner averages `per_step` and `metrics` over the valid transitions of all devices."""

    per_step: jax.Array  # [unroll_length, B]
    metrics: dict[str, jax.Array] = dataclasses.field(default_factory=dict)  # each [unroll_length, B]
    values: jax.Array | None = None  # [unroll_length, B]; with `targets`, for the explained variance
    targets: jax.Array | None = None
    priorities: jax.Array | None = None  # [B], for prioritised replay


@dataclasses.dataclass(frozen=True, kw_only=True)
class Replay:
    """How an agent learns from replay. Sizes are in steps, over all hosts."""

    capacity: int
    min_size: int
    ratio: float  # trained steps for each new step
    period: int  # steps between the starts of stored sequences
    burn_in: int = 0  # steps before the `unroll_length` trained ones
    priority_exponent: float = 0.0
    importance_exponent: float = 0.0


class Agent(Settings):
    """An algorithm: its settings, how it acts and its loss. Only `loss` must be written."""

    learning_rate: NonNegative = 1e-3
    """Step size of the optimiser."""
    anneal_learning_rate: bool = True
    """Lower the learning rate linearly to 0 over the run."""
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
    """Scale of the gradient that clipping and the optimiser see. The papers sum."""
    clip_rewards: bool = False
    """Learn from rewards clipped to [-1, 1]. Reported returns stay raw."""
    normalize_rewards: bool = False
    """Learn from rewards divided by their running size. Reported returns stay raw."""

    stale_gradients: ClassVar[bool] = False
    """Take each gradient at the parameters that acted, and apply it to the current ones."""

    def outputs(self) -> Outputs:
        """What the network's outputs mean: "policy", "q" or "dueling_q"."""
        return "policy"

    def replay(self) -> Replay | None:
        """None learns from a queue of fresh unrolls."""
        return None

    def passes(self) -> tuple[int, int]:
        """Epochs over each batch from the queue, and minibatches in each epoch."""
        return 1, 1

    def act(self, prediction: Prediction, context: Context) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Actions `[N, width]`, and arrays `[N, ...]` that reach the learner as `batch.extras`."""
        policy = prediction.policy
        action = policy.sample(context.key)
        return action, {"log_prob": policy.log_prob(action)}

    def prepare(self, model: Model, params: Tree, state: Tree, batch: Batch) -> dict[str, jax.Array]:
        """More extras `[T, B, ...]`, computed once for each batch from the queue, before its epochs."""
        return {}

    def loss(self, model: Model, params: Tree, state: Tree, batch: Batch, context: Context) -> Loss:
        """The learner differentiates this with respect to `params`."""
        raise OribiError(f"{type(self).__name__} needs a method loss(self, model, params, state, batch, context).")

    def first_priorities(self, batch: Batch) -> jax.Array | None:
        """`[B]` for sequences that enter replay, whose observations are left out. None takes the highest so far."""
        return None

    def initial_state(self, params: Tree) -> Tree:
        """Arrays that the loss needs besides the parameters. They are checkpointed."""
        return {}

    def next_state(self, state: Tree, params: Tree, metrics: dict[str, jax.Array], updates: jax.Array) -> Tree:
        """The state after an update, from the new parameters, the batch's mean metrics and the count of updates."""
        return state

    def make_optimizer(self, context: Context) -> optax.GradientTransformation:
        """Built anew inside each update, so that it can follow `context`. Its state must keep one structure."""
        rate: Any = self.learning_rate * (1 - context.progress if self.anneal_learning_rate else 1.0)
        scales = {"mean": 1, "sum_over_time": self.unroll_length, "sum": self.unroll_length * self.batch_size}
        if self.optimizer == "adam":
            adapt = optax.scale_by_adam(eps=self.optimizer_epsilon)
        else:
            inside = self.optimizer == "rmsprop_tf"
            adapt = optax.scale_by_rms(0.99, self.optimizer_epsilon, initial_scale=float(inside), eps_in_sqrt=inside)
        clip = optax.clip_by_global_norm(self.max_gradient_norm) if self.max_gradient_norm else optax.identity()
        cap = optax.clip_by_block_rms(self.max_update_size) if self.max_update_size else optax.identity()
        # On one long vector, the optimiser compiles and dispatches faster than leaf by leaf.
        steps = optax.scale(scales[self.loss_reduction]), clip, adapt, cap, optax.scale(-rate)
        return optax.flatten(optax.chain(*steps))

    @classmethod
    def _hint(cls, name: str) -> str:
        owners = [kind.__name__ for kind in _descendants(Agent) if name in kind.model_fields]
        return (f" It is a setting of {', '.join(owners)}." if owners else "") + super()._hint(name)


def _descendants(kind: type[Agent]) -> list[type[Agent]]:
    return [found for child in kind.__subclasses__() for found in (child, *_descendants(child))]


def make_batch(agent: Agent, trajectory: Trajectory, reward_scale: jax.Array | float = 1.0) -> Batch:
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
