"""A `Network` fitted to an env's spaces, with all that the runtime needs of it besides `unroll`."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from oribi.networks import distribution, normalizer, torsos
from oribi.networks.building import places
from oribi.networks.building.own_parts import OwnParts
from oribi.networks.building.part import Part
from oribi.networks.building.places import Place
from oribi.networks.building.tower import make_tower
from oribi.networks.heads import FurtherOutputs, with_log_std_in_range
from oribi.networks.model import Model
from oribi.networks.needs import Needs, Outputs, check_outputs, spaces_of
from oribi.networks.prediction import Prediction
from oribi.networks.settings import Network
from oribi.specs import Spec
from oribi.steps import TimeStep
from oribi.trees import Tree

_PARTS_STREAM, _FURTHER_STREAM = 2, 3  # of the initial key. Those before them are the towers'.


class BuiltModel(Model):
    """Building it traces every module, so a fault in one is raised here.

    Parameters are `{"weights": {tower: {role: ...}}, "normalizer": ...}`, with `"parts"` if the agent has any. Memory
    is `{tower: state}`. The towers are "shared", or "policy" and "value".
    """

    EXAMPLE_ROWS = 7  # No layer is likely to have this size, so a module that mixes up its axes fails at once.

    def __init__(
        self,
        network: Network,
        spec: Spec,
        outputs: Outputs,
        needs: Needs | None = None,
        declare_parts: Callable[[Model], dict[str, Any]] = lambda model: {},
    ) -> None:
        self.network, self.spec, self.spaces = network, spec, spaces_of(spec)
        self.outputs, self.needs = outputs, needs or Needs()
        check_outputs(outputs, self.needs)
        self.tower = make_tower(network, spec, outputs, self.needs.width)  # It holds no parameters, so one serves all.
        self._tower_names = ("policy", "value") if network.separate_value else ("shared",)
        self.normalizer = normalizer.ObservationNormalizer(
            spec, vectors=network.normalize_observations, images=network.normalize_images
        )
        further_sizes = tuple(sorted(self.needs.further_outputs.items()))
        self._further = Part("further_outputs", FurtherOutputs(further_sizes, network.head_dense, network.activation))
        shapes = jax.eval_shape(lambda: self._create_network(self.EXAMPLE_ROWS, jax.random.key(0)))
        self._network_shapes, self._memory_shapes = shapes

        self.own_parts = OwnParts(declare_parts(self))
        self.param_shapes = self._network_shapes | jax.eval_shape(lambda: self._create_parts(jax.random.key(0)))
        self.frozen = places.find(self.param_shapes, network.frozen)
        if any(place[-1] == "torso" for place in self.frozen):  # Its inputs must stay what they were, too.
            self.frozen.add(places.NORMALIZER)

    @functools.cached_property
    def example(self) -> Prediction:  # type: ignore[override]
        step, memory = self.spec.blank_step(self.EXAMPLE_ROWS), self._memory_shapes
        shapes, _ = jax.eval_shape(self.step, self._network_shapes, step, memory)
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)

    def init(self, key: jax.Array) -> Tree:
        """New parameters. Those of `pretrained` are left for the caller to put in, so that they are not compiled in."""
        params, _ = self._create_network(1, key)
        return params | self._create_parts(key)

    def pretrained(self) -> dict[Place, Tree]:
        """The weights that the user's modules came with."""
        towers = [(name, part) for name in self._tower_names for part in self.tower.parts]
        found: dict[Place, Tree] = {
            ("weights", name, role): x for name, part in towers for role, x in part.pretrained.items()
        }
        own = self.own_parts.modules.values()
        return found | {("parts", role): x for part in own for role, x in part.pretrained.items()}

    def unroll(self, params: Tree, steps: TimeStep, memory: Tree) -> tuple[Prediction, Tree]:
        chex.assert_rank(steps.first, 2)
        leading = steps.first.shape
        chex.assert_tree_shape_prefix([part for part in steps if part is not None], leading)
        rows = jax.tree.map(lambda x: jnp.asarray(x).reshape(steps.first.size, *x.shape[2:]), steps)
        observation, side_inputs = self._inputs(params["normalizer"], rows)
        weights = {name: params["weights"].get(name, {}) for name in self._tower_names}
        towers = {
            name: self.tower.unroll(weights[name], observation, side_inputs, steps.first, memory[name])
            for name in self._tower_names
        }
        policy, value = towers[self._tower_names[0]], towers[self._tower_names[-1]]
        by_row = {
            "outputs": policy.outputs,
            "value": value.value,
            "observation": observation,
            "torso_features": policy.torso_features,
            "features": policy.features,
            "value_features": value.features,
            "further_outputs": self._further_outputs(weights[self._tower_names[-1]], value.features),
        }
        prediction = Prediction(
            **jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), by_row),
            action_mask=steps.action_mask,
            task=jnp.zeros(leading, jnp.int32) if steps.task is None else steps.task,
            parts=self.parts(params),
            separate_value=self.network.separate_value,
            _spec=self.spec,
            _meaning=self.outputs,
            _width=self.needs.width,
        )
        return prediction, {name: tower.memory for name, tower in towers.items()}

    def parts(self, params: Tree) -> dict[str, Any]:
        return self.own_parts.bind(params["parts"]) if "parts" in params else {}

    def stop_gradient(self, params: Tree, *names: str) -> Tree:
        stopped, pieces = places.find(params, names), places.by_place(params)
        return places.nest(pieces | {place: jax.lax.stop_gradient(pieces[place]) for place in stopped})

    def step(self, params: Tree, step: TimeStep, memory: Tree) -> tuple[Prediction, Tree]:
        """Predicts for `[N]` steps. It is an unroll of length one, so that actor and learner cannot differ."""
        prediction, memory = self.unroll(params, jax.tree.map(lambda x: x[None], step), memory)
        return prediction[0], memory

    def blank_memory(self, rows: int) -> Tree:
        """Zeros of the memory's shape. They serve before a first step, which replaces them."""
        return jax.tree.map(lambda x: np.zeros((rows, *x.shape[1:]), x.dtype), self._memory_shapes)

    def trainable(self, params: Tree) -> dict[str, Tree]:
        """What optimisers change: `{"weights": ..., "parts": ...}` without whatever is frozen or constant."""
        pieces = places.by_place(params).items()
        kept = {place: x for place, x in pieces if place not in self.frozen and not places.is_constant(place)}
        return {"weights": {}, "parts": {}} | places.nest(kept)

    def with_trainable(self, params: Tree, trainable: dict[str, Tree]) -> Tree:
        """The parameters with those replaced."""
        return places.nest(places.by_place(params) | places.by_place(trainable | {"normalizer": params["normalizer"]}))

    def constrain(self, params: Tree) -> Tree:
        """Brings weights that an update has taken out of their range back to its edge."""
        if self.network.head is not None:
            return params
        towers = params["weights"].items()
        return params | {"weights": {name: x | {"head": with_log_std_in_range(x["head"])} for name, x in towers}}

    def _create_network(self, rows: int, key: jax.Array) -> tuple[Tree, Tree]:
        """New parameters without the agent's own parts, and the memory of `rows` envs."""
        moments = self.normalizer.initial_moments()
        inputs = self._inputs(moments, jax.tree.map(jnp.asarray, self.spec.blank_step(rows)))
        weights, memory = {}, {}
        for name, tower_key in zip(self._tower_names, jax.random.split(key, len(self._tower_names)), strict=True):
            weights[name], memory[name], features = self.tower.init(tower_key, *inputs)
        if self.needs.further_outputs:
            weights[self._tower_names[-1]] |= self._further.init(jax.random.fold_in(key, _FURTHER_STREAM), features)
        return {"weights": weights, "normalizer": moments}, memory

    def _create_parts(self, key: jax.Array) -> dict[str, Tree]:
        return {"parts": self.own_parts.init(jax.random.fold_in(key, _PARTS_STREAM))} if self.own_parts.declared else {}

    def _further_outputs(self, weights: Tree, features: jax.Array) -> dict[str, jax.Array]:
        return self._further.apply(weights, features) if self.needs.further_outputs else {}

    def _inputs(self, moments: Tree, rows: TimeStep) -> tuple[Tree, list[jax.Array]]:
        """The torso's input, and what is appended to its features."""
        side_inputs = []
        if self.network.previous_action:
            side_inputs.append(distribution.action_features(self.spec, rows.previous_action))
        if self.network.previous_reward:
            side_inputs.append(torsos.signed_log(rows.reward)[:, None])
        side_inputs = [jnp.where(rows.first[:, None], 0.0, x) for x in side_inputs]
        return self.normalizer.standardize(moments, rows.observation), side_inputs
