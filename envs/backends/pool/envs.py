"""envpool's envs, which step in C++ threads."""

import dataclasses
import sys
import warnings
from typing import Any

import numpy as np

from oribi.envs.backends.pool.registry import family_of, is_cheap
from oribi.envs.batched import BatchedEnv, EnvEvents, TracedEnvs
from oribi.envs.spaces.describe import BABYAI_MISSION_WORDS, MISSION_WORDS, describe_spaces, text_leaf
from oribi.envs.spaces.observations import encode_mask, encode_observation
from oribi.errors import OribiError, suggestion
from oribi.specs import Leaf, Spec
from oribi.steps import Array, TimeStep
from oribi.trees import Tree, leaves, map_tree

_FRAMES_PER_SECOND = {"atari": 15.0, "minigrid": 5.0, "toy_text": 5.0}
WITHOUT_VIDEO = "Leave out the video or, if gymnasium has this env too, set backend=gymnasium."
_SET_BY_ORIBI = {"num_envs": "num_envs", "batch_size": "num_envs", "num_threads": "workers", "seed": "seed"}


class PoolEnvs(BatchedEnv):
    """One pool, with an env for each index and seed in `seeds`."""

    def __init__(
        self, env_id: str, kwargs: dict[str, Any], seeds: dict[int, int], threads: int, info_keys: tuple[str, ...]
    ) -> None:
        self.num_envs, self.events = len(seeds), EnvEvents()
        self._name, self._indices, self._info_keys = env_id, list(seeds), info_keys
        self._family = family_of(env_id) or ""
        self._pool = _make_pool(env_id, kwargs, list(seeds.values()), min(threads, self.num_envs))
        if self._pool.config["max_num_players"] > 1:
            raise OribiError(f"{env_id} has several players, and Oribi trains single agents. Choose another env.")
        with warnings.catch_warnings(action="ignore"):  # envpool declares float32 bounds in float64.
            self._spaces = self._pool.observation_space, self._pool.action_space
        # Only a reset shows what `info` holds. The first call of reset() returns this one.
        self._unused_start = self._pool.reset()
        _, info = self._unused_start
        self._raw_dtypes = [np.asarray(array).dtype for array in leaves(self._unused_start)]
        for key in info_keys:
            if np.shape(info.get(key)) != (self.num_envs,):
                raise OribiError(f"The info of {env_id} has no number {key!r}.{suggestion(key, info)}")
        self.spec = self._describe(info)
        self.shifting_frames = self.spec.observation.frames if isinstance(self.spec.observation, Leaf) else 1
        self.frames_per_second = _FRAMES_PER_SECOND.get(self._family, self.frames_per_second)
        self._ended = np.zeros(self.num_envs, bool)
        self._steps_taken = 0

    def reset(self) -> TimeStep:
        observation, info = self._unused_start or self._pool.reset()
        self._unused_start = None
        self._ended = np.zeros(self.num_envs, bool)
        return self.spec.blank_step(self.num_envs)._replace(**self._encode(observation, info))

    def step(self, actions: Tree) -> TimeStep:
        observation, reward, terminated, truncated, info = self._pool.step(actions)
        self._steps_taken += 1
        # After a lost life nothing in envpool's output marks the reset, so it is told from the end before it.
        first, self._ended = self._ended, terminated | truncated
        game_over = self._ended
        if self._family == "atari":
            game_over = info["terminated"].astype(bool) | truncated
        for key in self._info_keys:
            self.events.info[key] += info[key][~first].tolist()
        if not np.isfinite(reward).all():
            raise self._fault(int(np.argmin(np.isfinite(reward))), "the reward is not finite.")
        return TimeStep(
            reward=reward.astype(np.float32, copy=False),
            first=first,
            terminated=terminated,
            truncated=truncated,
            game_over=game_over & ~first,
            previous_action=None,
            **self._encode(observation, info),
        )

    def render(self) -> np.ndarray:
        try:
            return self._pool.render()[0]
        except RuntimeError as error:
            raise OribiError(f"envpool cannot render {self._name}: {error}. {WITHOUT_VIDEO}") from None

    def close(self) -> None:
        self._pool = None  # Only dropping the pool stops its threads.

    def traced(self) -> TracedEnvs | None:
        if not self._can_be_traced():
            return None
        handle, _, _, pool_step = self._pool.xla()

        def step(handle: Array, previous: TimeStep, actions: Tree) -> tuple[Array, TimeStep]:
            handle, (observation, reward, terminated, truncated, _) = pool_step(handle, actions)
            return handle, TimeStep(
                observation=observation,
                reward=reward,
                first=previous.terminated | previous.truncated,
                terminated=terminated,
                truncated=truncated,
                game_over=terminated | truncated,
                action_mask=None,
                previous_action=None,
            )

        return TracedEnvs(handle, step)

    def _can_be_traced(self) -> bool:
        """envpool's XLA interface needs Linux, pays only for cheap envs, and leaves no room to encode anything."""
        leaf = self.spec.observation
        if sys.platform != "linux" or not is_cheap(self._name) or not isinstance(leaf, Leaf):
            return False
        has_offset = leaf.kind == "discrete" and leaf.low.any()
        needs_encoding = has_offset or self._raw_dtypes[0] != leaf.encoded_dtype
        needs_info = self.spec.mask_source or self._info_keys
        has_64_bits = any(dtype.itemsize > 4 for dtype in self._raw_dtypes)  # JAX would give those half the room.
        return not (needs_encoding or needs_info or has_64_bits)

    def _describe(self, info: dict[str, Any]) -> Spec:
        spec = describe_spaces(*self._spaces, info, frames=self._pool.config.get("stack_num", 1))
        observation, action = map_tree(_mend_bounds, (spec.observation, spec.action))
        if self._family == "minigrid":  # envpool declares its missions as arrays of bytes.
            words = BABYAI_MISSION_WORDS if self._name.startswith("BabyAI") else MISSION_WORDS
            observation["mission"] = text_leaf(words)
        return dataclasses.replace(spec, observation=observation, action=action)

    def _encode(self, observation: Tree, info: dict[str, Any]) -> dict[str, Any]:
        leading = (self.num_envs,)
        try:
            encoded = encode_observation(self.spec.observation, observation, leading)
        except OribiError:  # Look for the env that is at fault.
            for row in range(self.num_envs):
                try:
                    encode_observation(self.spec.observation, map_tree(lambda x, row=row: x[row], observation))
                except OribiError as error:
                    raise self._fault(row, str(error)) from None
            raise
        return {"observation": encoded, "action_mask": encode_mask(self.spec, observation, info, leading)}

    def _fault(self, row: int, cause: str) -> OribiError:
        return OribiError(f"{self._name} (env {self._indices[row]}, step {self._steps_taken}): {cause}")


