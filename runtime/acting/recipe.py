"""All that it takes to make one actor, in this process or in another."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from oribi.envs.batched import BatchedEnv, EnvOptions, OpenEnvs
from oribi.envs.source import EnvSource, env_seeds
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.runtime.acting.act import Act, ActorState
from oribi.runtime.acting.async_rollout import AsyncRollout
from oribi.runtime.acting.collector import EnvCall
from oribi.runtime.acting.device_rollout import DeviceRollout
from oribi.runtime.acting.rollouts import Assignment, Rollout, ScannedRollout, SteppedRollout
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.keys import Stream, host_stream, make_key
from oribi.runtime.settings import RuntimeSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorRecipe:
    """It holds no device and nothing that is open, so it can be pickled."""

    source: EnvSource
    model: BuiltModel
    settings: RuntimeSettings
    unroll_length: int
    rank: int
    number: int  # among this host's actors
    envs: np.ndarray  # numbered within this host
    first_env: int  # the number of this host's first env in the run
    workers: int
    on_host: bool = True  # as `Placement.acts_on_host`
    block_size: int | None = None  # as in `DeviceRollout`
    steps_apart: bool = False  # as in `Layout`
    from_any_thread: bool = True  # as in `EnvOptions`

    def open(self, act: Act, device: Any, first_step: int, calls: Sequence[EnvCall] = ()) -> Rollout:
        """Makes the envs and those calls of them. The caller closes the rollout's `envs`."""
        settings, in_the_run = self.settings, self.envs + self.first_env
        env_stream = host_stream(settings.seed, Stream.ENVS, self.rank, first_step)
        seeds = env_seeds(range(in_the_run[0], in_the_run[-1] + 1), *env_stream)
        key = make_key(*host_stream(settings.seed, Stream.ACTORS, self.rank, first_step), self.number)
        state = ActorState(self.model.blank_memory(len(seeds)), key)
        positions = env_positions(in_the_run, settings)
        assignment = Assignment(self.envs, positions, self.unroll_length, device, settings.info_keys)
        with contextlib.ExitStack() as on_failure:
            if self.steps_apart:
                apart = self.source.open_apart(seeds, self.workers, at_once=len(seeds) // 4)
                self._prepare(apart, calls, on_failure)
                rollout: Rollout = AsyncRollout(apart, assignment, act, state, self.block_size)
            else:
                options = dataclasses.replace(env_options(settings), from_any_thread=self.from_any_thread)
                envs = self.source.open(seeds, self.workers, options)
                self._prepare(envs, calls, on_failure)
                rollout = self._choose_rollout(envs, assignment, act, state)
            on_failure.pop_all()
        return rollout

    def _prepare(self, envs: OpenEnvs, calls: Sequence[EnvCall], on_failure: contextlib.ExitStack) -> None:
        on_failure.callback(envs.close)
        if envs.num_envs != len(self.envs):
            raise OribiError(
                f"{self.source.name} gave {envs.num_envs} envs or players where {len(self.envs)} are needed. "
                "Every object that it makes must hold the same number."
            )
        envs.conform_to(self.model.spec)
        for call in calls:
            envs.call(call.name, *call.args, **call.kwargs)

    def _choose_rollout(self, envs: BatchedEnv, assignment: Assignment, act: Act, state: ActorState) -> Rollout:
        if not self.on_host:
            return DeviceRollout(envs, assignment, act, state, self.block_size)
        if self.settings.jit and (traced := envs.traced()):
            return ScannedRollout(envs, assignment, act, state, traced)
        return SteppedRollout(envs, assignment, act, state)


def plan_actors(
    source: EnvSource, model: BuiltModel, layout: Layout, settings: RuntimeSettings, unroll_length: int
) -> list[ActorRecipe]:
    """One for each of this host's actors. Workers are dealt out in turn, and if there are any, each gets one."""
    workers, count = layout.workers, len(layout.actor_envs)
    return [
        ActorRecipe(
            source=source,
            model=model,
            settings=settings,
            unroll_length=unroll_length,
            rank=layout.hosts.rank,
            number=number,
            envs=envs,
            first_env=layout.hosts.rank * layout.num_envs,
            workers=max(len(range(number, workers, count)), 1) if workers else 0,
            on_host=layout.placement.acts_on_host,
            steps_apart=layout.steps_apart,
        )
        for number, envs in enumerate(layout.actor_envs)
    ]


def env_positions(envs: np.ndarray, settings: RuntimeSettings) -> np.ndarray:
    """`Context.env_position` for the envs with those numbers in the run."""
    return (envs / max(1, settings.num_envs - 1)).astype(np.float32)


def env_options(settings: RuntimeSettings) -> EnvOptions:
    """What a run with these settings asks of its envs."""
    restarts = settings.max_restarts
    return EnvOptions(settings.info_keys, restart=restarts > 0, max_restarts=restarts, timeout=settings.env_timeout)
