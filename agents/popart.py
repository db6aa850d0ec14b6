"""PopArt (Hessel et al. 2019): a value for each task, learned on a scale of its own.

The running moments of each task's targets set that scale. Whenever they move, the value's layer is changed to undo
their effect on its outputs. Both are parts of the agent's own.
"""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from oribi.agents.actor_critic import PredictionLoss, with_metrics
from oribi.agents.agent import Batch, Loss
from oribi.errors import OribiError
from oribi.networks import Model, Prediction
from oribi.networks.model import Module
from oribi.types import Tree

_LEAST_STEP = 0.01  # the share of the moments that each update replaces. The first updates take a plain mean.
_LEAST_DEVIATION = 1e-5
_LEAST_SHARE_OF_MEAN = 0.01  # Targets that are all alike would otherwise leave a deviation of rounding errors.


def own_parts(model: Model) -> dict[str, Any]:
    """The value's layer, which starts at zero so that the first targets have the size of the rewards."""
    tasks = model.spaces.num_tasks
    layer = Module(nn.Dense(tasks, kernel_init=nn.initializers.zeros), model.example.value_features)
    moments = {"updates": [0.0] * tasks, "mean": [0.0] * tasks, "deviation": [1.0] * tasks}
    return {"task_values": layer, "task_moments": {name: jnp.array(values) for name, values in moments.items()}}


def values_and_deviations(prediction: Prediction) -> tuple[jax.Array, jax.Array]:
    """Each step's value in units of its task's deviation, and that deviation."""
    if "task_moments" not in prediction.parts:
        raise OribiError("popart needs parts of its own. Add your parts to those of super().own_parts(model).")
    moments = jax.lax.stop_gradient(prediction.parts["task_moments"])
    by_task = prediction.parts["task_values"](prediction.value_features)
    normalized = by_task.sum(-1, where=jax.nn.one_hot(prediction.task, by_task.shape[-1], dtype=bool))
    deviations = moments["deviation"][prediction.task]
    return normalized + moments["mean"][prediction.task] / deviations, deviations


def normalized_loss(inner: PredictionLoss, prediction: Prediction, batch: Batch) -> Loss:
    """The inner loss in units of each task's deviation. The values and targets that it reports are sums of rewards.

    V-trace is linear, so its targets and advantages come out in the units of the values and rewards that it gets.
    """
    values, deviations = values_and_deviations(prediction)
    deviations = deviations[:-1]
    normalized = dataclasses.replace(batch, rewards=batch.rewards / deviations)
    loss = inner(dataclasses.replace(prediction, value=values), normalized)
    assert loss.targets is not None
    targets, task = loss.targets * deviations, jnp.where(batch.valid, prediction.task[:-1], -1)
    metrics = target_metrics(targets, task, len(prediction.parts["task_moments"]["mean"]))
    return with_metrics(dataclasses.replace(loss, values=values[:-1] * deviations, targets=targets), metrics)


def target_metrics(targets: jax.Array, task: jax.Array, num_tasks: int) -> dict[str, jax.Array]:
    """Arrays from whose means `next_params` works out each task's moments."""
    powers = {power: targets**power for power in range(3)}
    return {
        f"_task_{number}_power_{power}": jnp.where(task == number, powers[power], 0.0)
        for number in range(num_tasks)
        for power in powers
    }


def next_params(params: Tree, metrics: dict[str, jax.Array]) -> Tree:
    """The parameters with the moments moved toward those of the last minibatch, and the same values as before."""
    if "_task_0_power_0" not in metrics:
        raise OribiError("popart needs the metrics of Impala.loss. Return those of super().loss(...) with your own.")
    old, layer = params["parts"]["task_moments"], params["parts"]["task_values"]
    tasks = range(len(old["mean"]))
    share, total, squares = (jnp.stack([metrics[f"_task_{n}_power_{power}"] for n in tasks]) for power in range(3))
    # Until its first reward a task's targets are all 0, which says nothing of their size, so its deviation stays 1.
    seen = jnp.where(old["updates"] > 0, share, squares) > 0
    batch_mean, batch_square = (x / jnp.where(seen, share, 1) for x in (total, squares))
    updates = old["updates"] + seen
    step = jnp.where(seen, jnp.maximum(_LEAST_STEP, 1 / jnp.maximum(updates, 1)), 0.0)

    shift = batch_mean - old["mean"]
    variance = (1 - step) * (old["deviation"] ** 2 + step * shift**2) + step * (batch_square - batch_mean**2)
    mean = old["mean"] + step * shift
    least = jnp.maximum(_LEAST_DEVIATION, _LEAST_SHARE_OF_MEAN * jnp.abs(mean))
    deviation = jnp.sqrt(jnp.maximum(variance, least**2))
    # Before its first update a task's scale was arbitrary, so what was learned on it is not worth preserving.
    factor = jnp.where(old["updates"] > 0, old["deviation"] / deviation, 1.0)
    offset = jnp.where(old["updates"] > 0, (old["mean"] - mean) / deviation, 0.0)
    changed = {
        "task_values": {"kernel": layer["kernel"] * factor[None], "bias": layer["bias"] * factor + offset},
        "task_moments": {"updates": updates, "mean": mean, "deviation": deviation},
    }
    return params | {"parts": params["parts"] | changed}
