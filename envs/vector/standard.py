"""Any vector env as one that resets on the step after an episode's end, which is Oribi's own convention."""

from typing import Any

from gymnasium.spaces import Text
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from oribi.envs.introspection import class_names, innermost, vector_core
from oribi.envs.vector.late_resets import LateResets
from oribi.envs.vector.layer import Layer
from oribi.envs.vector.pool_view import PoolView, is_pool
from oribi.envs.vector.rows import as_one_info
from oribi.errors import OribiError

_MEMBERS = ("num_envs", "single_observation_space", "single_action_space", "reset", "step")
_UNIT_REWARDS = ("freeway", "ice_hockey", "pong", "robotank", "tennis")  # Atari games that clipping leaves as they are


def is_vector_env(env: Any) -> bool:
    """Whether it follows gymnasium's vector API or derives from its base class, or is one of envpool's pools."""
    is_derived = not class_names(env).isdisjoint(("gymnasium.VectorEnv", "gym.VectorEnv"))
    return is_derived or is_pool(vector_core(env)) or hasattr(env, "single_observation_space")


def standardize(env: Any) -> Layer:
    """A view of it, which leaves the env itself as it is."""
    core = vector_core(env)
    if is_pool(core):
        return PoolView(env)
    if missing := [name for name in _MEMBERS if getattr(env, name, None) is None]:
        raise OribiError(
            f"the vector env {type(env).__name__} has no {' and no '.join(missing)}, which gymnasium's vector API "
            "asks for. Add what is missing. If it was made from a PettingZoo game, as SuperSuit's are, give a "
            "function that makes the parallel env instead."
        )
    if "ale_py.AtariVectorEnv" in class_names(core):
        _refuse_altered_returns(getattr(core.spec, "kwargs", None))
    if hasattr(core, "recv") and getattr(core, "batch_size", env.num_envs) != env.num_envs:
        raise OribiError("it steps only some of its envs at a time. Make it without batch_size.")
    if isinstance(core, SyncVectorEnv) and len({id(innermost(each)) for each in core.envs}) < core.num_envs:
        raise OribiError("its envs are one and the same object. Make a new one in each of its functions.")
    if isinstance(core, AsyncVectorEnv) and core.shared_memory and _holds_text(core.single_observation_space):
        raise OribiError("gymnasium's shared memory garbles Text. Make the vector env with shared_memory=False.")
    view = _Seeded(env)
    mode = _autoreset_mode(env)
    return view if mode == AutoresetMode.NEXT_STEP else LateResets(view, env, mode)


def _refuse_altered_returns(options: dict[str, Any] | None) -> None:
    """`options` are those that `gymnasium.make_vec` notes. ale-py's class keeps no record of its own."""
    if options is None:
        return
    clips = options.get("reward_clipping", True) and options.get("game") not in _UNIT_REWARDS
    if clips or options.get("episodic_life"):
        raise OribiError(
            "it clips rewards or ends an episode at a lost life, so its returns would not be the game's scores. Make "
            "it with reward_clipping=False and episodic_life=False, and set the agent's clip_rewards. An envpool id, "
            "such as Breakout-v5, ends episodes at a lost life and still reports full games."
        )


def _holds_text(space: Any) -> bool:
    parts = getattr(space, "spaces", ())
    return isinstance(space, Text) or any(map(_holds_text, parts.values() if isinstance(parts, dict) else parts))


class _Seeded(Layer):
    """A layer that takes a seed for each env, as only gymnasium's own vector envs are sure to, and gives dict infos."""

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if isinstance(seed, list) and not isinstance(vector_core(self.env), SyncVectorEnv | AsyncVectorEnv):
            seed = seed[0] // 2  # The others often count on from it, within int32.
        result = super().reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise OribiError("reset must return (observations, info).")
        return result[0], as_one_info(result[1])

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        result = self.env.step(actions)
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise OribiError("step must return (observations, rewards, terminations, truncations, info).")
        observation, reward, terminated, truncated, info = result
        return observation, reward, terminated, truncated, as_one_info(info)


def _autoreset_mode(env: Any) -> AutoresetMode:
    """The attribute comes first, because gymnasium and ale-py write the mode into metadata that a class shares."""
    attribute = getattr(vector_core(env), "autoreset_mode", None)
    declared = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    mode = next((mode for mode in (attribute, declared) if mode is not None), AutoresetMode.NEXT_STEP)
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise OribiError(f"its autoreset_mode is {mode!r}. Use one of gymnasium.vector.AutoresetMode.") from None
