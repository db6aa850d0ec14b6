"""The settings that every agent has, and what Oribi makes of them: the optimiser, and the batch that a loss gets."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import optax
import pydantic

from oribi.agents.data import Batch
from oribi.schedules import is_float_setting, read_float_or_schedule
from oribi.settings import Fraction, NonNegative, Positive, PositiveCount, Settings
from oribi.steps import Trajectory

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
