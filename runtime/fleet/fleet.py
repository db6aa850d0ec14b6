"""The fleet: a collector whose actors run on a Ray cluster.

`Fleet` is `ActorThreads` with a `_RemoteRollout` in each thread. That asks its `_RemoteEnvs` for each unroll, with
parameters from the `_ParameterStore`. `connection` deals with Ray itself, and `node` has the code that runs remotely.
"""

import concurrent.futures
import dataclasses
import logging
import math
import pickle
import statistics
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from oribi.agents import Agent
from oribi.envs.batched import EnvEvents, OpenEnvs
from oribi.errors import OribiError, RunFailed, format_bytes
from oribi.runtime.act import Act, Behaviour, EnvCall, Snapshot, Unroll
from oribi.runtime.actors import ActorThreads
from oribi.runtime.devices import first_replica
from oribi.runtime.fleet.connection import (
    ActorLost,
    CapacityWatch,
    RemoteActor,
    check_address,
    connected,
    connected_ray,
    describe_resources,
)
from oribi.runtime.fleet.node import RemoteUnroll, Shipment, from_bytes, gather_sources, refuse_other_versions, to_bytes
from oribi.runtime.hosts import Hosts
from oribi.runtime.replay.frames import unpack
from oribi.runtime.rollouts import ActorConfig, Rollout
from oribi.runtime.settings import RuntimeSettings
from oribi.specs import Spec
from oribi.types import Trajectory, Tree

_SECONDS_TO_START = 120.0  # on top of `remote_timeout`, for imports, making the envs and compiling
_POLL_SECONDS = 0.05
# The options of JAX that change what acting computes, or what it refuses.
_JAX_OPTIONS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_threefry_partitionable",
    "jax_disable_most_optimizations",
    "jax_numpy_rank_promotion",
    "jax_debug_nans",
)
_log = logging.getLogger("oribi")


class Fleet(ActorThreads):
    """The collector whose actors run on a Ray cluster. Making one checks all that can be checked without the cluster.

    Each thread asks a remote actor for its unrolls, so pacing, lag and the order of rounds are as without a cluster.
    """

    def __init__(
        self, agent: Agent, configs: list[ActorConfig], act: Act, settings: RuntimeSettings, hosts: Hosts
    ) -> None:
        check_address(settings.ray_address)
        self._resources = {"CPU": 1.0} | settings.remote_resources
        configs = _for_the_cluster(configs, settings, self._resources["CPU"])
        super().__init__(configs, [None] * len(configs), act, settings)
        self._agent_and_configs = to_bytes((agent, configs), "The env, agent or network")
        self._rollouts: list[_RemoteRollout] = []
        self._store, self._traffic = _ParameterStore(kept=settings.lag + 2), _Traffic(self._rollouts)
        self._capacity = CapacityWatch(settings, self._resources, wanted=len(configs) * hosts.count)

    def start(self, snapshot: Snapshot, first_step: int, calls: Sequence[EnvCall] = ()) -> None:
        self._cleanup.enter_context(connected(self._settings.ray_address))
        self._cleanup.callback(self._store.clear)
        options = {name: jax.config.values[name] for name in _JAX_OPTIONS if name in jax.config.values}
        options["jax_disable_jit"] = not self._settings.jit
        threads = max(1, math.ceil(self._resources["CPU"]))
        shipment = Shipment(gather_sources(), options, threads, self._agent_and_configs, first_step)
        self._shipment = connected_ray().put(shipment)
        super().start(snapshot, first_step, calls)
        self._check_cluster()

    def collect(self, give_up: Callable[[], bool]) -> list[Unroll]:
        def check_and_give_up() -> bool:
            self._check_cluster()
            return give_up()

        self._check_cluster()
        unrolls = super().collect(check_and_give_up)
        self._traffic.add_round([self._newest.updates - unroll.snapshot.updates for unroll in unrolls])
        return unrolls

    def call_envs(self, call: EnvCall) -> list[Any]:
        """With free pacing, an actor that has no place gets the call when it joins, and its results here are None."""
        call = pickle.loads(_pickle_call(call))  # The caller may have changed the arguments by then.
        answers = {rollout: actor.call_envs(call) for rollout, actor in zip(self._rollouts, self._actors, strict=True)}
        while due := [answer for each, answer in answers.items() if not (answer.done() or self._is_absent(each))]:
            concurrent.futures.wait(due, _POLL_SECONDS)
            self._raise_any_error()
            self._check_cluster()
        by_actor = [
            answer.result() if answer.done() else [None] * each.envs.num_envs for each, answer in answers.items()
        ]
        return [result for results in by_actor for result in results]

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        return super().take_metrics(hosts) | self._traffic.take_metrics(hosts)

    def describe(self) -> dict[str, str]:
        settings, first = self._settings, self._configs[0]
        return {
            "actors": f"{len(self._configs)} on a Ray cluster, {settings.pacing} pacing, lag {settings.lag}",
            "each actor": f"{describe_resources(self._resources)}, with up to {len(first.envs)} env(s) "
            + first.source.describe(first.workers).replace("this process", "its own process"),
        }

    def profile(self) -> dict[str, str]:
        return self._traffic.profile()

    def _open(self, config: ActorConfig, device: Any, first_step: int, calls: Sequence[EnvCall]) -> Rollout:
        envs = _RemoteEnvs(config, self._resources, self._shipment, calls)
        self._rollouts.append(_RemoteRollout(envs, config, self._store))
        return self._rollouts[-1]

    def _check_cluster(self) -> None:
        connected_ray()  # Calls that were under way when a connection closed are never answered.
        self._capacity.check([rollout.envs.actor for rollout in self._rollouts])

    def _is_absent(self, rollout: "_RemoteRollout") -> bool:
        return self._free and self._capacity.is_short and not rollout.envs.actor.is_placed


