"""Ways for one actor to collect unrolls from envs that step together. They give the same trajectories."""

import abc
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from oribi.envs.batched import BatchedEnv, EnvEvents, OpenEnvs, TracedEnvs
from oribi.envs.spaces.actions import ActionDecoder
from oribi.errors import OribiError
from oribi.runtime.acting.act import Act, ActorState, Behaviour, Extras
from oribi.runtime.acting.collector import Snapshot, Unroll
from oribi.runtime.acting.unroll import UnrollState, unroll
from oribi.runtime.hardware.placement import replica
from oribi.runtime.monitoring.stopwatch import Stopwatch
from oribi.steps import TimeStep, Trajectory
from oribi.trees import Tree


class Assignment(NamedTuple):
    """What one actor is to do."""

    envs: np.ndarray  # numbered within this host
    env_position: np.ndarray  # as in `Context`
    unroll_length: int
    device: Any
    info_keys: tuple[str, ...] = ()


class Rollout(abc.ABC):
    """A batch of envs, and the device on which their actions are chosen."""

    def __init__(self, envs: OpenEnvs, assignment: Assignment) -> None:
        self.envs, self.assignment = envs, assignment
        self.stopwatch = Stopwatch()
        self._decoder = ActionDecoder(envs.spec)
        self._env_position = self._put(assignment.env_position)
        self._interrupted = threading.Event()
        self._events = EnvEvents()  # of the unroll so far

    def collect(self, snapshot: Snapshot) -> Unroll:
        """The next unrolls, acted with the snapshot's parameters, which may be on any device or on the host."""
        return self.prepare(snapshot)()

    def prepare(self, snapshot: Snapshot) -> Callable[[], Unroll]:
        """Sends the snapshot to the device now, and returns the rest of `collect`. Another thread may call this.

        An actor that sent it between two unrolls would lose the GIL to the learner there, and its envs would idle.
        """
        return functools.partial(self._make_unroll, snapshot, self._behaviour(snapshot))

    def warm_up(self, snapshot: Snapshot) -> None:  # noqa: B027
        """Compiles what this actor shares with others, before the first `collect`."""

    def interrupt(self) -> None:
        """Makes `collect` give up as soon as it can. Another thread calls this."""
        self._interrupted.set()
        self.envs.interrupt()

    @abc.abstractmethod
    def _collect(self, behaviour: Behaviour) -> tuple[np.ndarray | slice, Trajectory]:
        """Which of the envs the unrolls come from, and the unrolls."""

    def _make_unroll(self, snapshot: Snapshot, behaviour: Behaviour) -> Unroll:
        rows, trajectory = self._collect(behaviour)
        self._events.merge(self.envs.take_events())
        return Unroll(self.assignment.envs[rows], trajectory, snapshot, self._events.take())

    def _behaviour(self, snapshot: Snapshot) -> Behaviour:
        params = replica(snapshot.params, self.assignment.device)
        return Behaviour(params, self._put(snapshot.clock), self._env_position)

    def _put(self, tree: Tree) -> Tree:
        return jax.device_put(tree, self.assignment.device)


class SteppedRollout(Rollout):
    """Alternates between the network and the envs. It serves every env."""

    envs: BatchedEnv

    def __init__(self, envs: BatchedEnv, assignment: Assignment, act: Act, state: ActorState) -> None:
        super().__init__(envs, assignment)
        self._act, self._state = act, self._put(state)
        self._step, self._keeps_info = envs.reset(), bool(assignment.info_keys)
        self._shown = self._show(self._step)

    def warm_up(self, snapshot: Snapshot) -> None:
        self._act(self._behaviour(snapshot), self._state, self._shown)

    def _collect(self, behaviour: Behaviour) -> tuple[slice, Trajectory]:
        steps, shown, extras, first_memory = [self._step], [self._shown], [], self._state.memory
        for time in range(self.assignment.unroll_length):
            if self._interrupted.is_set():
                raise InterruptedError
            action, recorded, self._state = self._act(behaviour, self._state, self._shown)
            action = self._fetch(action)
            self.stopwatch.lap("inference")
            self._step = self.envs.step(self._decoder(action))._replace(previous_action=action)
            if self._keeps_info:
                self._events.merge(self.envs.take_events(), range(time * len(action), (time + 1) * len(action)))
            self._shown = self._show(self._step)
            self.stopwatch.lap("env")
            steps.append(self._step)
            shown.append(self._shown)
            extras.append(recorded)
        return slice(None), Trajectory(*self._stack(steps, shown, extras), jax.device_get(first_memory))

    def _show(self, step: TimeStep) -> TimeStep:
        """The step as the network gets it. A CPU reads it where it is."""
        return step

    def _fetch(self, action: jax.Array) -> np.ndarray:
        return np.asarray(action)

    def _stack(self, steps: list[TimeStep], shown: list[TimeStep], extras: list[Extras]) -> tuple[TimeStep, Extras]:
        return stack(steps), stack(extras)


class ScannedRollout(Rollout):
    """Runs a whole unroll in one compiled call, for envs whose step is cheaper than a call into JAX."""

    def __init__(
        self, envs: BatchedEnv, assignment: Assignment, act: Act, state: ActorState, traced: TracedEnvs
    ) -> None:
        super().__init__(envs, assignment)
        self._unroll = jax.jit(functools.partial(unroll, act, traced.step, self._decoder, assignment.unroll_length))
        self._state = self._put(UnrollState(traced.state, envs.reset(), state))

    def _collect(self, behaviour: Behaviour) -> tuple[slice, Trajectory]:
        trajectory, self._state = self._unroll(behaviour, self._state)
        trajectory = jax.tree.map(np.asarray, trajectory)
        self._decoder.check(trajectory.steps.previous_action)
        if not (np.isfinite(trajectory.steps.observation).all() and np.isfinite(trajectory.steps.reward).all()):
            raise OribiError("An observation or reward from envpool is not finite. Check env_kwargs.")
        self.stopwatch.lap("scan")
        return slice(None), trajectory


def stack(parts: list[Tree]) -> Tree:
    """Trees of the host's arrays as one, with a leading axis."""
    return jax.tree.map(lambda *arrays: np.stack(arrays), *parts)