def _mend_bounds(leaf: Leaf) -> Leaf:
    """envpool declares an unbounded float as lying between the smallest positive one and the largest."""
    if leaf.dtype.kind != "f" or (leaf.low != np.finfo(leaf.dtype).tiny).any():
        return leaf
    return dataclasses.replace(leaf, low=np.full(leaf.shape, -np.inf), high=np.full(leaf.shape, np.inf))


def _make_pool(env_id: str, kwargs: dict[str, Any], seeds: list[int], threads: int) -> Any:
    import envpool

    try:
        known = envpool.make_spec(env_id).config._fields
        for name in kwargs:
            if name in _SET_BY_ORIBI:
                raise OribiError(f"env_kwargs cannot set {name!r}. Use the setting {_SET_BY_ORIBI[name]}.")
            if name == "reward_clip":
                raise OribiError("Use the agent's clip_rewards instead of reward_clip, so that scores stay raw.")
            if name not in known and name != "from_pixels" and not name.startswith("render_"):
                raise OribiError(
                    f"envpool's {env_id} has no option {name!r}.{suggestion(name, known)} "
                    "For an option of gymnasium's version, set backend='gymnasium'."
                )
        return envpool.make_gymnasium(env_id, num_envs=len(seeds), num_threads=threads, seed=seeds, **kwargs)
    except (ImportError, TypeError, ValueError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise OribiError(f"envpool cannot make {env_id} with env_kwargs={kwargs}: {cause}") from None
