"""Python envs stepped one after another in this process. Each worker process holds one such group."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from oribi.envs.backends.python.adapter import PythonEnv
from oribi.envs.batched import BatchedEnv, EnvEvents, EnvOptions
from oribi.envs.spaces.actions import single_action
from oribi.envs.spaces.observations import encode_mask, encode_observation, encode_scalar, has_mask
from oribi.errors import OribiError
from oribi.interruptions import is_interruption
from oribi.process import importing_from
from oribi.steps import TimeStep
from oribi.trees import Tree, map_tree


@dataclasses.dataclass(frozen=True)
class EnvGroup:
    """All that a process needs to make some envs."""

    name: str
    make: Callable[[int], Any]  # from an env's index over the whole run
    seeds: dict[int, int]  # by index
    options: EnvOptions
    import_folders: tuple[str, ...]

    def reseeded(self) -> "EnvGroup":
        """The same envs with new seeds, so that replacements do not run into the same fault."""
        return dataclasses.replace(self, seeds={index: _next_seed(seed) for index, seed in self.seeds.items()})


def _next_seed(seed: int) -> int:
    return int(np.random.default_rng(seed).integers(2**31 - 8))


class _EnvRaised(OribiError):
    """The env's own code raised, which a restart may cure. A broken contract is a plain OribiError."""


class SerialEnvs(BatchedEnv):
    """A row of each step belongs to each env of the group."""

    may_hang = True

    def __init__(self, group: EnvGroup) -> None:
        self._group = group
        self._indices, self._seeds = list(group.seeds), list(group.seeds.values())
        self.num_envs, self.events = len(self._indices), EnvEvents()
        self._steps_taken = [0] * self.num_envs
        self._ended = np.zeros(self.num_envs, bool)
        self._envs: dict[int, PythonEnv] = {}
        self._imports = contextlib.ExitStack()
        self._imports.enter_context(importing_from(*group.import_folders))
        try:
            # Only a reset shows whether `info` carries a mask. The first call of reset() returns these.
            self._unused_starts = [self._start(row) for row in range(self.num_envs)]
            _, info = self._unused_starts[0]
            with self._blaming(0):
                self.spec = self._envs[0].describe(info)
                self.frames_per_second = self._envs[0].metadata.get("render_fps") or self.frames_per_second
        except BaseException:
            self.close()
            raise

    def reset(self) -> TimeStep:
        starts, self._unused_starts = self._unused_starts, []
        step = self.spec.blank_step(self.num_envs)
        for row, env in self._envs.items():
            with self._blaming(row):
                self._write_observation(step, row, *(starts[row] if starts else env.reset()))
        self._ended[:] = False
        return step

    def step(self, actions: Tree) -> TimeStep:
        step = self.spec.blank_step(self.num_envs)
        for row in range(self.num_envs):
            try:
                with self._blaming(row):
                    self._step_one(step, row, actions)
            except _EnvRaised as fault:
                if not self._group.options.restart:
                    raise
                self._restart(step, row, str(fault))
        self._ended = step.terminated | step.truncated
        return step._replace(game_over=self._ended.copy())

    def render(self) -> np.ndarray:
        with self._blaming(0):
            return self._envs[0].render()

    def close(self) -> None:
        for row in list(self._envs):
            self._discard(row)
        self._imports.close()

    def _step_one(self, step: TimeStep, row: int, actions: Tree) -> None:
        env = self._envs[row]
        if self._ended[row]:
            self._write_observation(step, row, *env.reset())
            return
        self._steps_taken[row] += 1
        observation, reward, terminated, truncated, info = env.step(single_action(actions, row))
        step.first[row] = False
        step.reward[row] = encode_scalar(reward, "the reward")
        step.terminated[row] = encode_scalar(terminated, "terminated")
        step.truncated[row] = encode_scalar(truncated, "truncated") and not step.terminated[row]
        self._write_observation(step, row, observation, info)
        for key in self._group.options.info_keys:
            if key in info:
                self.events.info[key].append(float(encode_scalar(info[key], f"info[{key!r}]")))

    def _write_observation(self, step: TimeStep, row: int, observation: Any, info: dict[str, Any]) -> None:
        encoded = encode_observation(self.spec.observation, observation)
        map_tree(lambda batch, value: batch.__setitem__(row, value), step.observation, encoded)
        if step.action_mask is None or step.terminated[row]:
            return
        # Targets bootstrap from a truncated episode's final state, so its mask counts, if the env gives one.
        if step.truncated[row] and not has_mask(self.spec, observation, info):
            return
        step.action_mask[row] = encode_mask(self.spec, observation, info)
        if not (step.action_mask[row].any() or step.truncated[row]):
            raise OribiError("the action mask allows nothing, but the episode has not ended.")

    def _start(self, row: int) -> tuple[Any, dict[str, Any]]:
        with self._blaming(row):
            self._envs[row] = PythonEnv(self._group.make(self._indices[row]), self._seeds[row])
            return self._envs[row].reset()

    def _restart(self, step: TimeStep, row: int, fault: str) -> None:
        """Replaces an env. Its row stays a first step with no end before it, so the old episode is cut."""
        self.events.faults.append(fault)
        self._discard(row)
        self._seeds[row] = _next_seed(self._seeds[row])
        self._steps_taken[row] = 0
        start = self._start(row)
        with self._blaming(row):
            self._write_observation(step, row, *start)

    def _discard(self, row: int) -> None:
        # A broken env must not keep the others from closing.
        with contextlib.suppress(OribiError), self._blaming(row):
            self._envs.pop(row).close()

    @contextlib.contextmanager
    def _blaming(self, row: int) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if is_interruption(error):
                raise
            where = f"{self._group.name} (env {self._indices[row]}, step {self._steps_taken[row]})"
            if isinstance(error, OribiError):
                raise OribiError(f"{where}: {error}") from None
            raise _EnvRaised(f"{where} raised an error:\n{traceback.format_exc().rstrip()}") from error
