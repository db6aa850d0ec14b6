"""A whole unroll as one pure function, for envs that JAX can trace."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from oribi.envs.spaces.actions import ActionDecoder
from oribi.runtime.acting.act import Act, ActorState, Behaviour, Extras
from oribi.steps import TimeStep, Trajectory
from oribi.trees import Tree


class UnrollState(NamedTuple):
    """Where one unroll ends and the next begins."""

    envs: Tree
    step: TimeStep
    actor: ActorState


def unroll(
    act: Act,
    step_envs: Callable[[Tree, TimeStep, Tree], tuple[Tree, TimeStep]],
    decoder: ActionDecoder,
    length: int,
    behaviour: Behaviour,
    start: UnrollState,
) -> tuple[Trajectory, UnrollState]:
    """Acts for `length` steps. Compiled code cannot raise, so the caller must check the actions and observations."""

    def advance(state: UnrollState, _: None) -> tuple[UnrollState, tuple[TimeStep, Extras]]:
        action, extras, actor = act(behaviour, state.actor, state.step)
        # A bad action would abort the process inside envpool. Decoding clips it, once NaN has been replaced.
        envs, step = step_envs(state.envs, state.step, decoder.decode(jnp.nan_to_num(action)))
        return UnrollState(envs, step._replace(previous_action=action), actor), (state.step, extras)

    end, (steps, extras) = jax.lax.scan(advance, start, length=length)
    steps = jax.tree.map(lambda earlier, last: jnp.concatenate([earlier, last[None]]), steps, end.step)
    return Trajectory(steps, extras, start.actor.memory), end
