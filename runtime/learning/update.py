"""One step of the optimiser, as a pure function."""

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from oribi.agents import Agent, Context
from oribi.networks.built_model import BuiltModel
from oribi.runtime.learning.gradient import Gradient
from oribi.runtime.learning.metrics import COUNT, FINITE, Metrics
from oribi.runtime.learning.state import LearnerState


def apply_gradient(
    agent: Agent, model: BuiltModel, state: LearnerState, gradient: Gradient, context: Context
) -> tuple[LearnerState, Metrics]:
    """The state after the update. It stays as it was if no transition was valid, or the result is not finite."""
    weights = state.params["weights"]
    changes, optimizer = agent.make_optimizer(context).update(gradient.weights, state.optimizer, weights)
    params = state.params | {"weights": model.constrain(optax.apply_updates(weights, changes))}
    updates = state.updates + 1
    agent_state = agent.next_state(state.agent, params, gradient.metrics, updates)
    proposed = state._replace(params=params, agent=agent_state, updates=updates, optimizer=optimizer)

    # On one long vector, because a reduction for each leaf takes seconds to compile.
    changed, _ = ravel_pytree((params["weights"], agent_state, optimizer, gradient.metrics["loss"]))
    finite = jnp.isfinite(changed).all()
    proposed = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), proposed, state)
    state = jax.lax.cond(finite & (gradient.transitions > 0), lambda: proposed, lambda: state)

    flat_gradient, _ = ravel_pytree(gradient.weights)
    own = {"gradient_norm": jnp.linalg.norm(flat_gradient), FINITE: finite, COUNT: gradient.transitions}
    return state, Metrics.stack(gradient.metrics | own)
