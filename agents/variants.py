"""The variants of IMPALA that its settings switch on: LASER, PopArt and leaning.

A variant is a class of hooks. Each hook is named after a method of the agent, takes that method's result so far and
the arguments that it needs, and returns the changed result. `WithVariants`, the base class of `Impala`, passes
each result through the variants that are on. So they combine freely, and a subclass gets them through `super()`.
"""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from oribi.agents.actor_critic import ActorCritic
from oribi.agents.agent import REWARD_SQUARE, Batch, Context, Loss, Replay, mask_name, required_extra
from oribi.errors import OribiError
from oribi.networks.model import Model, Module, Prediction
from oribi.types import Tree

if TYPE_CHECKING:
    from oribi.agents.impala import Impala

_Arrays = dict[str, jax.Array]


class WithVariants(ActorCritic):
    """An actor-critic whose methods pass their results through the hooks of its variants."""

    def replay(self) -> Replay | None:
        return self._through_variants("replay", super().replay())

    def own_parts(self, model: Model) -> dict[str, Any]:
        return self._through_variants("own_parts", super().own_parts(model), model)

    def part_optimizers(self, context: Context) -> dict[str, optax.GradientTransformation]:
        return self._through_variants("part_optimizers", super().part_optimizers(context))

    def act(self, prediction: Prediction, context: Context) -> tuple[jax.Array, _Arrays]:
        return self._through_variants("act", super().act(prediction, context), prediction)

    def learned_value(self, prediction: Prediction, action: jax.Array) -> jax.Array:
        return self._through_variants("learned_value", super().learned_value(prediction, action), prediction)

    def initial_state(self, params: Tree) -> Tree:
        return self._through_variants("initial_state", super().initial_state(params))

    def next_state(self, state: Tree, params: Tree, metrics: _Arrays, updates: jax.Array) -> Tree:
        return self._through_variants("next_state", super().next_state(state, params, metrics, updates), state, metrics)

    def next_params(self, params: Tree, metrics: _Arrays, updates: jax.Array) -> Tree:
        return self._through_variants("next_params", super().next_params(params, metrics, updates), metrics)

    def _before_loss(self, prediction: Prediction, batch: Batch) -> tuple[Prediction, Batch]:
        """The prediction and the batch that the loss is computed from."""
        return self._through_variants("before_loss", (prediction, batch))

    def _after_loss(
        self, loss: Loss, model: Model, prediction: Prediction, state: Tree, batch: Batch, context: Context
    ) -> Loss:
        """The loss that the learner gets. `prediction` and `batch` are as `_before_loss` left them."""
        return self._through_variants("after_loss", loss, _LossInputs(model, prediction, state, batch, context))

    def _through_variants(self, hook: str, result: Any, *arguments: Any) -> Any:
        for kind in (_Laser, _PopArt, _Leaning):
            variant = kind(cast("Impala", self))
            # The hook is looked for first, because a float setting that `own_parts` or `initial_state` reads is fixed.
            if hasattr(variant, hook) and variant.is_on:
                result = getattr(variant, hook)(result, *arguments)
        return result


class _LossInputs(NamedTuple):
    """The arguments of a loss, for the hooks that come after it."""

    model: Model
    prediction: Prediction
    state: Tree
    batch: Batch
    context: Context


@dataclasses.dataclass(frozen=True)
class _Laser:
    """LASER (Schmitt et al. 2020, "Off-Policy Actor-Critic with Shared Experience Replay").

    Each batch mixes fresh and replayed unrolls. A step is trusted while the policy is close to the one whose value
    V-trace learns. Any other step has no loss, and a trace stops there and bootstraps from its value.
    """

    agent: "Impala"

    @property
    def is_on(self) -> bool:
        return self.agent.replay_fraction is not None

    def replay(self, _: None) -> Replay:
        sizes = {"capacity": self.agent.replay_capacity, "min_size": 0, "period": self.agent.unroll_length}
        return Replay(fraction=self.agent.replay_fraction, **sizes)

    def act(self, chosen: tuple[jax.Array, _Arrays], prediction: Prediction) -> tuple[jax.Array, _Arrays]:
        """Records the behaviour policy's whole distribution, which the trust region needs."""
        action, extras = chosen
        return action, extras | {"outputs": prediction.outputs}

    def before_loss(self, inputs: tuple[Prediction, Batch]) -> tuple[Prediction, Batch]:
        """Marks the steps outside the trust region as not valid."""
        prediction, batch = inputs
        policy = prediction[:-1].policy
        behaviour = dataclasses.replace(prediction[:-1], outputs=required_extra(batch, "outputs", "act")).policy
        trusted = policy.kl(policy.implied_by(behaviour, self.agent.rho_bar)) < self.agent.trust_region
        return prediction, dataclasses.replace(batch, valid=batch.valid & trusted)

    def after_loss(self, loss: Loss, inputs: _LossInputs) -> Loss:
        """Limits the means of the loss's terms to the trusted steps, since they are 0 at the others."""
        trusted = inputs.batch.valid
        names = "loss", "policy_loss", "value_loss", "entropy", "advantage", "advantage_square"
        masks = {mask_name(name): trusted for name in names}
        return dataclasses.replace(loss, metrics=loss.metrics | {"trusted": trusted} | masks)


