"""One torso, memory and head in a row. Faults in a user's module are reported here, in terms of that module."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp

from oribi.errors import OribiError
from oribi.networks.cells import Gru, Lstm
from oribi.trees import Tree


class Tower:
    def __init__(self, torso: nn.Module, cell: nn.Module | None, head: nn.Module, num_outputs: int) -> None:
        projection = nn.Dense(cell.gates * cell.size) if isinstance(cell, Lstm | Gru) else None
        parts = {"torso": torso, "projection": projection, "memory": cell, "head": head}
        self.modules: dict[str, Any] = {role: module for role, module in parts.items() if module is not None}
        self._num_outputs = num_outputs

    def init(self, key: jax.Array, observation: Tree, side_inputs: list[jax.Array]) -> Tree:
        params: dict[str, Tree] = {}
        keys = dict(zip(self.modules, jax.random.split(key, len(self.modules)), strict=True))

        def create(role: str, *inputs: Tree) -> None:
            with self._blaming(role, inputs):
                variables = dict(self.modules[role].init(keys[role], *inputs))
            params[role] = variables.pop("params", {})
            if variables:
                raise self._refusal(
                    role,
                    f"keeps {' and '.join(variables)} beside its parameters, so actor and learner would disagree. "
                    "Use nn.LayerNorm or nn.GroupNorm instead of nn.BatchNorm, and keep state in the memory.",
                )

        create("torso", observation)
        features = self._features(params, observation, side_inputs)
        if "projection" in self.modules:
            create("projection", features)
            features = self._apply(params, "projection", features)
        if "memory" in self.modules:
            state = self._initial_state(len(features), features.shape[1])
            create("memory", state, features)
            _, features = self._remember(params, state, features)
        create("head", features)
        self._head(params, features)
        return params

    def initial_memory(self, rows: int) -> Tree:
        return self._initial_state(rows, self._memory_input_size) if "memory" in self.modules else None

    def unroll(
        self, params: Tree, observation: Tree, side_inputs: list[jax.Array], first: jax.Array, memory: Tree
    ) -> tuple[jax.Array, jax.Array, Tree]:
        """Inputs have `T * B` rows, and `first` is `[T, B]`. Only the memory is scanned."""
        features = self._features(params, observation, side_inputs)
        if "projection" in self.modules:
            features = self._apply(params, "projection", features)
        if "memory" in self.modules:
            fresh = self.initial_memory(first.shape[1])

            def step(state: Tree, inputs: tuple[jax.Array, jax.Array]) -> tuple[Tree, jax.Array]:
                x, restart = inputs
                state = jax.tree.map(lambda new, old: jax.vmap(jnp.where)(restart, new, old), fresh, state)
                return self._remember(params, state, x)

            memory, features = jax.lax.scan(step, memory, (features.reshape(*first.shape, -1), first))
            features = features.reshape(first.size, -1)
        return *self._head(params, features), memory

    def _features(self, params: Tree, observation: Tree, side_inputs: list[jax.Array]) -> jax.Array:
        features = self._apply(params, "torso", observation)
        rows = len(jax.tree.leaves(observation)[0])
        if not isinstance(features, jax.Array) or features.shape[:1] != (rows,) or not features.size:
            raise self._refusal("torso", f"returned {_shapes(features)} for {rows} rows. Return one array [{rows}, n].")
        return jnp.concatenate([features.reshape(rows, -1).astype(jnp.float32), *side_inputs], axis=-1)

    def _initial_state(self, rows: int, input_size: int) -> Tree:
        self._memory_input_size = input_size
        with self._blaming("memory", "initialize_carry(key, input_shape)"):
            state = self.modules["memory"].initialize_carry(jax.random.key(0), (1, input_size))
        state = jax.tree.map(jnp.asarray, state)
        if any(leaf.shape[:1] != (1,) for leaf in jax.tree.leaves(state)):
            raise self._refusal(
                "memory",
                f"made a state of {_shapes(state)} for inputs of (1, {input_size}). "
                "Start each array of the state with the batch axis, input_shape[0].",
            )
        return jax.tree.map(lambda leaf: jnp.repeat(leaf, rows, axis=0).astype(leaf.dtype), state)

    def _remember(self, params: Tree, state: Tree, x: jax.Array) -> tuple[Tree, jax.Array]:
        result = self._apply(params, "memory", state, x)
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not is_pair or _shapes(result[0]) != _shapes(state) or getattr(result[1], "shape", ())[:1] != (len(x),):
            raise self._refusal(
                "memory",
                f"returned {_shapes(result)}. Return (state, output [{len(x)}, n]), the state {_shapes(state)}.",
            )
        new_state = jax.tree.map(lambda new, old: new.astype(old.dtype), result[0], state)
        return new_state, result[1].reshape(len(x), -1)

    def _head(self, params: Tree, features: jax.Array) -> tuple[jax.Array, jax.Array]:
        result = self._apply(params, "head", features)
        rows, count = len(features), self._num_outputs
        if not (isinstance(result, tuple | list) and [isinstance(x, jax.Array) for x in result] == [True, True]):
            raise self._refusal("head", f"returned {_shapes(result)}. Return (outputs [N, {count}], value [N]).")
        outputs, value = result
        if outputs.shape != (rows, count):
            raise self._refusal(
                "head",
                f"returned outputs of shape {outputs.shape}, but ({rows}, {count}) is needed. Use the number it is "
                "called with: a policy has a logit for each choice, and a mean and a log deviation for each Box value.",
            )
        if value.shape not in ((rows,), (rows, 1)):
            raise self._refusal(
                "head",
                f"returned a value of shape {value.shape} for N = {rows} rows, but ({rows},) or ({rows}, 1) is needed.",
            )
        return outputs.astype(jnp.float32), value.reshape(rows).astype(jnp.float32)

    def _apply(self, params: Tree, role: str, *inputs: Tree) -> Any:
        with self._blaming(role, inputs):
            return self.modules[role].apply({"params": params.get(role, {})}, *inputs)

    def _refusal(self, role: str, cause: str) -> OribiError:
        return OribiError(f"The {role} {type(self.modules[role]).__name__} {cause}")

    @contextlib.contextmanager
    def _blaming(self, role: str, inputs: Tree) -> Iterator[None]:
        try:
            yield
        except flax.errors.InvalidRngError:
            raise self._refusal(
                role,
                "draws random numbers, as dropout does, so actor and learner would disagree. "
                "Remove the dropout or give it deterministic=True.",
            ) from None
        except Exception as error:
            frames = [f for f in traceback.extract_tb(error.__traceback__)[2:] if "site-packages" not in f.filename]
            place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
            called = inputs if isinstance(inputs, str) else ", ".join(map(_shapes, inputs))
            raise self._refusal(role, f"failed on {called}{place}: {type(error).__name__}: {error}") from error


def _shapes(tree: Tree) -> str:
    return str(jax.tree.map(lambda x: list(x.shape) if hasattr(x, "shape") else type(x).__name__, tree))
