"""envpool's envs, by their id."""

import dataclasses
import subprocess
import sys
import tempfile
from typing import Any, Self

import gymnasium

from oribi.envs.backends.pool import registry
from oribi.envs.backends.pool.async_atari import AsyncAtari
from oribi.envs.backends.pool.envs import WITHOUT_VIDEO, PoolEnvs, make_pool
from oribi.envs.batched import AsyncEnvs, BatchedEnv, EnvOptions
from oribi.envs.source import EnvSource
from oribi.envs.vector.pool_view import is_mujocos_infinity
from oribi.errors import OribiError
from oribi.specs import Spec
from oribi.trees import leaves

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
    def can_step_apart(self) -> bool:
        return self.family == "atari" and not self.wrappers

    def open_apart(self, seeds: dict[int, int], workers: int, at_once: int) -> AsyncEnvs:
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
