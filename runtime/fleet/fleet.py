"""Parameters in Ray's object store.

One remote actor's envs, whose process is replaced whenever it dies or hangs.

A rollout that asks a remote actor for each unroll.

What a fleet's actors have done, for reports and for the profile.

The collector that acts on a Ray cluster.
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
from oribi.runtime.actors import ActorRecipe, ActorThreads, env_positions
from oribi.runtime.devices import first_replica
from oribi.runtime.fleet.connection import (
    ActorLost,
    Link,
    RoomWatch,
    check_address,
    connected,
    connected_ray,
    describe_resources,
)
from oribi.runtime.fleet.node import unpack
from oribi.runtime.fleet.shipment import Delivery, Shipment, from_bytes, gather_sources, refuse_other_versions, to_bytes
from oribi.runtime.hosts import Hosts
from oribi.runtime.rollouts import Assignment, Rollout
from oribi.runtime.settings import RuntimeSettings
from oribi.specs import Spec
from oribi.types import Trajectory, Tree


class Version(NamedTuple):
    """One set of parameters."""

    params: Tree  # as the learner has them
    reference: Any  # Ray's
    size: int  # in bytes


class ParameterStore:
    """Each version is put when the first actor wants it, and once. Ray frees it after the `kept` latest have passed."""

    def __init__(self, kept: int) -> None:
        self._versions: deque[Version] = deque(maxlen=kept)
        self._putting = threading.Lock()

    def find(self, params: Tree) -> Version:
        """The version that holds those of a snapshot. Any thread may call this."""
        with self._putting:
            for version in self._versions:
                if version.params is params:
                    return version
            on_host = jax.device_get(first_replica(params))
            size = sum(array.nbytes for array in jax.tree.leaves(on_host))
            self._versions.append(Version(params, connected_ray().put(on_host), size))
            return self._versions[-1]

    def clear(self) -> None:
        """Lets go of them all."""
        self._versions.clear()


SECONDS_TO_START = 120.0  # on top of `remote_timeout`, for imports, making the envs and compiling
_log = logging.getLogger("oribi")


@dataclasses.dataclass(frozen=True)
class Launch:
    """What all of a fleet's actors are started with."""

    resources: dict[str, float]
    shipment: Any  # Ray's reference to the `Shipment`
    first_step: int


class RemoteEnvs(OpenEnvs):
    """One thread asks, and another may interrupt it. `on_open` is called whenever new envs have been made."""

    may_hang = True

    def __init__(
        self, recipe: ActorRecipe, launch: Launch, calls: Sequence[EnvCall], on_open: Callable[[], None]
    ) -> None:
        self.spec, self.num_envs, self.events = recipe.model.spec, len(recipe.envs), EnvEvents()
        self.restarts, self.is_open, self.node = 0, False, ""
        self._recipe, self._launch, self._on_open = recipe, launch, on_open
        self._calls = [pickle_call(call) for call in calls]  # A new process gets them all again, in order.
        self._has_acted = False  # in its present process
        self._interrupted, self._relaunching = False, threading.Lock()
        self.link = Link(launch.resources)

    @property
    def name(self) -> str:
        """What messages call the actor."""
        return f"actor {self._recipe.number}" + (f" on {self.node}" if self.node else "")

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `ActorProcess`, in as many new processes as it takes to get an answer."""
        settings, losses = self._recipe.settings, 0
        while True:
            try:
                if not self.is_open:
                    self._open()
                timeout = settings.remote_timeout + (0 if self._has_acted else SECONDS_TO_START)
                answer = self.link.ask(timeout, method, *arguments)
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
        """The recipe sees to that, in the actor's process."""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        pickled = pickle_call(EnvCall(name, args, kwargs))
        results = self.ask("call_envs", pickled)
        self._calls.append(pickled)
        return from_bytes(results, f"What {name} returned")

    def interrupt(self) -> None:
        with self._relaunching:
            self._interrupted = True
            self.link.begin_to_close()

    def close(self) -> None:
        self.interrupt()
        self.link.close()

    def _open(self) -> None:
        launch, timeout = self._launch, self._recipe.settings.remote_timeout + SECONDS_TO_START
        self.node, versions = self.link.introduction()
        refuse_other_versions(self.node, versions)
        which = self._recipe.number, launch.first_step, self.restarts
        try:
            self.link.ask(timeout, "open", launch.shipment, *which, self._calls)
        except ActorLost:
            raise
        except OribiError as error:
            if not self.restarts:
                raise
            # The lost actor's simulator may still hold a licence or a port.
            raise ActorLost(f"could not start again ({error})") from None
        self.is_open = True
        self._on_open()

    def _relaunch(self, loss: ActorLost) -> None:
        with self._relaunching:
            if self._interrupted:
                raise InterruptedError
            _log.warning(f"Remote {self.name} {loss}. Its episodes are cut, and it is being replaced.")
            self.link.kill()
            self.restarts, self.is_open, self.node, self._has_acted = self.restarts + 1, False, "", False
            self.link = Link(self._launch.resources)