def _for_the_cluster(configs: list[ActorConfig], settings: RuntimeSettings, cpus: float) -> list[ActorConfig]:
    """The actors' configs with workers for each, and without the settings that only the learner's process needs."""
    source = configs[0].source
    if source.is_one_object:
        raise OribiError(
            f"{source.name} is made already, so it cannot step on a cluster. Give a function that makes it."
        )
    usual_workers = source.default_workers(int(cpus)) if cpus >= 2 else 0
    workers = usual_workers if settings.workers is None else settings.workers
    bare = RuntimeSettings(**{name: getattr(settings, name) for name in RuntimeSettings.model_fields})
    return [dataclasses.replace(config, settings=bare, workers=workers, from_any_thread=False) for config in configs]


class _RemoteRollout(Rollout):
    """Asks a remote actor for each unroll, and unpacks the answer while the learner's thread goes on.

    `counts` has the "unrolls" so far, the bytes "received" in them, and the bytes of parameters "sent".
    """

    envs: "_RemoteEnvs"

    def __init__(self, envs: "_RemoteEnvs", config: ActorConfig, store: "_ParameterStore") -> None:
        super().__init__(envs, config, device=None)
        envs.on_open = lambda: self.stopwatch.lap("starting")
        self.counts = Counter(unrolls=0, received=0, sent=0)
        self._store, self._last_sent = store, b""
        self._restarts_seen = 0
        self._seconds_there: Counter[str] = Counter()

    def seconds(self) -> Counter[str]:
        """The seconds spent on each activity. Whatever a call took beyond the actor's own work counts as "transfer"."""
        there, here = self._seconds_there, self.stopwatch.seconds()
        here["transfer"] -= there.total()
        return here + there

    def _make_unroll(self, snapshot: Snapshot, behaviour: Behaviour) -> Unroll:
        unroll = super()._make_unroll(snapshot, behaviour)
        seen, self._restarts_seen = self._restarts_seen, self.envs.restarts
        return unroll._replace(begins_anew=self.envs.restarts > seen)

    def _behaviour(self, snapshot: Snapshot) -> Behaviour:
        return Behaviour(snapshot.params, snapshot.hparams, self.config.env_position)

    def _collect(self, behaviour: Behaviour) -> tuple[slice, Trajectory]:
        stored = self._store.put_once(behaviour.params)
        answer: RemoteUnroll = self.envs.ask("collect", stored.reference, behaviour.hparams)
        trajectory = unpack(answer.packed, self.envs.spec)
        self.envs.events.merge(answer.events)
        sent = 0 if stored.reference.binary() == self._last_sent else stored.size
        self._last_sent = stored.reference.binary()
        self.counts.update(unrolls=1, received=_count_bytes(answer.packed), sent=sent)
        self.stopwatch.lap("transfer")
        self._seconds_there = self._seconds_there + answer.seconds  # Another thread may be reading the old one.
        return slice(None), trajectory


