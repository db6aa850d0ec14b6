"""Targets and losses as pure, jitted functions of time-major arrays.

`T` counts transitions and `B` unrolls. Transition t leads from step t to step t + 1.

- `discounts[t]` is 0 where step t + 1 terminates the episode, and the discount factor otherwise. A truncated
  episode therefore bootstraps from its final observation.
- `valid[t]` is false where step t + 1 is a reset, which is no transition. Traces and n-step returns stop there,
  and the loss is 0. Without it, every transition counts.

Losses come back for each transition, `[T, B]`, for the caller to reduce.
"""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from oribi.networks.distribution import select

__all__ = [
    "ActorCriticLoss",
    "QLoss",
    "Returns",
    "a3c_loss",
    "gae",
    "impala_loss",
    "n_step_returns",
    "ppo_loss",
    "r2d2_loss",
    "rescale_value",
    "sequence_priorities",
    "unscale_value",
    "vtrace",
]


class Returns(NamedTuple):
    """Value targets and advantages, each `[T, B]`."""

    targets: jax.Array
    advantages: jax.Array


class ActorCriticLoss(NamedTuple):
    """An actor-critic's loss and its terms, each `[T, B]`."""

    total: jax.Array  # policy + value_weight * value - entropy_weight * entropy
    policy: jax.Array
    value: jax.Array  # half the squared error
    entropy: jax.Array
    targets: jax.Array
    advantages: jax.Array  # before advantage_shift and advantage_scale


class QLoss(NamedTuple):
    """A Q-learning loss with its errors and targets, each `[T, B]`."""

    total: jax.Array  # half the squared error
    errors: jax.Array
    targets: jax.Array


def _check(values: jax.Array | None, valid: jax.Array | None, *per_transition: jax.Array) -> jax.Array:
    """Asserts `[T + 1, B]` for values and `[T, B]` for the rest, and returns `valid` as booleans."""
    chex.assert_rank(per_transition, 2)
    length, unrolls = per_transition[0].shape
    valid = jnp.ones((length, unrolls), bool) if valid is None else valid.astype(bool)
    chex.assert_shape([valid, *per_transition], (length, unrolls))
    if values is not None:
        chex.assert_shape(values, (length + 1, unrolls))
    return valid


