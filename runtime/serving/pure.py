"""A policy's network as a pure function of what its env gives, which JAX can compile and differentiate."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oribi.envs.spaces.masks import mask_keys
from oribi.envs.spaces.observations import encode_observation
from oribi.errors import OribiError
from oribi.networks import Prediction
from oribi.networks.building.part import describe_shapes
from oribi.networks.built_model import BuiltModel
from oribi.specs import Leaf
from oribi.steps import TimeStep
from oribi.trees import Tree, leaves, map_tree


def leading_axes(spec: Tree, value: Any) -> tuple[int, ...]:
    """The axes that the observation's first leaf has before those of its space."""
    try:
        while not isinstance(spec, Leaf):
            key = next(iter(spec)) if isinstance(spec, dict) else 0
            spec, value = spec[key], value[key]
        if spec.kind == "text":
            single = isinstance(value, str | bytes) or (np.ndim(value) == 1 and np.asarray(value).dtype == np.uint8)
            return () if single else (len(value),)
        return np.shape(value)[: max(0, np.ndim(value) - len(spec.shape))]
    except (LookupError, TypeError, ValueError):
        return ()  # Encoding names what is wrong with it.


def shown_memory(memory: Tree) -> Tree:
    """The memory as users see it: with separate_value a dict of "policy" and "value", and otherwise the one state."""
    return memory.get("shared", memory)


def memory_by_tower(model: BuiltModel, shown: Tree) -> tuple[Tree, tuple[int, ...]]:
    """The inverse of `shown_memory`, always with an axis of rows, and the batch axis that it came with, if any."""
    blank, given = model.blank_memory(1), jax.tree.leaves(shown)
    wanted, structure = jax.tree.flatten(blank)
    batch = np.shape(given[0])[: max(0, np.ndim(given[0]) - wanted[0].ndim + 1)] if given and wanted else ()
    if len(batch) > 1 or [np.shape(x) for x in given] != [batch + x.shape[1:] for x in wanted]:
        one = describe_shapes(shown_memory(jax.tree.map(lambda x: x[0], blank)))
        raise OribiError(f"The memory is {describe_shapes(shown)}, but that of one episode is {one}.")
    rows = [jnp.asarray(x, like.dtype).reshape(-1, *like.shape[1:]) for x, like in zip(given, wanted, strict=True)]
    return jax.tree.unflatten(structure, rows), batch


def apply(model: BuiltModel, params: Tree, observation: Any, memory: Tree, **given: Any) -> tuple[Prediction, Tree]:
    """`Policy.apply`. `given` has the other fields of the steps, of which any may be None."""
    leading = leading_axes(model.spec.observation, observation)
    if len(leading) > 2:
        raise OribiError(f"The observation has the axes {leading} before its own. Give none, [N] or [T, N].")
    length, rows = (1, 1, *leading)[-2:]
    has_memory = bool(jax.tree.leaves(model.blank_memory(1)))
    read = {"previous_action": model.network.previous_action, "reward": model.network.previous_reward}
    if missing := [name for name in read if read[name] and given[name] is None]:
        # Neither is read on an episode's first step. Without a memory, a step is one if it comes with nothing else.
        begins = memory is None if has_memory else all(given[name] is None for name in (*read, "first"))
        if length > 1 or not begins:
            raise OribiError(f"This policy's network reads {' and '.join(missing)}. Pass that to apply.")
        given = given | {"first": True}
    steps = encode_steps(model, observation, leading, given)
    if model.spec.mask_source == "info" and given["action_mask"] is None:
        steps = steps._replace(action_mask=None)  # The prediction then refuses what depends on the mask.
    steps = jax.tree.map(lambda x: jnp.asarray(x).reshape(length, rows, *x.shape[len(leading) :]), steps)
    if has_memory and memory is not None:
        state, batch = memory_by_tower(model, memory)
        if batch != leading[-1:]:
            raise OribiError(f"The memory has the batch axis {batch}, but the observation has {leading[-1:]}.")
    else:
        state = model.blank_memory(rows)
    if has_memory and memory is None:
        steps = steps._replace(first=steps.first.at[0].set(True))

    prediction, state = model.unroll(params, steps, state)
    for _ in range(2 - len(leading)):
        prediction = prediction[0]
    return prediction, shown_memory(state if leading else jax.tree.map(lambda x: x[0], state))


def encode_steps(model: BuiltModel, observation: Any, leading: tuple[int, ...], given: dict[str, Any]) -> TimeStep:
    """Steps from an env's own observations, which may be traced. `given` is as in `apply`."""
    spec = model.spec
    if spec.mask_source == "observation":
        mask = functools.reduce(operator.getitem, mask_keys(spec), observation)
        parts = [jnp.reshape(jnp.asarray(part), (*leading, -1)) for part in leaves(mask)]
        mask, further = jnp.concatenate(parts, axis=-1), given.get("action_mask")
        given = given | {"action_mask": mask if further is None else jnp.logical_and(mask, jnp.asarray(further))}
    blank = spec.blank_step(*leading)._replace(first=np.zeros(leading, bool))
    fields = {}
    for name, value in given.items():
        like = getattr(blank, name)
        if value is not None and (like is None or np.shape(value) not in ((), like.shape)):
            needed = "this policy takes none" if like is None else f"{like.shape} is needed"
            raise OribiError(f"{name} has the shape {np.shape(value)}, but {needed}.")
        if value is not None:
            fields[name] = jnp.broadcast_to(jnp.asarray(value).astype(like.dtype), like.shape)
    try:
        encoded = map_tree(lambda leaf, x: _encode(leaf, x, leading), spec.observation, observation)
    except (LookupError, TypeError, ValueError):
        encoded = encode_observation(spec.observation, observation, leading)  # It names what is wrong.
    return blank._replace(observation=encoded, **fields)


def _encode(leaf: Leaf, value: Any, leading: tuple[int, ...]) -> Any:
    """Values that JAX holds may be traced, so only their shape is checked."""
    if not isinstance(value, jax.Array):
        return encode_observation(leaf, value, leading)
    if value.shape != leading + leaf.shape:
        raise OribiError(f"The observation has the shape {value.shape}, but its space says {leading + leaf.shape}.")
    offset = leaf.low.reshape((1,) * len(leading) + leaf.shape) if leaf.kind == "discrete" else 0
    return (value - offset).astype(leaf.encoded_dtype)
