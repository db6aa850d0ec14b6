"""Which API an object follows."""

from collections.abc import Sequence
from typing import Any

import gymnasium

from oribi.envs.adapters.adapter import Adapter, Place
from oribi.envs.adapters.deepmind import DeepMindEnv
from oribi.envs.adapters.players import PlayersAdapter
from oribi.envs.adapters.single import SingleAdapter
from oribi.envs.adapters.vector import VectorAdapter
from oribi.envs.backends.jax.env import JaxEnv
from oribi.envs.backends.jax.suites import suite_of
from oribi.envs.introspection import class_names
from oribi.envs.vector.standard import is_vector_env
from oribi.envs.wrappers import Wrapper, is_vector_wrapper, wrap_one
from oribi.errors import OribiError

_OTHER_APIS = {
    "pettingzoo.AECEnv": (
        "its players take turns, on PettingZoo's AEC API, and Oribi needs all to act at once. Use the game's "
        "parallel_env if it has one, or make it a single env that plays the opponents itself."
    ),
    "ray.MultiAgentEnv": "it has several players, on RLlib's API. Give it PettingZoo's parallel API.",
    "stable_baselines3.VecEnv": "it is a VecEnv of Stable-Baselines3. Give one of its envs, or a gymnasium VectorEnv.",
}


def refuse_other_apis(env: Any, subject: str = "") -> None:
    """Raises for an object on an API that Oribi cannot train on. The message begins with `subject`."""
    kinds = class_names(env)
    for kind, reason in _OTHER_APIS.items():
        if kind in kinds:
            raise OribiError(subject + reason)


def adapt(env: Any, wrappers: Sequence[Wrapper], place: Place) -> Adapter:
    """The object under its wrappers, with the adapter that suits it."""
    refuse_other_apis(env)
    if isinstance(env, JaxEnv) or suite_of(env[0] if isinstance(env, tuple) and env else env):
        raise OribiError("it makes an env that is written in JAX. Set backend='jax'.")
    if is_vector_env(env):
        return VectorAdapter(env, place, wrappers)
    if hasattr(env, "possible_agents") or "pettingzoo.ParallelEnv" in class_names(env):
        if callable(getattr(env, "observation_space", None)):
            return PlayersAdapter(wrap_one(env, wrappers), place)
        if isinstance(env.possible_agents, Sequence) and len(env.possible_agents) > 1 and _has_no_spaces(env):
            raise OribiError("it has several players, but not PettingZoo's parallel API, which Oribi needs for them.")
    if hasattr(env, "observation_spec") and not hasattr(env, "observation_space"):
        env = DeepMindEnv(env)
    for position, wrapper in enumerate(wrappers):
        if is_vector_wrapper(wrapper):
            inner = wrap_one(env, wrappers[:position])
            return VectorAdapter(gymnasium.vector.SyncVectorEnv([lambda: inner]), place, wrappers[position:])  # noqa: B023
    return SingleAdapter(wrap_one(env, wrappers), place)


def _has_no_spaces(env: Any) -> bool:
    """A single env may list agents too, and control them all with one action."""
    return not hasattr(getattr(env, "action_space", None), "sample")