class _RemoteEnvs(OpenEnvs):
    """One remote actor's envs, whose process is replaced whenever it dies or hangs.

    One thread makes the calls, and another may interrupt it. `shipment` is Ray's reference to the `Shipment`.
    """

    may_hang = True

    def __init__(
        self, config: ActorConfig, resources: dict[str, float], shipment: Any, calls: Sequence[EnvCall]
    ) -> None:
        self.spec, self.num_envs, self.events = config.model.spec, len(config.envs), EnvEvents()
        self.restarts, self.is_open, self.node = 0, False, ""
        self.on_open: Callable[[], None] = lambda: None  # called whenever a process has made the envs
        self._config, self._resources, self._shipment = config, resources, shipment
        self._calls = [_pickle_call(call) for call in calls]  # A new process gets them all again, in order.
        self._has_acted = False  # in its present process
        self._interrupted, self._relaunching = False, threading.Lock()
        self.actor = RemoteActor(resources)

    @property
    def name(self) -> str:
        """The actor's name in messages."""
        return f"actor {self._config.number}" + (f" on {self.node}" if self.node else "")

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `ActorProcess`, in as many new processes as it takes to get an answer."""
        settings, losses = self._config.settings, 0
        while True:
            try:
                if not self.is_open:
                    self._open()
                timeout = settings.remote_timeout + (0 if self._has_acted else _SECONDS_TO_START)
                answer = self.actor.ask(timeout, method, *arguments)
            except ActorLost as loss:
                losses += 1
                if losses > settings.max_restarts:
                    raise RunFailed(
                        f"Remote {self.name} {loss}. It has been lost {losses} time(s) with no unroll in between, "
                        f"which is more than max_restarts={settings.max_restarts}."
                    ) from None
                self._relaunch(loss)
            except OribiError as error:
                raise OribiError(f"Remote {self.name}: {error}") from None
            else:
                self._has_acted |= method == "collect"
                return answer

    def conform_to(self, spec: Spec) -> None:
        """Does nothing, because `open_rollout` sees to it in the actor's process."""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        pickled = _pickle_call(EnvCall(name, args, kwargs))
        results = self.ask("call_envs", pickled)
        self._calls.append(pickled)
        return from_bytes(results, f"What {name} returned")

    def interrupt(self) -> None:
        with self._relaunching:
            self._interrupted = True
            self.actor.begin_to_close()

    def close(self) -> None:
        self.interrupt()
        self.actor.close()

    def _open(self) -> None:
        timeout = self._config.settings.remote_timeout + _SECONDS_TO_START
        self.node, versions = self.actor.introduction()
        refuse_other_versions(self.node, versions)
        try:
            self.actor.ask(timeout, "open", self._shipment, self._config.number, self.restarts, self._calls)
        except ActorLost:
            raise
        except OribiError as error:
            if not self.restarts:
                raise
            # The lost actor's simulator may still hold a licence or a port.
            raise ActorLost(f"could not start again ({error})") from None
        self.is_open = True
        self.on_open()

    def _relaunch(self, loss: ActorLost) -> None:
        with self._relaunching:
            if self._interrupted:
                raise InterruptedError
            _log.warning(f"Remote {self.name} {loss}. Its episodes are cut, and it is being replaced.")
            self.actor.kill()
            self.restarts, self.is_open, self.node, self._has_acted = self.restarts + 1, False, "", False
            self.actor = RemoteActor(self._resources)


def _pickle_call(call: EnvCall) -> bytes:
    """Pickles the call as it is now, whatever the caller does to its arguments later."""
    return to_bytes(call, f"An argument of {call.name}")


class _StoredParams(NamedTuple):
    params: Tree  # as the learner has them
    reference: Any  # Ray's
    size: int  # in bytes


