"""envpool's envs, which step in C++ threads."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from oribi.envs.backends.pool.registry import family_of, is_cheap
from oribi.envs.batched import RowFault, TracedEnvs
from oribi.envs.blame import blame
from oribi.envs.running_statistics import refuse_running_statistics
from oribi.envs.spaces.values import as_picture
from oribi.envs.vector.envs import VectorEnvs
from oribi.envs.vector.pool_view import PYTHON_VERSION, PoolView
from oribi.envs.wrappers import Wrapper, wrap_vector
from oribi.errors import OribiError, suggestion
from oribi.specs import Leaf, Spec
from oribi.steps import Array, TimeStep
from oribi.trees import Tree, leaves, map_tree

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
