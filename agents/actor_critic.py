"""The base class of IMPALA, A3C and PPO: their shared settings, metrics and advantage normalisation."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from oribi.agents.agent import Agent, Loss
from oribi.agents.losses import ActorCriticLoss
from oribi.settings import Fraction, NonNegative
from oribi.types import Tree

_MOMENT_DECAY = 0.8  # the share of the running moments that each update keeps


class ActorCritic(Agent):
    """An agent that learns a policy and a value function.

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
    """Lambda of V-trace or GAE (gae_lambda). 1 gives n-step returns."""
    normalize_advantages: bool = True
    """Standardise advantages by their moments over recent batches."""

    def initial_state(self, params: Tree) -> Tree:
        return {"advantage": jnp.zeros(()), "advantage_square": jnp.ones(())}

    def next_state(self, state: Tree, params: Tree, metrics: dict[str, jax.Array], updates: jax.Array) -> Tree:
        # The first few updates take a plain mean, so that the initial moments are soon forgotten.
        decay = jnp.minimum(_MOMENT_DECAY, 1 - 1 / updates)
        decays = {name: decay for name, x in state.items() if name in metrics and getattr(x, "shape", None) == ()}
        if "advantage_square" in decays:
            # Advantages that are all 0, as before a first reward, say nothing of the size that later ones will have.
            decay = jnp.where(metrics["advantage_square"] == 0, 1.0, decay)
            decays |= dict.fromkeys(decays.keys() & {"advantage", "advantage_square"}, decay)
        return state | {name: decay * state[name] + (1 - decay) * metrics[name] for name, decay in decays.items()}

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


@dataclasses.dataclass(frozen=True)
class _SummarizedLoss(Loss):
    """An actor-critic's `Loss`. Its metrics feed the agent's state, so `dataclasses.replace` only ever adds to them."""

    earlier_metrics: dict[str, jax.Array] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "metrics", self.earlier_metrics | self.metrics)
        object.__setattr__(self, "earlier_metrics", self.metrics)


def ratios_and_kl(log_probs: jax.Array, other_log_probs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each action's probability ratio, and a term whose mean over the other policy's actions is KL(other || this)."""
    log_ratios = jnp.minimum(log_probs - other_log_probs, 20.0)
    ratios = jnp.exp(log_ratios)
    return ratios, ratios - 1 - log_ratios
