"""Any vector env as one that resets on the step after an episode's end, which is Oribi's own convention."""

from typing import Any

from gymnasium.spaces import Text
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from oribi.envs.introspection import innermost, vector_core
from oribi.envs.vector.late_resets import LateResets
from oribi.envs.vector.layer import Layer
from oribi.envs.vector.pool_view import PoolView, is_pool
from oribi.errors import OribiError


def is_vector_env(env: Any) -> bool:
    """Whether it follows gymnasium's vector API, or is one of envpool's pools."""
    return is_pool(vector_core(env)) or hasattr(env, "single_observation_space")


def standardize(env: Any) -> Layer:
    """A view of it, which leaves the env itself as it is."""
    core = vector_core(env)
    if is_pool(core):
        return PoolView(env)
    for needed in ("num_envs", "single_action_space", "reset", "step"):
        if getattr(env, needed, None) is None:
            raise OribiError(f"the {type(env).__name__} has no `{needed}`, so it is not a whole vector env.")
    if hasattr(core, "recv") and getattr(core, "batch_size", env.num_envs) != env.num_envs:
        raise OribiError("it steps only some of its envs at a time. Make it without batch_size.")
    if isinstance(core, SyncVectorEnv) and len({id(innermost(each)) for each in core.envs}) < core.num_envs:
        raise OribiError("its envs are one and the same object. Make a new one in each of its functions.")
    if isinstance(core, AsyncVectorEnv) and core.shared_memory and _holds_text(core.single_observation_space):
        raise OribiError("gymnasium's shared memory garbles Text. Make the vector env with shared_memory=False.")
    view = _Seeded(env)
    mode = _autoreset_mode(env)
    return view if mode == AutoresetMode.NEXT_STEP else LateResets(view, env, mode)


def _holds_text(space: Any) -> bool:
    parts = getattr(space, "spaces", ())
    return isinstance(space, Text) or any(map(_holds_text, parts.values() if isinstance(parts, dict) else parts))


class _Seeded(Layer):
    """It takes a seed for each env, which only gymnasium's own vector envs are sure to."""

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if isinstance(seed, list) and not isinstance(vector_core(self.env), SyncVectorEnv | AsyncVectorEnv):
            seed = seed[0] // 2  # The others often count on from it, within int32.
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise OribiError("reset must return (observations, info).")
        return result


def _autoreset_mode(env: Any) -> AutoresetMode:
    """The attribute comes first, because gymnasium and ale-py write the mode into metadata that a class shares."""
    attribute = getattr(vector_core(env), "autoreset_mode", None)
    declared = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    mode = next((mode for mode in (attribute, declared) if mode is not None), AutoresetMode.NEXT_STEP)
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise OribiError(f"its autoreset_mode is {mode!r}. Use one of gymnasium.vector.AutoresetMode.") from None
