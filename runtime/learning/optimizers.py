"""The optimisers of a run: one for the network, and one for each of the agent's own parts."""

import jax
import optax

from oribi.agents import Agent, Context
from oribi.errors import OribiError, suggestion
from oribi.networks.built_model import BuiltModel
from oribi.trees import Tree

Trainable = dict[str, Tree]  # as from `BuiltModel.trainable`
States = tuple[optax.OptState, dict[str, optax.OptState]]  # the network's, and the parts'


class Optimizers:
    """They are built anew inside each update."""

    def __init__(self, agent: Agent, model: BuiltModel, context: Context) -> None:
        self._usual, self._chosen = agent.make_optimizer(context), agent.part_optimizers(context)
        for name in self._chosen:
            if name not in model.own_parts.declared:
                hint = suggestion(name, model.own_parts.declared)
                raise OribiError(
                    f"{type(agent).__name__}.part_optimizers names {name!r}, but own_parts does not.{hint}"
                )

    def init(self, trainable: Trainable) -> States:
        """Their first states."""
        weights = trainable["weights"]
        parts = {name: self._for(part, name).init(part) for name, part in trainable["parts"].items()}
        return self._for(weights).init(weights), parts

    def update(self, trainable: Trainable, gradient: Trainable, states: States) -> tuple[Trainable, States]:
        """The weights and the states after one step."""
        network_state, part_states = states[0], dict(states[1])
        weights, network_state = self._step(trainable["weights"], gradient["weights"], network_state)
        parts = {}
        for name, part in trainable["parts"].items():
            parts[name], part_states[name] = self._step(part, gradient["parts"][name], part_states[name], name)
        return {"weights": weights, "parts": parts}, (network_state, part_states)

    def _step(self, weights: Tree, gradient: Tree, state: Tree, part: str | None = None) -> tuple[Tree, Tree]:
        changes, state = self._for(weights, part).update(gradient, state, weights)
        return optax.apply_updates(weights, changes), state

    def _for(self, weights: Tree, part: str | None = None) -> optax.GradientTransformation:
        if not jax.tree.leaves(weights):  # All of it is frozen.
            return optax.identity()
        return self._usual if part is None else self._chosen.get(part, self._usual)
