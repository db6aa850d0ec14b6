"""The named arrays that an exported policy takes and gives. Each begins with the batch axis. They are public.

One step of a policy, from the env's observation to its action, as a pure function for any size of batch.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from oribi.envs.actions import ActionDecoder
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.networks.convolution import for_any_device
from oribi.runtime.component import make_key
from oribi.runtime.policy import encode_steps
from oribi.runtime.serving import Decision, TrainedModel, noise_size
from oribi.specs import Leaf, Spec
from oribi.types import Array, TimeStep, Tree, map_tree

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


def dummy_inputs(model: BuiltModel, rows: int, greedy: bool) -> Arrays:
    """Inputs for the first step of so many episodes."""
    noise = None if greedy else np.zeros((rows, noise_size(model)), np.float32)
    return name_inputs(model, model.spec.dummy_step(rows), model.initial_memory(rows), noise)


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
    blanks, structure = jax.tree.flatten(model.initial_memory(1))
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


_STEP_FIELDS = ("first", "reward", "action_mask", "task", "previous_action")


class Program(NamedTuple):
    """What a format writes down: JAX's primitives, with no more calls into Flax or the user's code."""

    jaxpr: Jaxpr
    constants: list[Array]
    inputs: dict[str, jax.ShapeDtypeStruct]  # by sorted names. The first axis is the symbol `batch`.
    outputs: dict[str, jax.ShapeDtypeStruct]

    def run(self, inputs: Arrays) -> Arrays:
        """Replays it on tracers that have the shapes of its inputs."""
        results = jax.core.eval_jaxpr(self.jaxpr, self.constants, *(inputs[name] for name in self.inputs))
        return dict(zip(self.outputs, results, strict=True))


def trace_program(trained: TrainedModel, greedy: bool) -> Program:
    """It is traced for one row and then mapped, so that a user's module may treat the batch's size as a number."""
    one_row = dummy_inputs(trained.model, 1, greedy)
    act = functools.partial(_act, trained, greedy)
    # Without jit, the program is flat: it has no calls, and a scan over one step leaves no loop.
    with jax.disable_jit(), for_any_device():
        traced, shapes = jax.make_jaxpr(act, return_shape=True)(make_key(0), one_row)
    # An agent's `act` also computes what only training needs.
    arguments = [False] + [True] * len(one_row)
    needed, (needs_key, *_) = dce_jaxpr(traced.jaxpr, [True] * len(shapes), instantiate=arguments)
    if needs_key:
        raise OribiError(
            f"{type(trained.serving.agent).__name__}.act draws random numbers of its own, which a file cannot. Make "
            "one draw with prediction.policy or prediction.epsilon_greedy, or draw none where context.greedy is true "
            "and export with greedy."
        )

    return _for_any_batch(Program(needed, traced.consts, dict(sorted(one_row.items())), shapes))


def _for_any_batch(one_row: Program) -> Program:
    def run_row(row: Arrays) -> Arrays:
        outputs = one_row.run({name: x[None] for name, x in row.items()})
        return {name: x[0] for name, x in outputs.items()}

    (batch,) = jax.export.symbolic_shape("batch")
    inputs = {name: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for name, x in one_row.inputs.items()}
    with jax.disable_jit():
        mapped, outputs = jax.make_jaxpr(jax.vmap(run_row), return_shape=True)(inputs)
    return Program(mapped.jaxpr, mapped.consts, inputs, outputs)


def _act(trained: TrainedModel, greedy: bool, key: Array, inputs: Arrays) -> Arrays:
    model = trained.model
    given = {name: inputs[name] for name in _STEP_FIELDS if name in inputs}
    step = encode_steps(model, observation_in(inputs, model.spec), (1,), given)
    memory, noise = memory_in(inputs, model), inputs.get("noise")
    decision, memory, _ = trained.serving.decide(greedy)(trained.params, trained.hparams, step, memory, key, noise)
    return name_outputs(model, ActionDecoder(model.spec).decode(decision.action), decision, memory)
