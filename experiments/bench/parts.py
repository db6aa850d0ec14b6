"""Running the parts of a run by themselves."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from oribi.agents import Agent
from oribi.experiments.config import RunSettings
from oribi.experiments.setup import Experiment, set_up
from oribi.experiments.start import compilation_cache
from oribi.networks import Network
from oribi.runtime.learn import WholeBatch
from oribi.runtime.loop import ActorLoop


@contextlib.contextmanager
def started(
    agent: Agent, env: str, network: Network | None = None, **settings: Any
) -> Iterator[tuple[Experiment, ActorLoop]]:
    """An endless run whose actors have begun, with no folder and no listeners. Under srun, each task has its own."""
    experiment = set_up(agent, env, network, RunSettings(steps=10**12, num_hosts=1, **settings))
    loop = experiment.components
    assert isinstance(loop, ActorLoop)
    with compilation_cache.held(), contextlib.closing(loop):
        loop.learner.initialize(experiment.config.run.seed)
        loop.start(experiment.layout.hosts, experiment.config.run.seed)
        yield experiment, loop


def act_for_a_round(loop: ActorLoop) -> int:
    """Returns the steps that the actors took. Nothing learns from them."""
    unrolls = loop.collector.collect(give_up=bool)
    loop.collector.publish(loop.learner.snapshot(loop.scheduler.hparams))
    return sum(int(unroll.trajectory.valid.sum()) for unroll in unrolls)


def first_batch(loop: ActorLoop) -> WholeBatch:
    """Acts until a batch is due."""
    while True:
        is_ready, unrolls = loop.batch_source.ready, loop.collector.collect(give_up=bool)
        loop.collector.publish(loop.learner.snapshot(loop.scheduler.hparams))
        for unroll in unrolls:
            for batch in loop.batch_source.batches(unroll, is_ready):
                return batch


def rate(work: Callable[[], float], seconds: float, hparams: Callable[[], float] = time.monotonic) -> float:
    """What `work` returns, summed and per second of the clock. Some calls before that let queues settle."""
    for duration in (seconds / 4, seconds):
        done, calls, began, began_on_clock = 0.0, 0, time.monotonic(), hparams()
        while calls < 2 or time.monotonic() - began < duration:
            done, calls = done + work(), calls + 1
    return done / (hparams() - began_on_clock)
