"""Which agent a saved policy acts with: one of Oribi's wherever that decides alike, so that it loads anywhere."""

import contextlib
import logging

import jax

from oribi.agents import R2D2, SAC, Agent, Context, Impala
from oribi.errors import OribiError
from oribi.networks import Prediction
from oribi.networks.built_model import BuiltModel
from oribi.networks.needs import Q_OUTPUTS, Outputs
from oribi.runtime.serving.serving import fingerprint, has_own_noise

_DECIDING_METHODS = ("act", "learned_value", "unscaled_value")
_log = logging.getLogger("oribi")


class PlainAgent(Agent):
    """Samples its policy, or takes the best Q-value. It never learns."""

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
    """A stand-in, or the agent itself if it decides in a way of its own."""
    stand_in = _nearest_stand_in(agent, model)
    parent = Agent if isinstance(stand_in, PlainAgent) else type(stand_in)
    own_methods = {name for name in _DECIDING_METHODS if getattr(type(agent), name) is not getattr(parent, name)}
    if type(agent).own_parts is not parent.own_parts and stand_in.own_parts(model):
        return agent  # The stand-in's parts would not fit the stored ones.
    if not own_methods:
        return stand_in
    if "act" in own_methods and model.outputs in Q_OUTPUTS and has_own_noise(model, agent):
        _log.warning(
            f"{type(agent).__name__}.act draws random numbers of its own, which count as exploration, so its saved "
            "policy takes the best Q-value instead. To keep its act, draw none where context.exploring is false."
        )
        return stand_in
    decide_alike = all(
        fingerprint(model, agent, greedy=greedy) == fingerprint(model, stand_in, greedy=greedy)
        for greedy in (False, True)
    )
    return stand_in if decide_alike else agent


def _nearest_stand_in(agent: Agent, model: BuiltModel) -> Agent:
    for kind in STAND_INS.values():
        if isinstance(agent, kind):
            with contextlib.suppress(OribiError):  # A subclass may give a setting another type.
                stand_in = kind(**{name: getattr(agent, name) for name in kind.model_fields})
                if stand_in.outputs() == model.outputs:
                    return stand_in
    return PlainAgent(meaning=model.outputs)
