"""envpool's envs, which step in C++ threads.

Atari games in envpool's asynchronous mode, in which a slow reset holds up no other game.

envpool's envs, by their id.
"""

import contextlib
import dataclasses
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import gymnasium
import numpy as np

from oribi.envs import envpool_registry as registry
from oribi.envs.batched import AsyncEnvs, BatchedEnv, EnvEvents, EnvOptions, EnvSource, RowFault, TracedEnvs, blame
from oribi.envs.envpool_registry import family_of, is_cheap
from oribi.envs.masks import as_picture
from oribi.envs.spaces import describe_spaces
from oribi.envs.vector.envs import VectorEnvs
from oribi.envs.vector.pool_view import PYTHON_VERSION, PoolView, is_mujocos_infinity
from oribi.envs.wrappers import Wrapper, refuse_running_statistics, wrap_vector
from oribi.errors import OribiError, suggestion
from oribi.specs import Leaf, Spec
from oribi.types import Array, TimeStep, Tree, leaves, map_tree

_FRAMES_PER_SECOND = {"atari": 15.0, "minigrid": 5.0, "toy_text": 5.0}
WITHOUT_VIDEO = "Leave out the video or, if gymnasium has this env too, set backend=gymnasium."
_MAPS_FOR_SEVERAL_PLAYERS = ("Cig-v1", "MultiDuel-v1")  # ViZDoom's. The first never finishes starting.
_SET_BY_ORIBI = {"num_envs": "num_envs", "batch_size": "num_envs", "num_threads": "workers", "seed": "seed"}


class PoolEnvs(VectorEnvs):
    """One pool, with an env for each index and seed in `seeds`. `declared_actions` is as in `PoolView`."""

    def __init__(
        self,
        env_id: str,
        kwargs: dict[str, Any],
        seeds: dict[int, int],
        threads: int,
        info_keys: tuple[str, ...],
        wrappers: Sequence[Wrapper] = (),
        declared_actions: bool = False,
    ) -> None:
        self._name, self._indices, self._is_wrapped = env_id, list(seeds), bool(wrappers)
        self._steps_taken = 0
        pool = make_pool(env_id, kwargs, list(seeds.values()), min(threads, len(seeds)))
        with self._blaming():
            env = wrap_vector(PoolView(pool, declared_actions), wrappers)
            refuse_running_statistics(env)
            super().__init__(env, list(seeds.values()), info_keys)
        _, info = self._unused_start
        self._raw_dtypes = [np.asarray(array).dtype for array in leaves(self._unused_start)]
        for key in () if wrappers else info_keys:
            if np.shape(info.get(key)) != (self.num_envs,):
                raise OribiError(f"The info of {env_id} has no number {key!r}.{suggestion(key, info)}")
        self.shifting_frames = self.spec.observation.frames if isinstance(self.spec.observation, Leaf) else 1
        self.frames_per_second = _FRAMES_PER_SECOND.get(family_of(env_id) or "", self.frames_per_second)

    def reset(self) -> TimeStep:
        with self._blaming():
            return super().reset()

    def step(self, actions: Tree) -> TimeStep:
        self._steps_taken += 1
        with self._blaming():
            return super().step(actions)

    def begin_step(self, actions: Tree) -> Callable[[], TimeStep]:
        if self._is_wrapped:
            return super().begin_step(actions)
        self._steps_taken += 1
        receive = self._env.begin_step(self._guard(actions, self._unseen_mask))

        def finish() -> TimeStep:
            with self._blaming():
                return self._encode(receive())

        return finish

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        if not self._is_wrapped:
            raise OribiError(f"envpool's {self._name} has no methods to call, such as {name}. A wrapper can add some.")
        with self._blaming(f"{self._name}, in a call of {name}"):
            return super().call(name, *args, **kwargs)

    def render(self) -> np.ndarray:
        try:
            return as_picture(self._env.render()[0])
        except RuntimeError as error:
            raise OribiError(f"envpool cannot render {self._name}: {error}. {WITHOUT_VIDEO}") from None

    def close(self) -> None:
        if self._pool is None:
            return
        with contextlib.suppress(OribiError), self._blaming():
            super().close()
        self._pool.env = None  # Only dropping the pool stops its threads.
        self._pool = None

    def traced(self) -> TracedEnvs | None:
        if not self._can_be_traced():
            return None
        handle, _, _, pool_step = self._env.env.xla()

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

    def _encode_observation(self, spec: Spec, observation: Any) -> Tree:
        """Steps are kept for a whole unroll, and a wrapper may refill an array of its own."""
        encoded = super()._encode_observation(spec, observation)
        is_the_pools = self._pool is not None and observation is self._pool.latest_observation
        return encoded if is_the_pools else map_tree(np.array, encoded)

    def _can_be_traced(self) -> bool:
        """envpool's XLA interface needs Linux, pays only for cheap envs, and leaves no room to encode anything."""
        leaf = self.spec.observation
        if sys.platform != "linux" or self._is_wrapped or not is_cheap(self._name) or not isinstance(leaf, Leaf):
            return False
        has_offset = leaf.kind == "discrete" and leaf.low.any()
        needs_encoding = has_offset or self._raw_dtypes[0] != leaf.encoded_dtype
        needs_info = self.spec.mask_source or self._info_keys
        has_64_bits = any(dtype.itemsize > 4 for dtype in self._raw_dtypes)  # JAX would give those half the room.
        return not (needs_encoding or needs_info or has_64_bits)

    @contextlib.contextmanager
    def _blaming(self, where: str = "") -> Iterator[None]:
        try:
            yield
        except RowFault as fault:
            raise blame(fault, f"{self._name} (env {self._indices[fault.row]}, step {self._steps_taken})")  # noqa: B904
        except BaseException as error:
            raise blame(error, where or self._name)  # noqa: B904


