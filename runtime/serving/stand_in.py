"""Which agent a saved policy acts with: one of Oribi's wherever that decides alike, so that it loads anywhere."""

import contextlib

import jax

from oribi.agents import R2D2, SAC, Agent, Context, Impala
from oribi.errors import OribiError
from oribi.networks import Prediction
from oribi.networks.built_model import BuiltModel
from oribi.networks.distribution import EvaluationMode
from oribi.networks.needs import Q_OUTPUTS, Outputs
from oribi.networks.prediction import in_evaluation_mode
from oribi.runtime.monitoring.progress import ZERO_CLOCK
from oribi.runtime.serving.serving import evaluation_context
from oribi.trees import Tree


class PlainAgent(Agent):
    """An agent that samples its policy, or takes the best Q-value. It never learns."""

    meaning: Outputs

    def outputs(self) -> Outputs:
        return self.meaning

    def act(self, prediction: Prediction, context: Context) -> tuple[jax.Array, dict[str, jax.Array]]:
        if self.meaning in Q_OUTPUTS:
            return prediction.epsilon_greedy(context.key, 0.0), {}
        return prediction.policy.sample(context.key), {}


# By the name that a run stores. A3C and PPO decide as the plain agent does.
STAND_INS: dict[str, type[Agent]] = {kind.__name__: kind for kind in (Impala, R2D2, SAC)}


def serving_agent(agent: Agent, model: BuiltModel) -> Agent:
    """The built-in agent that acts as this one does, or else the agent itself."""
    stand_in = _nearest_stand_in(agent, model)
    kind, parent = type(agent), Agent if isinstance(stand_in, PlainAgent) else type(stand_in)
    if kind.own_parts is not parent.own_parts and stand_in.own_parts(model):
        return agent  # The stand-in's parts would not fit the stored ones.
    if kind.learned_value is not parent.learned_value or kind.unscaled_value is not parent.unscaled_value:
        return agent
    samples_q_values = parent is Agent and model.outputs in Q_OUTPUTS  # `Agent.act` would take them for logits.
    inherits_act = kind.act is parent.act and not samples_q_values
    return stand_in if inherits_act or _return_the_same_draw(agent, stand_in, model) else agent


def _return_the_same_draw(agent: Agent, stand_in: Agent, model: BuiltModel) -> bool:
    """Whether both return the very array that `sample` or `epsilon_greedy` gave them, drawn from the same arrays."""
    rows, agreements = model.EXAMPLE_ROWS, []

    def trace(params: Tree) -> None:
        prediction, _ = model.step(params, model.spec.blank_step(rows), model.blank_memory(rows))
        for greedy in (False, True):
            mode, context = EvaluationMode(greedy), evaluation_context(ZERO_CLOCK, jax.random.key(0), rows, greedy)
            actions = [each.act(in_evaluation_mode(prediction, mode, None), context)[0] for each in (agent, stand_in)]
            sources = {id(action): list(map(id, arrays)) for action, arrays in mode.draws}
            agreements.append(sources.get(id(actions[0])) == sources[id(actions[1])])

    jax.eval_shape(trace, model.param_shapes)
    return all(agreements)


def _nearest_stand_in(agent: Agent, model: BuiltModel) -> Agent:
    for kind in STAND_INS.values():
        if isinstance(agent, kind):
            with contextlib.suppress(OribiError):  # A subclass may give a setting another type.
                stand_in = kind(**{name: getattr(agent, name) for name in kind.model_fields})
                if stand_in.outputs() == model.outputs:
                    return stand_in
    return PlainAgent(meaning=model.outputs)
