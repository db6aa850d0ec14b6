"""The named arrays that an exported policy takes and gives. Each begins with the batch axis. They are public."""

from typing import Any

import jax
import numpy as np

from oribi.networks.built_model import BuiltModel
from oribi.runtime.serving.serving import Decision, noise_size
from oribi.specs import Leaf, Spec
from oribi.steps import Array, TimeStep
from oribi.trees import Tree, map_tree

Arrays = dict[str, Array]


def name_inputs(model: BuiltModel, step: TimeStep, memory: Tree, noise: Array | None) -> Arrays:
    """Of encoded steps `[N]`, what the policy reads, with the observation in the env's own terms."""
    network, spec = model.network, model.spec
    inputs = _by_name("observation", map_tree(_as_the_env_gives_it, spec.observation, step.observation))
    if network.memory != "none" or network.previous_action or network.previous_reward:
        inputs["first"] = step.first
    if network.previous_reward:
        inputs["reward"] = step.reward
    if spec.mask_source == "info":
        inputs["action_mask"] = step.action_mask
    if spec.tasks:
        inputs["task"] = step.task
    if noise is not None:
        inputs["noise"] = noise
    return inputs | _state(model, step.previous_action, memory)


def blank_inputs(model: BuiltModel, rows: int, greedy: bool) -> Arrays:
    """Inputs for the first step of so many episodes."""
    noise = None if greedy else np.zeros((rows, noise_size(model)), np.float32)
    return name_inputs(model, model.spec.blank_step(rows), model.blank_memory(rows), noise)


def name_outputs(model: BuiltModel, action: Tree, decision: Decision, memory: Tree) -> Arrays:
    """`action` is in the env's space. Each output `next_X` is the input `X` of the next step."""
    state = {f"next_{name}": array for name, array in _state(model, decision.action, memory).items()}
    return _by_name("action", action) | {"outputs": decision.outputs, "value": decision.value} | state


def observation_in(inputs: Arrays, spec: Spec) -> Tree:
    """The inputs that make up the observation, in the nest of its space."""
    names = {leaf: name for name, leaf in _by_name("observation", spec.observation).items()}
    return map_tree(lambda leaf: inputs[names[leaf]], spec.observation)


def memory_in(inputs: Arrays, model: BuiltModel) -> Tree:
    """The inputs that make up the memory, in the nest that the model takes."""
    blanks, structure = jax.tree.flatten(model.blank_memory(1))
    return jax.tree.unflatten(structure, [inputs[f"memory.{index}"] for index in range(len(blanks))])


def _state(model: BuiltModel, action: Array, memory: Tree) -> Arrays:
    state = _by_name("memory", tuple(jax.tree.leaves(memory)))
    return state | {"previous_action": action} if model.network.previous_action else state


def _by_name(name: str, tree: Tree) -> dict[str, Any]:
    """The leaves under names such as `observation.arm.0`."""
    if not isinstance(tree, dict | tuple):
        return {name: tree}
    parts = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {path: leaf for key, part in parts for path, leaf in _by_name(f"{name}.{key}", part).items()}


def _as_the_env_gives_it(leaf: Leaf, encoded: Array) -> Array:
    return encoded + leaf.low[None].astype(encoded.dtype) if leaf.kind == "discrete" else encoded