def make_pool(env_id: str, kwargs: dict[str, Any], seeds: list[int], threads: int, at_once: int = 0) -> Any:
    """A pool with an env for each seed. With `at_once`, it is asynchronous and gives so many at a time."""
    import envpool

    if env_id in _MAPS_FOR_SEVERAL_PLAYERS:
        raise OribiError(
            f"{env_id} is a map for several players over a network. Deathmatch-v1 is one for a single player."
        )
    if env_id == "VizdoomCustom-v1" and "cfg_path" not in kwargs:
        raise OribiError(
            f"{env_id} plays a scenario of your own. Name its files in env_kwargs, as cfg_path and wad_path."
        )
    try:
        files = {
            name: value for name, value in kwargs.items() if name.endswith(("_path", "_file"))
        }  # Some ids need them.
        known = envpool.make_spec(env_id, **files).config._fields
        for name in kwargs:
            if name in _SET_BY_ORIBI:
                raise OribiError(f"env_kwargs cannot set {name!r}. Use the setting {_SET_BY_ORIBI[name]}.")
            if name not in known and name != "from_pixels" and not name.startswith("render_"):
                raise OribiError(
                    f"envpool's {env_id} has no option {name!r}.{suggestion(name, known)} {PYTHON_VERSION}"
                )
        sizes = {"num_envs": len(seeds), "batch_size": at_once or len(seeds), "num_threads": threads}
        return envpool.make_gymnasium(env_id, seed=seeds, **sizes, **kwargs)
    except (ImportError, TypeError, ValueError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        if cause.startswith("failed to open"):
            cause += ". This release of envpool does not ship that file. Put it there, or choose another id."
        raise OribiError(f"envpool cannot make {env_id} with env_kwargs={kwargs}: {cause}") from None


class AsyncAtari(AsyncEnvs):
    """`pool` was made with a `batch_size`, which is how many games `receive` gives."""

    def __init__(self, pool: Any, num_envs: int) -> None:
        self.num_envs, self.events, self._pool = num_envs, EnvEvents(), pool
        self.spec = describe_spaces(pool.single_observation_space, pool.single_action_space, {})
        self._ended = np.ones(num_envs, bool)
        pool.async_reset()

    def conform_to(self, spec: Spec) -> None:
        self.spec = spec

    def receive(self) -> tuple[np.ndarray, TimeStep]:
        observation, reward, terminated, truncated, info = self._pool.recv()
        rows = info["env_id"]
        first = self._ended[rows]  # After a lost life, nothing in envpool's output marks the reset.
        terminated, truncated = terminated & ~first, truncated & ~first
        self._ended[rows] = terminated | truncated
        return rows, TimeStep(
            observation=observation,
            reward=np.where(first, np.float32(0), reward),
            first=first,
            terminated=terminated,
            truncated=truncated,
            game_over=truncated | (terminated & info["terminated"].astype(bool)),
            action_mask=None,
            previous_action=None,
        )

    def send(self, rows: np.ndarray, actions: Tree) -> None:
        self._pool.send(actions, rows.astype(np.int32))

    def close(self) -> None:
        self._pool = None  # Only dropping the pool stops its threads.


ATARI_PROTOCOLS: dict[str, dict[str, Any]] = {
    "impala": {"repeat_action_probability": 0.0, "noop_max": 30, "episodic_life": True, "full_action_space": False},
    "r2d2": {"repeat_action_probability": 0.0, "noop_max": 30, "episodic_life": False, "full_action_space": True},
    "machado": {"repeat_action_probability": 0.25, "noop_max": 1, "episodic_life": False, "full_action_space": True},
    "dopamine": {
        "repeat_action_probability": 0.25,
        "noop_max": 1,  # envpool always takes one
        "episodic_life": False,
        "full_action_space": False,
        "use_fire_reset": False,
    },
    "envpool": {"repeat_action_probability": 0.0, "noop_max": 30, "episodic_life": False, "full_action_space": False},
}
_RENDER_ONCE = (
    "import envpool, sys; e = envpool.make_gymnasium(sys.argv[1], render_mode='rgb_array'); e.reset(); e.render()"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolSource(EnvSource):
    """Its workers are envpool's threads, of which there is at least one."""

    backend = "envpool"
    most_evaluation_envs = 50

    family: str
    all_actions: bool = False  # whether an Atari game has all 18 under any protocol
    declared_actions: bool = False  # as in `PoolView`

    @classmethod
    def from_id(cls, env_id: str, kwargs: dict[str, Any]) -> Self:
        """From an id that envpool knows."""
        family = registry.family_of(env_id) or ""
        return cls(name=env_id, kwargs=kwargs, family=family, atari_protocol="impala" if family == "atari" else None)

    @property
    def protocols(self) -> tuple[str, ...]:
        return tuple(ATARI_PROTOCOLS) if self.family == "atari" else ()

    def open(self, seeds: dict[int, int], workers: int, options: EnvOptions | None = None) -> BatchedEnv:
        threads, info_keys = max(workers, 1), options.info_keys if options else ()
        return PoolEnvs(self.name, self._arguments(), seeds, threads, info_keys, self.wrappers, self.declared_actions)

    @property
    def can_step_asynchronously(self) -> bool:
        return self.family == "atari" and not self.wrappers

    def open_async(self, seeds: dict[int, int], workers: int, at_once: int) -> AsyncEnvs:
        pool = make_pool(self.name, self._arguments(), list(seeds.values()), max(workers, 1), at_once)
        return AsyncAtari(pool, len(seeds))

    def open_to_film(self, seeds: dict[int, int], workers: int, options: EnvOptions | None = None) -> BatchedEnv:
        if self.family.startswith("mujoco"):
            self._try_rendering_elsewhere()
        filming = dataclasses.replace(self, kwargs=self.kwargs | {"render_mode": "rgb_array"})
        return filming.open(seeds, workers, options)

    def as_one_of_several(self) -> Self:
        return dataclasses.replace(self, all_actions=self.family == "atari")

    def for_policy(self, spec: Spec) -> Self:
        has_float_buttons = self.family == "vizdoom" and not spec.choices and not self.wrappers
        declared_actions = has_float_buttons or any(is_mujocos_infinity(leaf.high) for leaf in leaves(spec.action))
        return dataclasses.replace(self.as_one_of_several() if spec.tasks else self, declared_actions=declared_actions)

    def default_workers(self, cores: int) -> int:
        return 1 if registry.is_cheap(self.name) else cores

    def describe(self, workers: int) -> str:
        also_in_gymnasium = self.name in gymnasium.registry or self.family == "minigrid"
        note = " (gymnasium has it too: backend=gymnasium)" if also_in_gymnasium else ""
        return f"from envpool on {max(workers, 1)} thread(s){note}"

    def idle_settings(self, workers: int) -> dict[str, str]:
        return {"max_restarts": "on envpool's envs", "env_timeout": "without worker processes"}

    def _arguments(self) -> dict[str, Any]:
        kwargs = dict(ATARI_PROTOCOLS[self.atari_protocol]) if self.atari_protocol else {}
        if self.all_actions:
            kwargs["full_action_space"] = True
        if self.family == "vizdoom":
            kwargs["use_combined_action"] = not self.declared_actions
        return kwargs | self.kwargs

    def _try_rendering_elsewhere(self) -> None:
        """Without OpenGL, MuJoCo's renderer ends the process that it runs in."""
        with tempfile.TemporaryDirectory() as scratch:  # for the log that MuJoCo leaves
            command = [sys.executable, "-P", "-c", _RENDER_ONCE, self.name]
            trial = subprocess.run(command, cwd=scratch, input="", capture_output=True, text=True)
        if trial.returncode:
            last_line = (trial.stderr.strip() or trial.stdout.strip()).rpartition("\n")[2]
            raise OribiError(
                f"envpool cannot render {self.name} here: {last_line}. MuJoCo needs OpenGL, which without a display "
                f"takes envpool 1.2.7 and EGL. {WITHOUT_VIDEO}"
            )