_TARGET_POWERS = "_popart/target_powers"  # a metric [T, B, 3, tasks]: each target to the powers 0, 1 and 2, by task
_MIN_STEP_SIZE = 0.01  # the share of the moments that each update replaces. The first updates take a plain mean.
_MIN_DEVIATION = 1e-5
_MIN_DEVIATION_OVER_MEAN = 0.01  # Targets that are all alike would otherwise leave a deviation of rounding errors.


class PopArtState(NamedTuple):
    """The running moments of each task's value targets, each `[tasks]`."""

    updates: jax.Array  # the updates that have moved them
    mean: jax.Array
    deviation: jax.Array


@dataclasses.dataclass(frozen=True)
class _PopArt:
    """PopArt (Hessel et al. 2019, "Multi-task Deep Reinforcement Learning with PopArt").

    A linear layer, the part "task_values", gives each task a value that is normalised by the moments of its targets.
    The `PopArtState` lies beside it, as the part "task_moments", because neither means anything without the other.
    So both reach actors, saved policies and `init_from` together.
    """

    agent: "Impala"

    @property
    def is_on(self) -> bool:
        return self.agent.popart

    def own_parts(self, parts: dict[str, Any], model: Model) -> dict[str, Any]:
        """Adds the moments and the layer, which starts at zero so that the first targets have the rewards' size."""
        tasks = model.spaces.num_tasks
        layer = Module(nn.Dense(tasks, kernel_init=nn.initializers.zeros), model.example.value_features)
        state = PopArtState(updates=jnp.zeros(tasks), mean=jnp.zeros(tasks), deviation=jnp.ones(tasks))
        return parts | {"task_values": layer, "task_moments": state._asdict()}

    def part_optimizers(self, optimizers: dict[str, Any]) -> dict[str, Any]:
        return optimizers | {"task_moments": optax.set_to_zero()}

    def learned_value(self, _: jax.Array, prediction: Prediction) -> jax.Array:
        return self._scaled_values(prediction) * self._deviations(prediction)

    def before_loss(self, inputs: tuple[Prediction, Batch]) -> tuple[Prediction, Batch]:
        """Puts values and rewards in units of their task's deviation. V-trace is linear, so its results follow."""
        prediction, batch = inputs
        prediction = dataclasses.replace(prediction, value=self._scaled_values(prediction))
        return prediction, dataclasses.replace(batch, rewards=batch.rewards / self._deviations(prediction[:-1]))

    def after_loss(self, loss: Loss, inputs: _LossInputs) -> Loss:
        """Turns the reported values and targets back into sums of rewards, and passes the targets' moments on."""
        assert loss.targets is not None
        prediction = inputs.prediction[:-1]
        values, targets = (x * self._deviations(prediction) for x in (prediction.value, loss.targets))
        task = jnp.where(inputs.batch.valid, prediction.task, -1)
        in_task = jax.nn.one_hot(task, inputs.model.spaces.num_tasks, dtype=bool)
        powers = jnp.stack([jnp.ones_like(targets), targets, targets**2], axis=-1)
        metrics = loss.metrics | {_TARGET_POWERS: jnp.where(in_task[:, :, None], powers[..., None], 0.0)}
        return dataclasses.replace(loss, metrics=metrics, values=values, targets=targets)

    def next_params(self, params: Tree, metrics: _Arrays) -> Tree:
        """Moves the moments toward those of the last minibatch, and leaves the unnormalised values as they were."""
        if _TARGET_POWERS not in metrics:
            raise OribiError(
                "popart needs the metrics of Impala.loss. Return those of super().loss(...) with your own."
            )
        parts = params["parts"]
        old = PopArtState(**parts["task_moments"])
        new = _adapt_moments(old, *metrics[_TARGET_POWERS])
        changed = {"task_values": _preserve_outputs(parts["task_values"], old, new), "task_moments": new._asdict()}
        return params | {"parts": parts | changed}

    def _state(self, prediction: Prediction) -> PopArtState:
        if "task_moments" not in prediction.parts:
            raise OribiError("popart needs parts of its own. Add your parts to those of super().own_parts(model).")
        return jax.lax.stop_gradient(PopArtState(**prediction.parts["task_moments"]))

    def _deviations(self, prediction: Prediction) -> jax.Array:
        return self._state(prediction).deviation[prediction.task]

    def _scaled_values(self, prediction: Prediction) -> jax.Array:
        """Each step's value, divided by its task's deviation."""
        state, task = self._state(prediction), prediction.task
        by_task = prediction.parts["task_values"](prediction.value_features)
        normalized = by_task.sum(-1, where=jax.nn.one_hot(task, by_task.shape[-1], dtype=bool))
        return normalized + state.mean[task] / state.deviation[task]