def pickle_call(call: EnvCall) -> bytes:
    """The call as it is now, whatever the caller does to its arguments later."""
    return to_bytes(call, f"An argument of {call.name}")


class RemoteRollout(Rollout):
    """Its thread waits for the actor, and unpacks what comes while the learner's thread goes on.

    `counts` has its "unrolls" so far, the bytes "received" in them, and the bytes of parameters "sent".
    """

    envs: RemoteEnvs

    def __init__(self, recipe: ActorRecipe, launch: Launch, store: ParameterStore, calls: Sequence[EnvCall]) -> None:
        position = env_positions(recipe.envs + recipe.first_env, recipe.settings)
        envs = RemoteEnvs(recipe, launch, calls, on_open=lambda: self.stopwatch.lap("starting"))
        super().__init__(envs, Assignment(recipe.envs, position, recipe.unroll_length, device=None))
        self.counts = Counter(unrolls=0, received=0, sent=0)
        self._store, self._last_sent = store, b""
        self._restarts_told = 0
        self._seconds_there: Counter[str] = Counter()

    def seconds(self) -> Counter[str]:
        """Time so far by activity. Whatever a call took beyond the actor's own work counts as "transfer"."""
        there, here = self._seconds_there, self.stopwatch.seconds()
        here["transfer"] -= there.total()
        return here + there

    def _make_unroll(self, snapshot: Snapshot, behaviour: Behaviour) -> Unroll:
        unroll = super()._make_unroll(snapshot, behaviour)
        told, self._restarts_told = self._restarts_told, self.envs.restarts
        return unroll._replace(begins_anew=self.envs.restarts > told)

    def _behaviour(self, snapshot: Snapshot) -> Behaviour:
        return Behaviour(snapshot.params, snapshot.hparams, self.assignment.env_position)

    def _collect(self, behaviour: Behaviour) -> tuple[slice, Trajectory]:
        version = self._store.find(behaviour.params)
        delivery: Delivery = self.envs.ask("collect", version.reference, behaviour.hparams)
        trajectory = unpack(delivery.packed, self.envs.spec)
        self.envs.events.merge(delivery.events)
        sent = 0 if version.reference.binary() == self._last_sent else version.size
        self._last_sent = version.reference.binary()
        self.counts.update(unrolls=1, received=delivery.packed.size, sent=sent)
        self.stopwatch.lap("transfer")
        self._seconds_there = self._seconds_there + delivery.seconds  # Another thread may be reading the old one.
        return slice(None), trajectory


class Traffic:
    """It reads the rollouts in that list, which is filled as they are opened. Rates run from the first round."""

    def __init__(self, rollouts: list[RemoteRollout]) -> None:
        self._rollouts = rollouts
        self._first = self._reported = time.monotonic(), Counter[str]()
        self._unrolls = self._sum_of_lags = self._longest_lag = self._longest_unreported_lag = 0

    def add_round(self, lags: list[int]) -> None:
        """Hears by how many updates each of a round's unrolls is behind the learner."""
        if not self._unrolls:
            self._first = self._reported = self._now()
        self._unrolls += len(lags)
        self._sum_of_lags += sum(lags)
        self._longest_unreported_lag = max([self._longest_unreported_lag, *lags])
        self._longest_lag = max(self._longest_lag, self._longest_unreported_lag)

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        """Over all of `hosts`, which call this together."""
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
        """Rows about this host's actors, or none if no unroll has come."""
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


def _seconds_for_an_unroll(rollout: RemoteRollout) -> float:
    seconds = rollout.seconds()
    return (seconds.total() - seconds["wait"] - seconds["starting"]) / rollout.counts["unrolls"]


_POLL_SECONDS = 0.05
# Those of JAX's options that change what acting computes, or what it refuses.
_JAX_OPTIONS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_threefry_partitionable",
    "jax_disable_most_optimizations",
    "jax_numpy_rank_promotion",
    "jax_debug_nans",
)


