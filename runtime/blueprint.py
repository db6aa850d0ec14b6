"""Everything about a run that can be worked out and checked before any env steps."""

import contextlib
import math
import traceback
from collections.abc import Iterator

import jax
import numpy as np

from oribi.agents import Agent
from oribi.agents.agent import make_batch
from oribi.agents.replay.buffer import ReplayLayout
from oribi.envs.source import EnvSource
from oribi.errors import OribiError, format_bytes
from oribi.networks import Network
from oribi.networks.built_model import BuiltModel
from oribi.runtime.acting import act as acting
from oribi.runtime.feeds import minibatch_width
from oribi.runtime.hosts import Hosts
from oribi.runtime.learning.learner import Learner
from oribi.runtime.placement import Placement, available_memory, usable_cores
from oribi.runtime.settings import RuntimeSettings
from oribi.specs import Spec
from oribi.steps import Trajectory
from oribi.trees import Tree


class Blueprint:
    def __init__(
        self, agent: Agent, network: Network, source: EnvSource, spec: Spec, settings: RuntimeSettings, hosts: Hosts
    ) -> None:
        self.agent, self.source, self.settings, self.hosts = agent, source, settings, hosts
        self.local_envs = hosts.share(settings.num_envs, "num_envs")
        self.batch_width = hosts.share(agent.batch_size, "batch_size")
        self.minibatch_width = minibatch_width(agent, self.batch_width)
        self.placement = Placement.choose(settings, self.local_envs)
        self.actor_envs = np.array_split(np.arange(self.local_envs), len(self.placement.actors))
        self.workers = source.default_workers(usable_cores()) if settings.workers is None else settings.workers
        self._check_layout()

        self.model = BuiltModel(network, spec, agent.outputs())
        self.act = acting.make_act(agent, self.model)
        self.learner = Learner(agent, self.model, self.placement, settings.jit)
        with self._blaming_agent("act"):
            self._blank = acting.blank_trajectory(self.act, self.model, len(self.actor_envs[0]))
        replay = agent.replay()
        self.replay: ReplayLayout | None = None
        if replay:
            self.replay = ReplayLayout(replay, agent.unroll_length, spec, self._blank, self.local_envs, hosts.count)
        self.actor_unroll_length = replay.period if replay else agent.unroll_length
        self.batch_length = agent.unroll_length + (replay.burn_in if replay else 0)
        self._check_memory()
        with self._blaming_agent("loss"):
            batch = self.blank_batch()
            self.learner.check(batch, self.minibatch_width)
            if replay:
                unseen = batch._replace(steps=batch.steps._replace(observation=None))
                jax.eval_shape(lambda sequences: agent.first_priorities(make_batch(agent, sequences)), unseen)

    def memory_estimate(self) -> dict[str, int]:
        """Bytes on this host, apart from the libraries, the envs and the network's activations."""
        step_bytes = _bytes(self._blank) - _bytes(self._blank.steps) // 2
        in_flight = (self.settings.lag + 2) * self.local_envs * (self.actor_unroll_length + 1)
        sizes = {
            "learner state": _bytes(self.learner.state_shapes()),
            "unrolls and batches": step_bytes * (in_flight + 2 * self.batch_width * (self.batch_length + 1)),
        }
        return sizes | ({"replay": self.replay.bytes} if self.replay else {})

    def _check_layout(self) -> None:
        if self.agent.passes()[1] > self.batch_width:
            raise OribiError(
                f"{self.agent.passes()[1]} minibatches need as many unrolls on each host, but batch_size is "
                f"{self.agent.batch_size}. Raise batch_size or lower minibatches."
            )
        if self.hosts.count > 1 and self.settings.pacing == "free" and self.local_envs % len(self.actor_envs):
            raise OribiError("With free pacing on several hosts, num_envs must divide evenly among all actors.")
        if not self.settings.jit and len(self.placement.all_learners) > 1 and self.hosts.count > 1:
            raise OribiError("jit=False works on one host only.")

    def _check_memory(self) -> None:
        sizes, available = self.memory_estimate(), available_memory()
        if sum(sizes.values()) > available:
            largest = max(sizes, key=sizes.__getitem__)
            remedy = (
                "replay_capacity"
                if largest == "replay"
                else "num_envs, batch_size, unroll_length or the network's size"
            )
            raise OribiError(
                f"This run needs {format_bytes(sizes[largest])} ({sizes[largest]:,} bytes) for {largest}, "
                f"but {format_bytes(available)} of memory is available. Lower {remedy}."
            )

    def blank_batch(self) -> Trajectory:
        length, width = self.batch_length, self.batch_width

        def stretch(tree: Tree, *leading: int) -> Tree:
            corner = (0,) * len(leading)
            return jax.tree.map(lambda x: np.broadcast_to(x[corner], leading + x.shape[len(leading) :]), tree)

        steps, extras, memory = self._blank
        return Trajectory(stretch(steps, length + 1, width), stretch(extras, length, width), stretch(memory, width))

    @contextlib.contextmanager
    def _blaming_agent(self, method: str) -> Iterator[None]:
        try:
            yield
        except OribiError:
            raise
        except Exception as error:
            home = getattr(type(self.agent), method).__code__.co_filename
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == home]
            place = f" in {frames[-1].name} at {home}:{frames[-1].lineno}" if frames else ""
            raise OribiError(f"{type(self.agent).__name__} failed{place}: {type(error).__name__}: {error}") from error


def _bytes(tree: Tree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))
