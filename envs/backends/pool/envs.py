"""envpool's envs, which step in C++ threads."""

import dataclasses
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from oribi.envs.backends.pool.registry import family_of
from oribi.envs.batched import BatchedEnv, EnvEvents
from oribi.envs.spaces.describe import BABYAI_MISSION_WORDS, MISSION_WORDS, describe_spaces, text_leaf
from oribi.envs.spaces.observations import encode_mask, encode_observation
from oribi.errors import OribiError, suggestion
from oribi.specs import Leaf
from oribi.steps import Array, TimeStep
from oribi.trees import Tree, leaves, map_tree

ATARI_PROTOCOLS: dict[str, dict[str, Any]] = {
    name: {"repeat_action_probability": sticky, "noop_max": noops, "episodic_life": lives, "full_action_space": full}
    for name, (sticky, noops, lives, full) in {
        "impala": (0.0, 30, True, False),
        "r2d2": (0.0, 30, False, True),
        "machado": (0.25, 1, False, True),
        "envpool": (0.0, 30, False, False),
    }.items()
}
_CHEAP_FAMILIES = ("classic_control", "toy_text", "minigrid")  # A second thread costs these more than it gains.
_FRAMES_PER_SECOND = {"atari": 15.0, "minigrid": 5.0, "toy_text": 5.0}
_RENDER_ONCE = (
    "import envpool, sys; e = envpool.make_gymnasium(sys.argv[1], render_mode='rgb_array'); e.reset(); e.render()"
)
_WITHOUT_VIDEO = "Leave out the video or, if gymnasium has this env too, set backend=gymnasium."
_SET_BY_ORIBI = {"num_envs": "num_envs", "batch_size": "num_envs", "num_threads": "workers", "seed": "seed"}


class PoolEnvs(BatchedEnv):
    def __init__(
        self, env_id: str, kwargs: dict[str, Any], seeds: dict[int, int], threads: int, info_keys: tuple[str, ...]
    ) -> None:
        self.num_envs, self.events = len(seeds), EnvEvents()
        self._name, self._indices, self._info_keys = env_id, list(seeds), info_keys
        self._family = family_of(env_id) or ""
        self.frames_per_second = _FRAMES_PER_SECOND.get(self._family, self.frames_per_second)
        threads = threads or 1
        self._pool = _make_pool(env_id, kwargs, list(seeds.values()), min(threads, self.num_envs))
        if self._pool.config["max_num_players"] > 1:
            raise OribiError(f"{env_id} has several players, and Oribi trains single agents. Choose another env.")
        with warnings.catch_warnings(action="ignore"):  # envpool declares float32 bounds in float64.
            spaces = self._pool.observation_space, self._pool.action_space
        self._unused_start = self._pool.reset()
        info = self._unused_start[1]
        self._raw_dtypes = [np.asarray(array).dtype for array in leaves(self._unused_start)]
        for key in info_keys:
            if np.shape(info.get(key)) != (self.num_envs,):
                raise OribiError(f"The info of {env_id} has no number {key!r}.{suggestion(key, info)}")
        self.spec = describe_spaces(*spaces, info, frames=self._pool.config.get("stack_num", 1))
        observation, action = map_tree(_mend_bounds, (self.spec.observation, self.spec.action))
        self.spec = dataclasses.replace(self.spec, observation=observation, action=action)
        if self._family == "minigrid":
            mission = text_leaf(BABYAI_MISSION_WORDS if env_id.startswith("BabyAI") else MISSION_WORDS)
            self.spec = dataclasses.replace(self.spec, observation=self.spec.observation | {"mission": mission})
        self._ended = np.zeros(self.num_envs, bool)
        self._steps_taken = 0

    def reset(self) -> TimeStep:
        (observation, info), self._unused_start = self._unused_start or self._pool.reset(), None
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
            raise OribiError(f"envpool cannot render {self._name}: {error}. {_WITHOUT_VIDEO}") from None

    def close(self) -> None:
        self._pool = None  # Only dropping the pool stops its threads.

    @property
    def traceable(self) -> bool:
        """Whether `traced_step` works here and pays: cheap envs with plain 32-bit arrays, on Linux."""
        leaf = self.spec.observation
        needs_no_encoding = isinstance(leaf, Leaf) and self._raw_dtypes[0] == leaf.encoded_dtype
        return (
            needs_no_encoding
            and not (self.spec.mask_source or self._info_keys or (leaf.kind == "discrete" and leaf.low.any()))
            and all(dtype.itemsize <= 4 for dtype in self._raw_dtypes)  # JAX would give 64-bit arrays half the room.
            and is_cheap(self._name)
            and sys.platform == "linux"
        )

    def traced_step(self) -> tuple[Array, Callable[[Array, TimeStep, Tree], tuple[Array, TimeStep]]]:
        """A handle, and `step` as a function of (handle, previous step, actions) that JAX can compile."""
        handle, _, _, pool_step = self._pool.xla()

        def step(handle: Array, previous: TimeStep, actions: Tree) -> tuple[Array, TimeStep]:
            handle, (observation, reward, terminated, truncated, _) = pool_step(handle, actions)
            first = previous.terminated | previous.truncated
            return handle, TimeStep(
                observation, reward, first, terminated, truncated, terminated | truncated, None, None
            )

        return handle, step

    def _encode(self, observation: Tree, info: dict[str, Any]) -> dict[str, Any]:
        leading = (self.num_envs,)
        try:
            encoded = encode_observation(self.spec.observation, observation, leading)
        except OribiError:
            for row in range(self.num_envs):
                try:
                    encode_observation(self.spec.observation, map_tree(lambda x, row=row: x[row], observation))
                except OribiError as error:
                    raise self._fault(row, str(error)) from None
            raise
        return {"observation": encoded, "action_mask": encode_mask(self.spec, observation, info, leading)}

    def _fault(self, row: int, cause: str) -> OribiError:
        return OribiError(f"{self._name} (env {self._indices[row]}, step {self._steps_taken}): {cause}")


def check_rendering(env_id: str) -> None:
    """Tries MuJoCo's renderer in another process, because without OpenGL it ends the one that it runs in."""
    if str(family_of(env_id)).startswith("mujoco"):
        with tempfile.TemporaryDirectory() as scratch:  # for the log that MuJoCo leaves
            command = [sys.executable, "-c", _RENDER_ONCE, env_id]
            trial = subprocess.run(command, cwd=scratch, input="", capture_output=True, text=True)
        if trial.returncode:
            cause = (trial.stderr.strip() or trial.stdout.strip()).rpartition("\n")[2]
            raise OribiError(
                f"envpool cannot render {env_id} here: {cause}. MuJoCo needs OpenGL, which without a display "
                f"takes envpool 1.2.7 and EGL. {_WITHOUT_VIDEO}"
            )


def default_threads(env_id: str, cores: int) -> int:
    return 1 if is_cheap(env_id) else cores


def is_cheap(env_id: str) -> bool:
    return family_of(env_id) in _CHEAP_FAMILIES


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
