"""The collector that acts on a Ray cluster."""

import concurrent.futures
import dataclasses
import math
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax

from oribi.agents import Agent
from oribi.errors import OribiError
from oribi.runtime.acting.act import Act
from oribi.runtime.acting.actor_threads import ActorThreads
from oribi.runtime.acting.collector import EnvCall, Snapshot, Unroll
from oribi.runtime.acting.recipe import ActorRecipe
from oribi.runtime.acting.rollouts import Rollout
from oribi.runtime.fleet.connection import check_address, connected, connected_ray
from oribi.runtime.fleet.node.shipment import Shipment, to_bytes
from oribi.runtime.fleet.node.user_code import gather_sources
from oribi.runtime.fleet.parameters import ParameterStore
from oribi.runtime.fleet.remote_envs import Launch, pickle_call
from oribi.runtime.fleet.remote_rollout import RemoteRollout
from oribi.runtime.fleet.room import RoomWatch, describe_resources
from oribi.runtime.fleet.traffic import Traffic
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.settings import RuntimeSettings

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