@jax.jit
def vtrace(
    values: jax.Array,
    rewards: jax.Array,
    discounts: jax.Array,
    log_ratios: jax.Array,
    *,
    valid: jax.Array | None = None,
    lambda_: float = 1.0,
    rho_bar: float = 1.0,
    c_bar: float = 1.0,
    advantage_lambda: float = 1.0,
) -> Returns:
    """V-trace targets and advantages (Espeholt et al. 2018, "IMPALA").

    On-policy, with `advantage_lambda` equal to `lambda_`, the advantages are GAE's.

    Args:
        values: `[T + 1, B]`, the value of each step. The last only bootstraps.
        rewards: `[T, B]`.
        discounts: `[T, B]`, 0 on termination.
        log_ratios: `[T, B]`, the logarithm of the learner's probability of each action over the actor's.
        valid: `[T, B]`, false for resets and padding.
        lambda_: the decay of the trace.
        rho_bar: the cap on the importance ratio of each error.
        c_bar: the cap on the importance ratios along the trace.
        advantage_lambda: the share of the next target, against the next value, that an advantage bootstraps from.

    Returns:
        Targets and advantages, each `[T, B]`. Neither carries gradient.
    """
    valid = _check(values, valid, rewards, discounts, log_ratios)
    ratios = jnp.exp(log_ratios)
    rho_t = jnp.minimum(rho_bar, ratios)
    v_t, v_tp1 = values[:-1], values[1:]
    deltas = jnp.where(valid, rho_t * (rewards + discounts * v_tp1 - v_t), 0.0)
    decays = jnp.where(valid, discounts * lambda_ * jnp.minimum(c_bar, ratios), 0.0)

    def accumulate(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        delta, decay = step
        return delta + decay * later, later

    # later[t] is the next step's target less its value.
    _, later = jax.lax.scan(accumulate, jnp.zeros_like(deltas[0]), (deltas, decays), reverse=True)
    advantages = deltas + jnp.where(valid, rho_t * discounts * advantage_lambda * later, 0.0)
    return jax.lax.stop_gradient(Returns(v_t + deltas + decays * later, advantages))


@jax.jit
def gae(
    values: jax.Array, rewards: jax.Array, discounts: jax.Array, *, valid: jax.Array | None = None, lambda_: float = 1.0
) -> Returns:
    """Generalised advantage estimation (Schulman et al. 2016).

    Args:
        values: `[T + 1, B]`, the value of each step. The last only bootstraps.
        rewards: `[T, B]`.
        discounts: `[T, B]`, 0 on termination.
        valid: `[T, B]`, false for resets and padding.
        lambda_: the decay of the trace. At 1 the targets are n-step returns.

    Returns:
        Targets and advantages, each `[T, B]`. Neither carries gradient.
    """
    on_policy = jnp.zeros(rewards.shape)
    return vtrace(values, rewards, discounts, on_policy, valid=valid, lambda_=lambda_, advantage_lambda=lambda_)


def _actor_critic_loss(
    policy: jax.Array,
    v_t: jax.Array,
    entropies: jax.Array,
    returns: Returns,
    valid: jax.Array,
    value_weight: float,
    entropy_weight: float,
) -> ActorCriticLoss:
    terms = policy, 0.5 * (returns.targets - v_t) ** 2, entropies
    policy, value, entropy = (jnp.where(valid, term, 0.0) for term in terms)
    return ActorCriticLoss(policy + value_weight * value - entropy_weight * entropy, policy, value, entropy, *returns)


@jax.jit
def impala_loss(
    log_probs: jax.Array,
    actor_log_probs: jax.Array,
    entropies: jax.Array,
    values: jax.Array,
    rewards: jax.Array,
    discounts: jax.Array,
    *,
    valid: jax.Array | None = None,
    value_weight: float = 0.5,
    entropy_weight: float = 0.01,
    lambda_: float = 1.0,
    rho_bar: float = 1.0,
    c_bar: float = 1.0,
    advantage_lambda: float = 1.0,
    advantage_shift: float = 0.0,
    advantage_scale: float = 1.0,
) -> ActorCriticLoss:
    """The actor-critic loss on V-trace targets and advantages (Espeholt et al. 2018, "IMPALA").

    Args:
        log_probs: `[T, B]`, the logarithm of the learner's probability of each action.
        actor_log_probs: `[T, B]`, the same for the actor.
        entropies: `[T, B]`, of the learner's policy.
        values: `[T + 1, B]`, the value of each step. The last only bootstraps.
        rewards: `[T, B]`.
        discounts: `[T, B]`, 0 on termination.
        valid: `[T, B]`, false for resets and padding.
        value_weight: the weight of half the squared value error.
        entropy_weight: the weight of the entropy bonus.
        lambda_: the decay of the trace.
        rho_bar: the cap on the importance ratio of each error.
        c_bar: the cap on the importance ratios along the trace.
        advantage_lambda: the share of the next target, against the next value, that an advantage bootstraps from.
        advantage_shift: a baseline to subtract from the advantages, such as their running mean.
        advantage_scale: a factor on the shifted advantages.

    Returns:
        The terms of the loss, each `[T, B]`.
    """
    valid = _check(values, valid, log_probs, actor_log_probs, entropies, rewards, discounts)
    traces = {"lambda_": lambda_, "rho_bar": rho_bar, "c_bar": c_bar, "advantage_lambda": advantage_lambda}
    returns = vtrace(values, rewards, discounts, log_probs - actor_log_probs, valid=valid, **traces)
    # The shift is a baseline, and stays free of bias only under the same importance weight as the advantage.
    rho_t = jax.lax.stop_gradient(jnp.minimum(rho_bar, jnp.exp(log_probs - actor_log_probs)))
    policy = -log_probs * (returns.advantages - rho_t * advantage_shift) * advantage_scale
    return _actor_critic_loss(policy, values[:-1], entropies, returns, valid, value_weight, entropy_weight)


@jax.jit
def a3c_loss(
    log_probs: jax.Array,
    entropies: jax.Array,
    values: jax.Array,
    rewards: jax.Array,
    discounts: jax.Array,
    *,
    valid: jax.Array | None = None,
    value_weight: float = 0.5,
    entropy_weight: float = 0.01,
    lambda_: float = 1.0,
    advantage_shift: float = 0.0,
    advantage_scale: float = 1.0,
) -> ActorCriticLoss:
    """The advantage actor-critic loss, with no importance correction (Mnih et al. 2016, "Asynchronous Methods").

    Args:
        log_probs: `[T, B]`, the logarithm of the learner's probability of each action.
        entropies: `[T, B]`, of the learner's policy.
        values: `[T + 1, B]`, the value of each step. The last only bootstraps.
        rewards: `[T, B]`.
        discounts: `[T, B]`, 0 on termination.
        valid: `[T, B]`, false for resets and padding.
        value_weight: the weight of half the squared value error.
        entropy_weight: the weight of the entropy bonus.
        lambda_: the decay of GAE's trace. 1 gives the paper's n-step returns.
        advantage_shift: a baseline to subtract from the advantages, such as their running mean.
        advantage_scale: a factor on the shifted advantages.

    Returns:
        The terms of the loss, each `[T, B]`.
    """
    valid = _check(values, valid, log_probs, entropies, rewards, discounts)
    returns = gae(values, rewards, discounts, valid=valid, lambda_=lambda_)
    policy = -log_probs * (returns.advantages - advantage_shift) * advantage_scale
    return _actor_critic_loss(policy, values[:-1], entropies, returns, valid, value_weight, entropy_weight)


@jax.jit
def ppo_loss(
    log_probs: jax.Array,
    old_log_probs: jax.Array,
    entropies: jax.Array,
    values: jax.Array,
    targets: jax.Array,
    advantages: jax.Array,
    *,
    valid: jax.Array | None = None,
    clip: float = 0.2,
    value_weight: float = 0.5,
    entropy_weight: float = 0.01,
    advantage_shift: float = 0.0,
    advantage_scale: float = 1.0,
    advantage_weights: jax.Array | None = None,
) -> ActorCriticLoss:
    """The clipped objective (Schulman et al. 2017, "Proximal Policy Optimization Algorithms").

    Args:
        log_probs: `[T, B]`, the logarithm of the learner's probability of each action.
        old_log_probs: `[T, B]`, the same for the policy that the clip is centred on.
        entropies: `[T, B]`, of the learner's policy.
        values: `[T, B]`, with no step to bootstrap from.
        targets: `[T, B]`, what the values are trained toward.
        advantages: `[T, B]`.
        valid: `[T, B]`, false for resets and padding.
        clip: how far the probability ratio may move from 1 before the objective goes flat.
        value_weight: the weight of half the squared value error.
        entropy_weight: the weight of the entropy bonus.
        advantage_shift: a baseline to subtract from the advantages, such as their running mean.
        advantage_scale: a factor on the shifted advantages.
        advantage_weights: `[T, B]`, importance weights that the advantages already carry, as V-trace's do.
            The shift gets them too, or it would bias the gradient.

    Returns:
        The terms of the loss, each `[T, B]`.
    """
    valid = _check(None, valid, log_probs, old_log_probs, entropies, values, targets, advantages)
    returns = jax.lax.stop_gradient(Returns(targets, advantages))
    log_ratios = jnp.where(valid, log_probs - jax.lax.stop_gradient(old_log_probs), 0.0)
    ratios = jnp.exp(jnp.minimum(log_ratios, 20.0))  # An overflow would turn the clipped branch's gradient to NaN.
    if advantage_weights is None:
        advantage_weights = jnp.ones(advantages.shape)
    chex.assert_equal_shape([advantages, advantage_weights])
    shifts = jax.lax.stop_gradient(advantage_weights) * advantage_shift
    gains = (returns.advantages - shifts) * advantage_scale
    policy = -jnp.minimum(ratios * gains, jnp.clip(ratios, 1 - clip, 1 + clip) * gains)
    return _actor_critic_loss(policy, values, entropies, returns, valid, value_weight, entropy_weight)


@jax.jit
def rescale_value(x: jax.Array, *, epsilon: float = 1e-3) -> jax.Array:
    """h(x) = sign(x) (sqrt(|x| + 1) - 1) + epsilon x (Pohlen et al. 2018, "Observe and Look Further").

    Args:
        x: values of any shape.
        epsilon: the slope that keeps the inverse Lipschitz.

    Returns:
        h(x), in the shape of `x`.
    """
    return x / (jnp.sqrt(jnp.abs(x) + 1) + 1) + epsilon * x


@jax.jit
def unscale_value(x: jax.Array, *, epsilon: float = 1e-3) -> jax.Array:
    """The inverse of `rescale_value` (Pohlen et al. 2018).

    Args:
        x: rescaled values of any shape.
        epsilon: as in `rescale_value`.

    Returns:
        The values in their own units, in the shape of `x`.
    """
    # The usual closed form subtracts nearly equal numbers, and is 2% off at 0.001 in float32. This one does not.
    slope = 1 + 2 * epsilon
    root = 2 * x / (slope + jnp.sqrt(slope**2 + 4 * epsilon * jnp.abs(x)))  # sign(x) (sqrt(|result| + 1) - 1)
    return root * (jnp.abs(root) + 2)


@functools.partial(jax.jit, static_argnames="n")
def n_step_returns(
    values: jax.Array, rewards: jax.Array, discounts: jax.Array, *, n: int, valid: jax.Array | None = None
) -> jax.Array:
    """Returns that bootstrap after n steps, or where the episode or the unroll ends (Sutton and Barto 2018, ch. 7).

    Args:
        values: `[T + 1, B]`, the value of each step.
        rewards: `[T, B]`.
        discounts: `[T, B]`, 0 on termination.
        n: the most rewards in a return.
        valid: `[T, B]`, false for resets and padding.

    Returns:
        `[T, B]` returns.
    """
    valid = _check(values, valid, rewards, discounts)
    returns = values
    for _ in range(min(n, len(rewards))):  # Each turn looks one step further ahead.
        longer = jnp.where(valid, rewards + discounts * returns[1:], values[:-1])
        returns = jnp.concatenate([longer, values[-1:]])
    return returns[:-1]


@functools.partial(jax.jit, static_argnames=("n", "double", "rescale"))
def r2d2_loss(
    q_values: jax.Array,
    target_q_values: jax.Array,
    actions: jax.Array,
    rewards: jax.Array,
    discounts: jax.Array,
    *,
    valid: jax.Array | None = None,
    n: int = 5,
    double: bool = True,
    rescale: bool = True,
) -> QLoss:
    """n-step double Q-learning on rescaled values (Kapturowski et al. 2019, "Recurrent Experience Replay").

    Args:
        q_values: `[T + 1, B, actions]`, from the online network.
        target_q_values: `[T + 1, B, actions]`, from the target network.
        actions: `[T, B]` integers, the index of each action taken.
        rewards: `[T, B]`.
        discounts: `[T, B]`, 0 on termination.
        valid: `[T, B]`, false for resets and padding.
        n: the most rewards in a target.
        double: whether the online network chooses the action to bootstrap from (van Hasselt et al. 2016).
        rescale: whether Q-values are on the scale of `rescale_value`.

    Returns:
        The loss, the errors and the targets, each `[T, B]`.
    """
    chex.assert_rank(q_values, 3)
    chex.assert_equal_shape([q_values, target_q_values])
    chex.assert_type(actions, int)
    valid = _check(q_values[..., 0], valid, actions, rewards, discounts)
    best_actions = (q_values if double else target_q_values).argmax(-1)
    values = select(target_q_values, best_actions)
    targets = n_step_returns(unscale_value(values) if rescale else values, rewards, discounts, n=n, valid=valid)
    targets = jax.lax.stop_gradient(rescale_value(targets) if rescale else targets)
    errors = jnp.where(valid, targets - select(q_values[:-1], actions), 0.0)
    return QLoss(0.5 * errors**2, errors, targets)


@jax.jit
def sequence_priorities(errors: jax.Array, *, valid: jax.Array | None = None, max_weight: float = 0.9) -> jax.Array:
    """A mixture of each sequence's largest and mean absolute error (Kapturowski et al. 2019).

    Args:
        errors: `[T, B]` temporal-difference errors.
        valid: `[T, B]`, false for resets and padding.
        max_weight: the weight of the largest error. The mean gets the rest.

    Returns:
        `[B]` priorities.
    """
    valid = _check(None, valid, errors)
    sizes = jnp.where(valid, jnp.abs(errors), 0.0)
    return max_weight * sizes.max(0) + (1 - max_weight) * sizes.sum(0) / jnp.maximum(valid.sum(0), 1)