class _ParameterStore:
    """The latest sets of parameters in Ray's object store. Ray frees a set once `kept` newer ones have been put."""

    def __init__(self, kept: int) -> None:
        self._stored: deque[_StoredParams] = deque(maxlen=kept)
        self._putting = threading.Lock()

    def put_once(self, params: Tree) -> _StoredParams:
        """Puts a snapshot's parameters in the store, unless they are there already. Any thread may call this."""
        with self._putting:
            for stored in self._stored:
                if stored.params is params:
                    return stored
            on_host = jax.device_get(first_replica(params))
            self._stored.append(_StoredParams(params, connected_ray().put(on_host), _count_bytes(on_host)))
            return self._stored[-1]

    def clear(self) -> None:
        """Lets Ray free all sets."""
        self._stored.clear()


def _count_bytes(tree: Tree) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(tree))


class _Traffic:
    """A fleet's traffic, lag and restarts, for its metrics and its profile. Rates run from the first round.

    The list of `rollouts` is filled as they are opened.
    """

    def __init__(self, rollouts: list[_RemoteRollout]) -> None:
        self._rollouts = rollouts
        self._first = self._reported = time.monotonic(), Counter[str]()
        self._unrolls = self._sum_of_lags = self._longest_lag = self._longest_unreported_lag = 0

    def add_round(self, lags: list[int]) -> None:
        """Records by how many updates each of a round's unrolls is behind the learner."""
        if not self._unrolls:
            self._first = self._reported = self._now()
        self._unrolls += len(lags)
        self._sum_of_lags += sum(lags)
        self._longest_unreported_lag = max([self._longest_unreported_lag, *lags])
        self._longest_lag = max(self._longest_lag, self._longest_unreported_lag)

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        """The fleet's metrics over all `hosts`, which call this together."""
        rates, self._reported = self._rates(self._reported), self._now()
        lag, self._longest_unreported_lag = self._longest_unreported_lag, 0
        by_host = hosts.gather(
            actors=sum(rollout.envs.is_open for rollout in self._rollouts),
            restarts=sum(rollout.envs.restarts for rollout in self._rollouts),
            received=rates["received"],
            sent=rates["sent"],
            lag=lag,
        )
        return {
            "fleet/actors": int(by_host["actors"].sum()),
            "fleet/restarts": int(by_host["restarts"].sum()),
            "fleet/bytes_received_per_second": float(by_host["received"].sum()),
            "fleet/bytes_sent_per_second": float(by_host["sent"].sum()),
            "fleet/longest_lag": int(by_host["lag"].max()),
        }

    def profile(self) -> dict[str, str]:
        """The profile's rows about this host's actors, or none if no unroll has come."""
        pace = {rollout: _seconds_for_an_unroll(rollout) for rollout in self._rollouts if rollout.counts["unrolls"]}
        if not (pace and self._unrolls):
            return {}
        rates, slowest = self._rates(self._first), max(pace, key=pace.__getitem__)
        restarts = sum(rollout.envs.restarts for rollout in self._rollouts)
        return {
            "fleet": f"{len(pace)} of {len(self._rollouts)} actors have acted, with {restarts} restart(s)",
            "traffic": f"{format_bytes(rates['received'])}/s of unrolls in, "
            f"{format_bytes(rates['sent'])}/s of parameters out, {rates['unrolls']:,.1f} calls/s",
            "lag": f"{self._sum_of_lags / self._unrolls:,.1f} updates on average, and at most {self._longest_lag:,}",
            "slowest": f"{slowest.envs.name} takes {pace[slowest]:.3g} s for an unroll, "
            f"and the median actor {statistics.median(pace.values()):.3g} s",
        }

    def _now(self) -> tuple[float, Counter[str]]:
        return time.monotonic(), sum((rollout.counts for rollout in self._rollouts), Counter())

    def _rates(self, since: tuple[float, Counter[str]]) -> dict[str, float]:
        (then, before), (now, counts) = since, self._now()
        return {name: (counts[name] - before[name]) / max(now - then, 1e-9) for name in ("unrolls", "received", "sent")}


def _seconds_for_an_unroll(rollout: _RemoteRollout) -> float:
    seconds = rollout.seconds()
    return (seconds.total() - seconds["wait"] - seconds["starting"]) / rollout.counts["unrolls"]
