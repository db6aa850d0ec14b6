"""One step of the optimiser, as a pure function."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from oribi.agents import Agent, Context
from oribi.errors import OribiError
from oribi.networks.building.part import describe_shapes
from oribi.networks.built_model import BuiltModel
from oribi.runtime.learning.dormancy import dormant_units
from oribi.runtime.learning.gradient import Gradient
from oribi.runtime.learning.metrics import COUNT, FINITE, Metrics, for_the_agent
from oribi.runtime.learning.optimizers import Optimizers
from oribi.runtime.learning.state import LearnerState
from oribi.trees import Tree


def apply_gradient(
    agent: Agent, model: BuiltModel, state: LearnerState, gradient: Gradient, context: Context
) -> tuple[LearnerState, Metrics]:
    """The state after the update. It stays as it was if no transition was valid, or the result is not finite."""
    optimizers, states = Optimizers(agent, model, context), (state.optimizer, state.part_optimizers)
    trainable, states = optimizers.update(model.trainable(state.params), gradient.trainable, states)
    updates = state.updates + 1
    metrics = for_the_agent(gradient.metrics)
    params = agent.next_params(model.constrain(model.with_trainable(state.params, trainable)), metrics, updates)
    _check_unchanged_shapes(agent, "next_params", params, state.params)
    agent_state = agent.next_state(state.agent, params, metrics, updates)
    _check_unchanged_shapes(agent, "next_state", agent_state, state.agent)
    proposed = LearnerState(params, agent_state, state.rewards, updates, state.key, *states)

    # On one long vector, because a reduction for each leaf takes seconds to compile.
    changed, _ = ravel_pytree((model.trainable(params), agent_state, states, gradient.metrics["loss"]))
    finite = jnp.isfinite(changed).all()
    proposed = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), proposed, state)
    state = jax.lax.cond(finite & (gradient.transitions > 0), lambda: proposed, lambda: state)

    flat_gradient, _ = ravel_pytree(gradient.trainable)
    own = {"gradient_norm": jnp.linalg.norm(flat_gradient), FINITE: finite, COUNT: gradient.transitions}
    return state, Metrics.stack(dormant_units(gradient.trainable) | gradient.metrics | own)


def _check_unchanged_shapes(agent: Agent, method: str, new: Tree, old: Tree) -> None:
    if jax.tree.map(jnp.shape, new) != jax.tree.map(jnp.shape, old):
        found, needed = describe_shapes(new)[:300], describe_shapes(old)[:300]
        raise OribiError(f"{type(agent).__name__}.{method} returned {found}, but it must keep the shapes {needed}.")
