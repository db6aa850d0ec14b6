"""What IMPALA, A3C and PPO share."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from oribi.agents.agent import Agent, Batch, Loss
from oribi.agents.losses import ActorCriticLoss
from oribi.networks import Prediction
from oribi.settings import Fraction, NonNegative
from oribi.types import Tree

_ADVANTAGE_MEMORY = 0.8  # the share of the running moments that each update keeps

PredictionLoss = Callable[[Prediction, Batch], Loss]  # from the network's prediction for all steps of a batch


@dataclasses.dataclass(frozen=True)
class _SummarizedLoss(Loss):
    """An actor-critic's `Loss`. Its metrics feed the agent's state, so `dataclasses.replace` only ever adds to them."""

    earlier_metrics: dict[str, jax.Array] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "metrics", self.earlier_metrics | self.metrics)
        object.__setattr__(self, "earlier_metrics", self.metrics)


class ActorCritic(Agent):
    """A policy and a value.

    Advantages are normalised by moments from earlier batches. No unroll's loss then depends on another's, so
    a batch can be split over devices and chunks in any way.

    A subclass may add entries to the state. A scalar that has the name of a metric follows that metric's running mean,
    as the advantages' moments do. `next_state` leaves any other entry as it is.
    """

    value_weight: NonNegative = 0.5
    """Weight of half the squared value error."""
    entropy_weight: NonNegative = 0.01
    """Weight of the entropy bonus."""
    trace_decay: Fraction = 0.95
    """Lambda of V-trace or GAE. 1 gives n-step returns."""
    normalize_advantages: bool = True
    """Standardise advantages by their moments over recent batches."""

    def initial_state(self, params: Tree) -> Tree:
        return {"advantage": jnp.zeros(()), "advantage_square": jnp.ones(())}

    def next_state(self, state: Tree, params: Tree, metrics: dict[str, jax.Array], updates: jax.Array) -> Tree:
        # The first few updates take a plain mean, so that the initial moments are soon forgotten.
        keep = jnp.minimum(_ADVANTAGE_MEMORY, 1 - 1 / updates)
        keeps = {name: keep for name, x in state.items() if name in metrics and getattr(x, "shape", None) == ()}
        if "advantage_square" in keeps:
            # Advantages that are all 0, as before a first reward, say nothing of the size that later ones will have.
            keep = jnp.where(metrics["advantage_square"] == 0, 1.0, keep)
            keeps |= dict.fromkeys(keeps.keys() & {"advantage", "advantage_square"}, keep)
        return state | {name: keep * state[name] + (1 - keep) * metrics[name] for name, keep in keeps.items()}

    def loss_options(self, state: Tree) -> dict[str, Any]:
        """The keywords that `impala_loss`, `a3c_loss` and `ppo_loss` have in common.

        Args:
            state: the agent's state, which holds the advantages' running moments.
        """
        options = {"value_weight": self.value_weight, "entropy_weight": self.entropy_weight}
        if not self.normalize_advantages:
            return options
        variance = jnp.maximum(state["advantage_square"] - state["advantage"] ** 2, 0.0)
        return options | {"advantage_shift": state["advantage"], "advantage_scale": jax.lax.rsqrt(variance + 1e-6)}

    def summarize(self, terms: ActorCriticLoss, values: jax.Array, **metrics: jax.Array) -> Loss:
        """A `Loss` with the usual metrics.

        Args:
            terms: what `impala_loss`, `a3c_loss` or `ppo_loss` returned.
            values: `[T, B]`, the values that were trained.
            **metrics: further arrays `[T, B]` whose means are reported.
        """
        metrics |= {"policy_loss": terms.policy, "value_loss": terms.value, "entropy": terms.entropy}
        metrics |= {"advantage": terms.advantages, "advantage_square": terms.advantages**2}
        return _SummarizedLoss(terms.total, metrics, values=values, targets=terms.targets)


def with_metrics(loss: Loss, metrics: dict[str, jax.Array]) -> Loss:
    """The loss with further metrics."""
    return dataclasses.replace(loss, metrics=loss.metrics | metrics)


def ratios_and_kl(log_probs: jax.Array, other_log_probs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each action's ratio of probabilities, and a term whose mean estimates the other policy's KL divergence."""
    log_ratios = jnp.minimum(log_probs - other_log_probs, 20.0)
    ratios = jnp.exp(log_ratios)
    return ratios, ratios - 1 - log_ratios
