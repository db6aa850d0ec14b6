"""The policy-gradient losses of IMPALA, A3C and PPO."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from oribi.agents.losses.returns import Returns, check_shapes, gae, vtrace


class ActorCriticLoss(NamedTuple):
    """An actor-critic's loss and its terms, each `[T, B]`."""

    total: jax.Array  # policy + value_weight * value - entropy_weight * entropy
    policy: jax.Array
    value: jax.Array  # half the squared error
    entropy: jax.Array
    targets: jax.Array
    advantages: jax.Array  # before advantage_shift and advantage_scale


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
    clip: float | None = None,
) -> ActorCriticLoss:
    """The actor-critic loss on V-trace targets and advantages (Espeholt et al. 2018, "IMPALA").

    Args:
        log_probs: `[T, B]`, the logarithm of the learner's probability of each action.
        actor_log_probs: `[T, B]`, the logarithm of the actor's probability of each action.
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
        clip: as in PPO, an action's policy gradient stops once its ratio is this far from 1, on its advantage's side.

    Returns:
        The terms of the loss, each `[T, B]`.
    """
    valid = check_shapes(values, valid, log_probs, actor_log_probs, entropies, rewards, discounts)
    traces = {"lambda_": lambda_, "rho_bar": rho_bar, "c_bar": c_bar, "advantage_lambda": advantage_lambda}
    returns = vtrace(values, rewards, discounts, log_probs - actor_log_probs, valid=valid, **traces)
    # The shift is a baseline, and stays free of bias only under the same importance weight as the advantage.
    ratios = jax.lax.stop_gradient(jnp.exp(log_probs - actor_log_probs))
    gains = returns.advantages - jnp.minimum(rho_bar, ratios) * advantage_shift
    if clip is not None:
        gains = jnp.where(jnp.where(gains > 0, ratios - 1, 1 - ratios) > clip, 0.0, gains)
    policy = -log_probs * gains * advantage_scale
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
    valid = check_shapes(values, valid, log_probs, entropies, rewards, discounts)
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
        old_log_probs: `[T, B]`, the log probabilities under the policy that the clip is centred on.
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
    valid = check_shapes(None, valid, log_probs, old_log_probs, entropies, values, targets, advantages)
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