class Fleet(ActorThreads):
    """Each thread asks a remote actor for its unrolls, so pacing, lag and the order of rounds are as without a cluster.

    Making one checks all that can be checked without the cluster.
    """

    def __init__(
        self, agent: Agent, recipes: list[ActorRecipe], act: Act, settings: RuntimeSettings, hosts: Hosts
    ) -> None:
        check_address(settings.ray_address)
        self._resources = {"CPU": 1.0} | settings.remote_resources
        recipes = _for_the_cluster(recipes, settings, self._resources["CPU"])
        super().__init__(recipes, [None] * len(recipes), act, settings)
        self._agent_and_recipes = to_bytes((agent, recipes), "The env, agent or network")
        self._rollouts: list[RemoteRollout] = []
        self._store, self._traffic = ParameterStore(kept=settings.lag + 2), Traffic(self._rollouts)
        self._room = RoomWatch(settings, self._resources, wanted=len(recipes) * hosts.count)

    def start(self, snapshot: Snapshot, first_step: int, calls: Sequence[EnvCall] = ()) -> None:
        self._open_envs.enter_context(connected(self._settings.ray_address))
        self._open_envs.callback(self._store.clear)
        options = {name: jax.config.values[name] for name in _JAX_OPTIONS if name in jax.config.values}
        options["jax_disable_jit"] = not self._settings.jit
        threads = max(1, math.ceil(self._resources["CPU"]))
        shipment = connected_ray().put(Shipment(gather_sources(), options, threads, self._agent_and_recipes))
        self._launch = Launch(self._resources, shipment, first_step)
        super().start(snapshot, first_step, calls)
        self._check_cluster()

    def collect(self, give_up: Callable[[], bool]) -> list[Unroll]:
        def check_and_ask() -> bool:
            self._check_cluster()
            return give_up()

        self._check_cluster()
        unrolls = super().collect(check_and_ask)
        self._traffic.add_round([self._newest.updates - unroll.snapshot.updates for unroll in unrolls])
        return unrolls

    def call_envs(self, call: EnvCall) -> list[Any]:
        """With free pacing, an actor that has no place gets the call when it joins, and its results here are None."""
        call = pickle.loads(pickle_call(call))  # The caller may have changed the arguments by then.
        answers = {rollout: actor.call_envs(call) for rollout, actor in zip(self._rollouts, self._actors, strict=True)}
        while due := [answer for each, answer in answers.items() if not (answer.done() or self._is_absent(each))]:
            concurrent.futures.wait(due, _POLL_SECONDS)
            self._raise_any_error()
            self._check_cluster()
        by_actor = [answer.result() if answer.done() else [None] * of.envs.num_envs for of, answer in answers.items()]
        return [result for results in by_actor for result in results]

    def seconds(self) -> Counter[str]:
        return sum((rollout.seconds() for rollout in self._rollouts), Counter())

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        return super().take_metrics(hosts) | self._traffic.take_metrics(hosts)

    def describe(self) -> dict[str, str]:
        settings, first = self._settings, self._recipes[0]
        return {
            "actors": f"{len(self._recipes)} on a Ray cluster, {settings.pacing} pacing, lag {settings.lag}",
            "each actor": f"{describe_resources(self._resources)}, with up to {len(first.envs)} env(s) "
            + first.source.describe(first.workers).replace("this process", "its own process"),
        }

    def profile(self) -> dict[str, str]:
        return self._traffic.profile()

    def _open(self, recipe: ActorRecipe, device: Any, first_step: int, calls: Sequence[EnvCall]) -> Rollout:
        self._rollouts.append(RemoteRollout(recipe, self._launch, self._store, calls))
        return self._rollouts[-1]

    def _check_cluster(self) -> None:
        connected_ray()  # Calls that were under way when a connection closed are never answered.
        self._room.check([rollout.envs.link for rollout in self._rollouts])

    def _is_absent(self, rollout: RemoteRollout) -> bool:
        return self._free and self._room.is_short and not rollout.envs.link.is_placed


def _for_the_cluster(recipes: list[ActorRecipe], settings: RuntimeSettings, cpus: float) -> list[ActorRecipe]:
    """The same actors with workers of their own, and without the settings that only the learner's process needs."""
    source = recipes[0].source
    if source.is_one_object:
        raise OribiError(
            f"{source.name} is made already, so it cannot step on a cluster. Give a function that makes it."
        )
    usual_workers = source.default_workers(int(cpus)) if cpus >= 2 else 0
    workers = usual_workers if settings.workers is None else settings.workers
    bare = RuntimeSettings(**{name: getattr(settings, name) for name in RuntimeSettings.model_fields})
    return [dataclasses.replace(recipe, settings=bare, workers=workers, from_any_thread=False) for recipe in recipes]
