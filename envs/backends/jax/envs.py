"""JAX envs stepped from the host, one call a step: for evaluation, for checks, and beside other tasks."""

import jax
import numpy as np

from oribi.envs.backends.jax.stepping import EnvsState, Stepper
from oribi.envs.batched import BatchedEnv, EnvEvents
from oribi.envs.spaces.guard import ActionGuard
from oribi.errors import OribiError
from oribi.specs import Spec
from oribi.steps import Array, TimeStep
from oribi.trees import Tree


class JaxEnvs(BatchedEnv):
    """An env for each index and seed in `seeds`."""

    def __init__(self, name: str, stepper: Stepper, seeds: dict[int, int]) -> None:
        self.spec, self.num_envs, self.events = stepper.spec, len(seeds), EnvEvents()
        self._name, self._stepper, self._seeds = name, stepper, seeds
        self._resets, self._steps_taken = 0, 0
        self._start, self._advance = jax.jit(self._checked_start), jax.jit(self._checked_step)
        self.conform_to(self.spec)

    def conform_to(self, spec: Spec) -> None:
        self._guard = ActionGuard(self._stepper.spec, spec, next(iter(self._seeds.values())), self.events.warn)
        self.spec = spec

    def reset(self) -> TimeStep:
        self._resets += 1
        return self._accept(*self._start(env_keys(self._seeds, self._resets - 1)))

    def step(self, actions: Tree) -> TimeStep:
        self._steps_taken += 1
        unseen_mask = None if self.spec.mask_source else self._latest.action_mask
        step = self._accept(*self._advance(self._state, self._latest, self._guard(actions, unseen_mask)))
        stepped = np.flatnonzero(~step.first)
        for key, values in zip(self._stepper.info_keys, np.asarray(self._state.info_sums).T, strict=True):
            self.events.add_info(key, stepped.tolist(), values[stepped].tolist())
        return step

    def close(self) -> None:
        """They hold nothing open."""

    def _checked_start(self, keys: Array) -> tuple[EnvsState, TimeStep, dict[str, Array]]:
        state, step = self._stepper.start(keys)
        return state, step._replace(previous_action=None), self._stepper.faults(step)

    def _checked_step(
        self, state: EnvsState, previous: TimeStep, actions: Tree
    ) -> tuple[EnvsState, TimeStep, dict[str, Array]]:
        state = state._replace(info_sums=jax.numpy.zeros_like(state.info_sums))
        state, step = self._stepper.step(state, previous, actions)
        return state, step, self._stepper.faults(step)

    def _accept(self, state: EnvsState, step: TimeStep, faults: dict[str, Array]) -> TimeStep:
        self._state, (self._latest, faults) = state, jax.device_get((step, faults))
        for cause, wrong in faults.items():
            if wrong.any():
                env = list(self._seeds)[wrong.argmax()]
                raise OribiError(f"{self._name} (env {env}, step {self._steps_taken}): {cause}")
        blank = self.spec.blank_step(self.num_envs)
        mask = self._latest.action_mask if self.spec.mask_source else None
        return self._latest._replace(action_mask=mask, previous_action=blank.previous_action)


def env_keys(seeds: dict[int, int], generation: int = 0) -> np.ndarray:
    """Raw key data for each env. Each generation has other games."""
    return np.array([(generation, seed) for seed in seeds.values()], np.uint32)
