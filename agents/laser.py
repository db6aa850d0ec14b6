"""LASER's trust region (Schmitt et al. 2020, "Off-Policy Actor-Critic with Shared Experience Replay")."""

import dataclasses

from oribi.agents.actor_critic import PredictionLoss, with_metrics
from oribi.agents.agent import Batch, Loss, mask_name, required_extra
from oribi.networks import Prediction

_OVER_TRUSTED_STEPS = "loss", "policy_loss", "value_loss", "entropy", "advantage", "advantage_square"


def trusted_loss(
    inner: PredictionLoss, rho_bar: float, trust_region: float, prediction: Prediction, batch: Batch
) -> Loss:
    """The inner loss on the steps at which the policy is close to the one whose value V-trace learns.

    A trace stops at any other step, and bootstraps from its value.
    """
    policy = prediction[:-1].policy
    behaviour = dataclasses.replace(prediction[:-1], outputs=required_extra(batch, "outputs", "act")).policy
    trusted = policy.kl(policy.implied_by(behaviour, rho_bar)) < trust_region
    loss = inner(prediction, dataclasses.replace(batch, valid=batch.valid & trusted))
    return with_metrics(loss, {"trusted": trusted} | {mask_name(name): trusted for name in _OVER_TRUSTED_STEPS})