def _adapt_moments(old: PopArtState, share: jax.Array, total: jax.Array, squares: jax.Array) -> PopArtState:
    """ART: the moments after a minibatch, from the means over it of each task's targets to the powers 0, 1 and 2."""
    # Until its first reward a task's targets are all 0, which says nothing of their size, so its deviation stays 1.
    seen = jnp.where(old.updates > 0, share, squares) > 0
    batch_mean, batch_square = (x / jnp.where(seen, share, 1) for x in (total, squares))
    updates = old.updates + seen
    step = jnp.where(seen, jnp.maximum(_MIN_STEP_SIZE, 1 / jnp.maximum(updates, 1)), 0.0)

    shift = batch_mean - old.mean
    mean = old.mean + step * shift
    variance = (1 - step) * (old.deviation**2 + step * shift**2) + step * (batch_square - batch_mean**2)
    floor = jnp.maximum(_MIN_DEVIATION, _MIN_DEVIATION_OVER_MEAN * jnp.abs(mean))
    return PopArtState(updates, mean, jnp.sqrt(jnp.maximum(variance, floor**2)))


def _preserve_outputs(layer: _Arrays, old: PopArtState, new: PopArtState) -> _Arrays:
    """POP: the layer that gives the same unnormalised values under the new moments as `layer` did under the old."""
    # Before its first update a task's scale was arbitrary, so what was learned on it is not worth preserving.
    factor = jnp.where(old.updates > 0, old.deviation / new.deviation, 1.0)
    offset = jnp.where(old.updates > 0, (old.mean - new.mean) / new.deviation, 0.0)
    return {"kernel": layer["kernel"] * factor[None], "bias": layer["bias"] * factor + offset}


_FAVOURED_LOGIT = 3.0  # The favoured action is then 20 times as likely as any other.


@dataclasses.dataclass(frozen=True)
class _Leaning:
    """A search for the first reward, which trains the policy to favour each discrete action in turn. It has no paper.

    With nothing to learn from, a policy ends up uniform. Its actions then cancel out, and it never finds a reward that
    takes holding one of them down. The policy itself leans, so the data stays on-policy, and learning starts from
    whichever lean was rewarded.
    """

    agent: "Impala"

    @property
    def is_on(self) -> bool:
        return self.agent.lean_steps is not None

    def initial_state(self, state: Tree) -> Tree:
        """Adds "rewarded", which is above 0 once any reward has been seen."""
        return state | {"rewarded": jnp.zeros(())}

    def next_state(self, state: Tree, old_state: Tree, metrics: _Arrays) -> Tree:
        return state | {"rewarded": jnp.maximum(old_state["rewarded"], metrics[REWARD_SQUARE] > 0)}

    def after_loss(self, loss: Loss, inputs: _LossInputs) -> Loss:
        """From `lean_steps` until the first reward, replaces the policy's terms with its divergence from the lean."""
        if inputs.model.spaces.continuous_size:
            return loss
        assert self.agent.lean_steps is not None
        turn = inputs.context.steps // self.agent.lean_steps - 1
        prediction = inputs.prediction[:-1]
        size = prediction.outputs.shape[-1]
        logits = _FAVOURED_LOGIT * jax.nn.one_hot(turn.astype(jnp.int32) % size, size)
        lean = dataclasses.replace(prediction, outputs=jnp.broadcast_to(logits, prediction.outputs.shape))
        divergence = lean.policy.kl(prediction.policy)

        leans = (turn >= 0) & (inputs.state["rewarded"] == 0)
        per_step = jnp.where(leans, divergence + self.agent.value_weight * loss.metrics["value_loss"], loss.per_step)
        policy_loss = jnp.where(leans, divergence, loss.metrics["policy_loss"])
        metrics = loss.metrics | {"policy_loss": policy_loss, "rewarded": inputs.batch.rewards != 0}
        return dataclasses.replace(loss, per_step=per_step, metrics=metrics)
