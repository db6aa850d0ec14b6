"""Trajectories as they cross the network: each frame of a stack goes once.

Acting inside a remote actor's process, with the same recipes and rollouts as a thread of the learner's has.
"""

import dataclasses
from collections import Counter

import jax
import numpy as np

from oribi.envs.batched import EnvEvents, env_seeds
from oribi.runtime.act import Snapshot, compile_act
from oribi.runtime.actors import ActorRecipe
from oribi.runtime.fleet.shipment import Shipment, from_bytes
from oribi.runtime.metrics import Hyperparameters
from oribi.runtime.rollouts import Rollout
from oribi.specs import Leaf, Spec
from oribi.types import Trajectory, Tree


@dataclasses.dataclass(frozen=True)
class PackedTrajectory:
    """If its observations are stacks, each is replaced by the index of its oldest frame in `frames`."""

    trajectory: Trajectory
    frames: np.ndarray | None  # [frames, pixels]

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(array.nbytes for array in jax.tree.leaves((self.trajectory, self.frames)))


def pack(trajectory: Trajectory, spec: Spec) -> PackedTrajectory:
    """A stack that continues the one before adds one frame, and any other adds them all. Nothing is lost."""
    depth = spec.observation.frames if isinstance(spec.observation, Leaf) else 1
    if depth == 1:
        return PackedTrajectory(trajectory, None)
    length, envs = trajectory.steps.first.shape
    stacks = trajectory.steps.observation.reshape(length, envs, depth, -1).swapaxes(0, 1)
    is_new = np.ones((envs, length, depth), bool)
    is_new[:, 1:, :-1] = (stacks[:, 1:, :-1] != stacks[:, :-1, 1:]).any((2, 3))[..., None]
    oldest = is_new.sum(2).cumsum().reshape(envs, length).T - depth
    return PackedTrajectory(_with_observations(trajectory, oldest.astype(np.int32)), stacks[is_new])


def unpack(packed: PackedTrajectory, spec: Spec) -> Trajectory:
    """The inverse of `pack`, in fresh arrays. Those that Ray gives are read-only, and end with its connection."""
    trajectory = jax.tree.map(np.array, packed.trajectory)
    if packed.frames is None:
        return trajectory
    oldest, leaf = trajectory.steps.observation, spec.observation
    stacks = packed.frames.take(oldest[..., None] + np.arange(leaf.frames), axis=0)
    return _with_observations(trajectory, stacks.reshape(*oldest.shape, *leaf.shape))


def _with_observations(trajectory: Trajectory, observations: np.ndarray) -> Trajectory:
    return trajectory._replace(steps=trajectory.steps._replace(observation=observations))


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


def collect_packed(
    rollout: Rollout, params: Tree, hparams: Hyperparameters
) -> tuple[PackedTrajectory, EnvEvents, Counter[str]]:
    """The next unroll, what its envs have to report, and the seconds that it took by activity."""
    rollout.stopwatch.lap("wait")
    before = rollout.stopwatch.seconds()
    params, hparams = _to_device((params, hparams))
    unroll = rollout.collect(Snapshot(params, reward_moments=None, updates=0, hparams=hparams))
    return pack(unroll.trajectory, rollout.envs.spec), unroll.events, rollout.stopwatch.seconds() - before


@jax.jit
def _to_device(tree: Tree) -> Tree:
    """For many small arrays, this takes a fraction of the time of `jax.device_put`."""
    return tree


def _reseeded(recipe: ActorRecipe, restarts: int) -> ActorRecipe:
    """A replacement must neither repeat the first episodes nor run into the same fault."""
    (seed,) = env_seeds(range(restarts, restarts + 1), recipe.settings.seed).values()
    return dataclasses.replace(recipe, settings=recipe.settings.replace(seed=seed))
