"""One step of a policy, from the env's observation to its action, as a pure function for any size of batch."""

import functools
from typing import NamedTuple

import jax
from jax.extend.core import Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from oribi.envs.spaces.actions import ActionDecoder
from oribi.errors import OribiError
from oribi.experiments.export import ports
from oribi.experiments.export.ports import Arrays
from oribi.networks.convolution import for_any_device
from oribi.runtime.keys import make_key
from oribi.runtime.serving.player import TrainedModel
from oribi.runtime.serving.pure import encode_steps
from oribi.steps import Array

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
    one_row = ports.blank_inputs(trained.model, 1, greedy)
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
    step = encode_steps(model, ports.observation_in(inputs, model.spec), (1,), given)
    memory, noise = ports.memory_in(inputs, model), inputs.get("noise")
    decision, memory, _ = trained.serving.decide(greedy)(trained.params, trained.clock, step, memory, key, noise)
    return ports.name_outputs(model, ActionDecoder(model.spec).decode(decision.action), decision, memory)
