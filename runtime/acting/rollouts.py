"""Two ways for one actor to collect unrolls from its envs. They give the same trajectories."""

import abc
import functools
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oribi.envs.batched import BatchedEnv, TracedEnvs
from oribi.envs.spaces.actions import ActionDecoder
from oribi.errors import OribiError
from oribi.runtime.acting.act import Act, ActorState, Behaviour
from oribi.runtime.acting.unroll import UnrollState, unroll
from oribi.runtime.acting.uploads import Uploader
from oribi.runtime.monitoring.stopwatch import Stopwatch
from oribi.steps import TimeStep, Trajectory
from oribi.trees import Tree


class Rollout(abc.ABC):
    """A batch of envs, and the device on which their actions are chosen."""

    def __init__(self, envs: BatchedEnv, device: Any) -> None:
        self.envs, self.device = envs, device
        self.stopwatch = Stopwatch()
        self._decoder = ActionDecoder(envs.spec)
        self._interrupted = threading.Event()

    @abc.abstractmethod
    def collect(self, behaviour: Behaviour) -> Trajectory:
        """The next unroll of every env."""

    def interrupt(self) -> None:
        """Makes `collect` give up as soon as it can. Another thread calls this."""
        self._interrupted.set()
        self.envs.interrupt()


class SteppedRollout(Rollout):
    """Alternates between the network and the envs. It serves every env.

    With `keep_on`, observations cross to `device` once, and move from there to that device without coming back.
    """

    def __init__(
        self, envs: BatchedEnv, device: Any, act: Act, state: ActorState, length: int, keep_on: Any = None
    ) -> None:
        super().__init__(envs, device)
        self._act, self._length, self._keep_on = act, length, keep_on
        self._upload = Uploader(device, envs.shifting_frames)
        self._state = jax.device_put(state, device)
        self._step = self._place(envs.reset())

    def collect(self, behaviour: Behaviour) -> Trajectory:
        steps, extras, first_memory = [self._step], [], self._state.memory
        for _ in range(self._length):
            if self._interrupted.is_set():
                raise InterruptedError
            action, recorded, self._state = self._act(behaviour, self._state, self._step)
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


class ScannedRollout(Rollout):
    """Runs a whole unroll in one compiled call, for envs whose step is cheaper than a call into JAX."""

    def __init__(
        self, envs: BatchedEnv, device: Any, act: Act, state: ActorState, length: int, traced: TracedEnvs
    ) -> None:
        super().__init__(envs, device)
        self._unroll = jax.jit(functools.partial(unroll, act, traced.step, self._decoder, length))
        self._state = jax.device_put(UnrollState(traced.state, envs.reset(), state), device)

    def collect(self, behaviour: Behaviour) -> Trajectory:
        trajectory, self._state = self._unroll(behaviour, self._state)
        trajectory = jax.tree.map(np.asarray, trajectory)
        self._decoder.check(trajectory.steps.previous_action)
        if not (np.isfinite(trajectory.steps.observation).all() and np.isfinite(trajectory.steps.reward).all()):
            raise OribiError("An observation or reward from envpool is not finite. Check env_kwargs.")
        self.stopwatch.lap("scan")
        return trajectory


def _stack(parts: list[Tree]) -> Tree:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *parts)


@jax.jit
def _stack_on_device(parts: list[Tree]) -> Tree:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *parts)
