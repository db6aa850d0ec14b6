"""A rollout that asks a remote actor for each unroll."""

from collections import Counter
from collections.abc import Sequence

from oribi.runtime.acting.act import Behaviour
from oribi.runtime.acting.collector import EnvCall, Snapshot, Unroll
from oribi.runtime.acting.recipe import ActorRecipe, env_positions
from oribi.runtime.acting.rollouts import Assignment, Rollout
from oribi.runtime.fleet.node.actor_process import Delivery
from oribi.runtime.fleet.node.packing import unpack
from oribi.runtime.fleet.parameters import ParameterStore
from oribi.runtime.fleet.remote_envs import Launch, RemoteEnvs
from oribi.steps import Trajectory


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
        return Behaviour(snapshot.params, snapshot.clock, self.assignment.env_position)

    def _collect(self, behaviour: Behaviour) -> tuple[slice, Trajectory]:
        version = self._store.find(behaviour.params)
        delivery: Delivery = self.envs.ask("collect", version.reference, behaviour.clock)
        trajectory = unpack(delivery.packed, self.envs.spec)
        self.envs.events.merge(delivery.events)
        sent = 0 if version.reference.binary() == self._last_sent else version.size
        self._last_sent = version.reference.binary()
        self.counts.update(unrolls=1, received=delivery.packed.size, sent=sent)
        self.stopwatch.lap("transfer")
        self._seconds_there = self._seconds_there + delivery.seconds  # Another thread may be reading the old one.
        return slice(None), trajectory
