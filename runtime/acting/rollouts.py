"""Two ways to collect unrolls from a batch of envs. They give the same trajectories."""

import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oribi.envs.batched import BatchedEnv, TracedEnvs
from oribi.envs.spaces.actions import ActionDecoder
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.runtime.acting.act import Act, Briefing
from oribi.runtime.acting.uploads import Uploader
from oribi.runtime.stopwatch import Stopwatch
from oribi.steps import Array, TimeStep, Trajectory
from oribi.trees import Tree

_stack_on_device = jax.jit(lambda parts: jax.tree.map(lambda *arrays: jnp.stack(arrays), *parts))


class SteppedRollout:
    """Alternates between the network and the envs. It serves every env."""

    def __init__(
        self, envs: BatchedEnv, model: BuiltModel, act: Act, length: int, key: Array, device: Any, keep_on: Any = None
    ) -> None:
        """With `keep_on`, observations cross to `device` once, and move from there to that device."""
        self.envs, self.device, self.stopwatch = envs, device, Stopwatch()
        self.stopping = threading.Event()
        self._act, self._length, self._keep_on = act, length, keep_on
        self._upload = Uploader(device, envs.shifting_frames)
        self._decoder = ActionDecoder(envs.spec)
        self._memory, self._key = jax.device_put((model.blank_memory(envs.num_envs), key), device)
        self._step = self._place(envs.reset())

    def collect(self, briefing: Briefing) -> Trajectory:
        steps, extras, first_memory = [self._step], [], self._memory
        for _ in range(self._length):
            if self.stopping.is_set():
                raise InterruptedError
            action, recorded, self._memory, self._key = self._act(briefing, self._step, self._memory, self._key)
            action = np.asarray(action)
            self.stopwatch.lap("inference")
            self._step = self._place(self.envs.step(self._decoder(action))._replace(previous_action=action))
            self.stopwatch.lap("env")
            steps.append(self._step)
            extras.append(recorded)
        return Trajectory(self._stack_steps(steps), _stack(extras), jax.device_get(first_memory))

    def _place(self, step: TimeStep) -> TimeStep:
        return step._replace(observation=self._upload(step)) if self._keep_on else step

    def _stack_steps(self, steps: list[TimeStep]) -> TimeStep:
        if not self._keep_on:
            return _stack(steps)
        observations = jax.device_put(_stack_on_device([step.observation for step in steps]), self._keep_on)
        return _stack([step._replace(observation=None) for step in steps])._replace(observation=observations)


class ScannedRollout(SteppedRollout):
    """Runs a whole unroll in one compiled call through envpool's XLA interface, for envs cheaper than a dispatch."""

    def __init__(
        self, traced: TracedEnvs, envs: BatchedEnv, model: BuiltModel, act: Act, length: int, key: Array, device: Any
    ) -> None:
        super().__init__(envs, model, act, length, key, device)
        handle, step_envs = traced
        self._carry = jax.device_put((handle, self._step, self._memory, self._key), device)

        def unroll(briefing: Briefing, start: Tree) -> tuple[Tree, Trajectory]:
            def advance(carry: Tree, _: None) -> tuple[Tree, Tree]:
                handle, step, memory, key = carry
                action, extras, memory, key = act(briefing, step, memory, key)
                # Checks must wait for the host. Until then, decoding clips, and NaN is kept from envpool.
                handle, following = step_envs(handle, step, self._decoder.decode(jnp.nan_to_num(action)))
                return (handle, following._replace(previous_action=action), memory, key), (step, extras)

            end, (steps, extras) = jax.lax.scan(advance, start, length=length)
            steps = jax.tree.map(lambda earlier, last: jnp.concatenate([earlier, last[None]]), steps, end[1])
            return end, Trajectory(steps, extras, start[2])

        self._unroll = jax.jit(unroll)

    def collect(self, briefing: Briefing) -> Trajectory:
        self._carry, trajectory = self._unroll(briefing, self._carry)
        trajectory = jax.tree.map(np.asarray, trajectory)
        self._decoder.check(trajectory.steps.previous_action)
        if not (np.isfinite(trajectory.steps.observation).all() and np.isfinite(trajectory.steps.reward).all()):
            raise OribiError("An observation or reward from envpool is not finite. Check env_kwargs.")
        self.stopwatch.lap("scan")
        return trajectory


def _stack(parts: list[Tree]) -> Tree:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *parts)
