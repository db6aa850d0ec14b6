"""Acting inside the compiled loop: the unroll of a device's envs, with their scores and their faults."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from oribi.agents import Agent, Context
from oribi.envs.backends.jax.keys import quick_key
from oribi.envs.backends.jax.stepping import EnvsState, Stepper
from oribi.envs.spaces.actions import ActionDecoder
from oribi.networks.built_model import BuiltModel
from oribi.runtime.acting.act import ActorState, Behaviour, Extras, choose_actions
from oribi.runtime.acting.unroll import UnrollState, unroll
from oribi.runtime.monitoring.progress import Clock
from oribi.runtime.steering import traced_agent
from oribi.steps import Array, TimeStep, Trajectory
from oribi.trees import Tree


class Playing(NamedTuple):
    """Arrays `[N, ...]`."""

    unroll: UnrollState
    env_position: Array
    game: Array  # [N, 2]: the score and the length so far
    fault: Array  # [N, 2]: the number of the first thing that went wrong, from 1, and the env's step then


def act_by_env(
    agent: Agent, model: BuiltModel, behaviour: Behaviour, state: ActorState, step: TimeStep
) -> tuple[Array, Extras, ActorState]:
    """`act` with a key for each env, so that no action depends on which envs share a device."""
    prediction, memory = model.step(behaviour.params, step, state.memory)
    agent, clock = traced_agent(agent, behaviour.clock), behaviour.clock

    def act_alone(row: Array, key_data: Array) -> Tree:
        key, next_key = jax.random.split(quick_key(key_data))
        context = Context(clock.steps, clock.progress, key, behaviour.env_position[row])
        chosen = choose_actions(agent, prediction[row], context, (1, step.previous_action.shape[1]))
        return *jax.tree.map(lambda x: x[0], chosen), jax.random.key_data(next_key)

    action, extras, keys = jax.vmap(act_alone)(jnp.arange(len(state.key))[:, None], state.key)
    return action, extras, ActorState(memory, keys)


class Acting:
    """Pure functions of `Playing`."""

    def __init__(self, agent: Agent, model: BuiltModel, stepper: Stepper, unroll_length: int) -> None:
        self._model, self._stepper, self._decoder = model, stepper, ActionDecoder(model.spec)
        self._unroll_length = unroll_length
        act = functools.partial(act_by_env, agent, model)
        self._unroll = functools.partial(unroll, act, self._step_envs, self._decoder, unroll_length)

    def start(self, env_keys: Array, actor_keys: Array, env_position: Array) -> Playing:
        """New envs."""
        envs, step = self._stepper.start(env_keys)
        actor, rows = ActorState(self._model.blank_memory(len(env_keys)), actor_keys), (len(env_keys), 2)
        return Playing(UnrollState(envs, step, actor), env_position, jnp.zeros(rows), jnp.zeros(rows, jnp.int32))

    def collect(self, playing: Playing, params: Tree, clock: Clock) -> tuple[Playing, Trajectory, Array]:
        """The next unroll, and its values of `info_keys` as `[T, N, keys]`. Any fault in it is noted."""
        envs = playing.unroll.envs
        start = playing.unroll._replace(envs=(envs, jnp.zeros((self._unroll_length, *envs.info_sums.shape)), 0))
        trajectory, after = self._unroll(Behaviour(params, clock, playing.env_position), start)
        envs, info, _ = after.envs
        wrong = jnp.stack(list(self._faults(trajectory.steps).values()), axis=-1).swapaxes(0, 1)  # [N, T + 1, causes]
        time, cause = jnp.divmod(wrong.reshape(len(wrong), -1).argmax(1), wrong.shape[2])
        is_first = wrong.any((1, 2)) & (playing.fault[:, 0] == 0)
        fault = jnp.stack([cause + 1, playing.unroll.envs.steps + time], axis=1)
        fault = jnp.where(is_first[:, None], fault, playing.fault)
        return playing._replace(unroll=after._replace(envs=envs), fault=fault), trajectory, info

    def score(self, playing: Playing, trajectory: Trajectory) -> tuple[Playing, Array]:
        """Also returns `[T, N, 2]`: the score and length of each game where it ends, and zeros elsewhere."""

        def advance(game: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            reward, valid, ends = step
            game += jnp.where(valid[:, None], jnp.stack([reward, jnp.ones_like(reward)], axis=1), 0.0)
            return jnp.where((ends & valid)[:, None], 0.0, game), jnp.where((ends & valid)[:, None], game, 0.0)

        steps = trajectory.steps
        game, ended = jax.lax.scan(advance, playing.game, (steps.reward[1:], trajectory.valid, steps.game_over[1:]))
        return playing._replace(game=game), ended

    def describe_fault(self, number: int) -> str:
        """What a number in `Playing.fault` stands for."""
        return list(self._faults(self._model.spec.blank_step(1, 1)))[number - 1]

    def _step_envs(
        self, state: tuple[EnvsState, Array, Array], previous: TimeStep, actions: Tree
    ) -> tuple[tuple[EnvsState, Array, Array], TimeStep]:
        """Steps the envs, and moves their `info` to its time in the unroll."""
        envs, info, time = state
        envs, step = self._stepper.step(envs, previous, actions)
        cleared = envs._replace(info_sums=jnp.zeros_like(envs.info_sums))
        return (cleared, info.at[time].set(envs.info_sums), time + 1), step

    def _faults(self, steps: TimeStep) -> dict[str, Array]:
        """A bad action comes first, since it may be the cause of the others."""
        return self._decoder.faults(steps.previous_action) | self._stepper.faults(steps)
