"""Small envs written in JAX."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import oribi

LINE = spaces.Box(-np.inf, np.inf, (3,))


def walk(action_space=None, max_steps=7, poison=None, masked=False, **options):
    """A noisy walk that ends beyond 1.5. It shows its place, its time and the noise of its start."""

    def show(state):
        return jnp.stack([state["place"], state["time"], state["start"]])

    def info(state):
        return {"place": state["place"]} | ({"action_mask": jnp.arange(3) != state["time"] % 3} if masked else {})

    def reset(key):
        state = {"place": 0.0, "time": 0, "start": jax.random.normal(key)}
        return state, show(state), info(state)

    def step(key, state, action):
        place = state["place"] + 0.3 * jnp.sum(action) + 0.5 * jax.random.normal(key)
        state = state | {"place": place, "time": state["time"] + 1}
        reward = (
            jnp.where(info(state | {"time": state["time"] - 1}).get("action_mask", jnp.ones(3))[action], place, -1e3)
            if masked
            else place
        )
        observation = show(state) if poison is None else jnp.where(poison(state), jnp.nan, show(state))
        return state, observation, reward, jnp.abs(place) > 1.5, info(state)

    return oribi.JaxEnv(reset, step, LINE, action_space or spaces.Discrete(3), max_steps, **options)


WALK = walk()


def cue():
    """The first observation says which action the fourth step pays for."""

    def reset(key):
        wanted = jax.random.bernoulli(key).astype(int)
        return (wanted, 0), jnp.array([2.0 * wanted - 1, 0, 0])

    def step(key, state, action):
        wanted, time = state[0], state[1] + 1
        return (wanted, time), jnp.array([0, time / 4, time == 3]), (time == 4) * (action == wanted), time == 4

    return oribi.JaxEnv(reset, step, LINE, spaces.Discrete(2))


@dataclasses.dataclass(frozen=True)
class Params:
    max_steps_in_episode: int = 4
    fatal_step: int = 100


class OldGymnax:
    """It follows gymnax 0.0.9, which folds the time limit into `done`. It shows the share of that which has passed."""

    default_params = Params()

    def reset_env(self, key, params):
        return jnp.zeros(1), jnp.int32(0)

    def step_env(self, key, time, action, params):
        done = (time + 1 == params.fatal_step) | (time + 1 >= params.max_steps_in_episode)
        return jnp.ones(1) * (time + 1) / params.max_steps_in_episode, time + 1, 1.0, done, {}

    def observation_space(self, params):
        return spaces.Box(0, 1, (1,))

    def action_space(self, params):
        return spaces.Discrete(2)


class NewGymnax(OldGymnax):
    """It follows gymnax 1, which leaves the limit to `is_truncated`."""

    def step_env(self, key, time, action, params):
        observation, time, reward, _, info = super().step_env(key, time, action, params)
        return observation, time, reward, time == params.fatal_step, info

    def is_truncated(self, time, params):
        return time >= params.max_steps_in_episode
