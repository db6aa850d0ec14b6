"""Acting inside a remote actor's process, with the same recipes and rollouts as a thread of the learner's has."""

import dataclasses
from collections import Counter

import jax

from oribi.envs.batched import EnvEvents
from oribi.envs.source import env_seeds
from oribi.runtime.acting.act import compile_act
from oribi.runtime.acting.collector import Snapshot
from oribi.runtime.acting.recipe import ActorRecipe
from oribi.runtime.acting.rollouts import Rollout
from oribi.runtime.fleet.node.packing import PackedTrajectory, pack
from oribi.runtime.fleet.node.shipment import Shipment, from_bytes
from oribi.runtime.monitoring.progress import Clock
from oribi.trees import Tree

# An actor has no use for its thread while the network runs, and waking another costs as much as a small network does.
_OWN_OPTIONS = {"jax_platforms": "cpu", "jax_cpu_enable_async_dispatch": False}


def open_rollout(shipment: Shipment, number: int, first_step: int, restarts: int, calls: list[bytes]) -> Rollout:
    """Sets JAX up as the learner has it, but on the CPU, and makes that actor's envs."""
    for name, value in (shipment.jax_options | _OWN_OPTIONS).items():
        if name in jax.config.values:
            jax.config.update(name, value)
    agent, recipes = from_bytes(shipment.agent_and_recipes, "The env, agent or network")
    recipe = _reseeded(recipes[number], restarts) if restarts else recipes[number]
    first_calls = [from_bytes(call, "A call of the envs") for call in calls]
    return recipe.open(compile_act(agent, recipe.model), jax.devices()[0], first_step, first_calls)


def collect_packed(rollout: Rollout, params: Tree, clock: Clock) -> tuple[PackedTrajectory, EnvEvents, Counter[str]]:
    """The next unroll, what its envs have to report, and the seconds that it took by activity."""
    rollout.stopwatch.lap("wait")
    before = rollout.stopwatch.seconds()
    params, clock = _to_device((params, clock))
    unroll = rollout.collect(Snapshot(params, reward_moments=None, updates=0, clock=clock))
    return pack(unroll.trajectory, rollout.envs.spec), unroll.events, rollout.stopwatch.seconds() - before


@jax.jit
def _to_device(tree: Tree) -> Tree:
    """For many small arrays, this takes a fraction of the time of `jax.device_put`."""
    return tree


def _reseeded(recipe: ActorRecipe, restarts: int) -> ActorRecipe:
    """A replacement must neither repeat the first episodes nor run into the same fault."""
    (seed,) = env_seeds(range(restarts, restarts + 1), recipe.settings.seed).values()
    return dataclasses.replace(recipe, settings=recipe.settings.replace(seed=seed))
