"""Agents as users write them, where a stored run can import them."""

import flax.linen as nn
import jax.numpy as jnp
import optax

import oribi
from oribi.agents import Loss, Module, Needs, Replay


class Gentle(oribi.Impala):
    """Acts in a way of its own, through a part of its own."""

    reach: float = 0.1

    def own_parts(self, model):
        return {"offset": jnp.full((1, model.spaces.action_size), 0.5)}

    def act(self, prediction, context):
        action = prediction.parts["offset"] + self.reach * jnp.tanh(prediction.policy.sample(context.key))
        return action, {"log_prob": prediction.policy.log_prob(action)}


class Everything(oribi.Agent):
    """Has each kind of part and output, and a loss that draws no random numbers."""

    replays: bool = False
    stopped: tuple[str, ...] = ()

    def replay(self):
        return Replay(capacity=200, min_size=0, ratio=1, period=self.unroll_length) if self.replays else None

    def network_needs(self, spaces, network):
        return Needs(settings={"previous_reward": True}, further_outputs={"next_action": spaces.action_size})

    def own_parts(self, model):
        example = model.example
        return {"rewards": Module(nn.Dense(1), example.torso_features), "scale": 1.0, "slow": {"a": jnp.ones(2)}}

    def part_optimizers(self, context):
        return {"slow": optax.sgd(0.25)}

    def loss(self, model, params, state, batch, context):
        prediction, _ = model.unroll(model.stop_gradient(params, *self.stopped), batch.steps, batch.memory)
        now, parts = prediction[:-1], prediction.parts
        per_step = (parts["scale"] * parts["rewards"](now.torso_features)[..., 0] - batch.rewards) ** 2
        per_step += ((now.further_outputs["next_action"] - batch.actions) ** 2).sum(-1)
        per_step += now.value**2 - now.policy.log_prob(batch.actions) + parts["slow"]["a"].sum()
        return Loss(per_step, {"scale": parts["scale"], "step": -jnp.ones(()), "loss": jnp.zeros(())})


def subclass(parent, **methods):
    """A class named Mine with those methods. Each gets `super()` as its second argument."""

    def bound(method):
        return lambda self, *arguments, **keywords: method(self, super(kind, self), *arguments, **keywords)

    kind = type("Mine", (parent,), {"__module__": __name__} | {name: bound(each) for name, each in methods.items()})
    return kind
