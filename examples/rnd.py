"""IMPALA with random network distillation (Burda et al. 2019): an intrinsic reward, and a second value for it."""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import oribi
from oribi.agents import ActorCritic, Module, Needs, losses


class Embedding(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(32)(nn.relu(nn.Dense(64)(x)))


def flat_observation(prediction):
    leaves = jax.tree.leaves(prediction.observation)
    return jnp.concatenate([x.reshape(*prediction.value.shape, -1).astype(jnp.float32) for x in leaves], axis=-1)


class RND(ActorCritic):
    intrinsic_weight: float = 1.0
    """Weight of the intrinsic advantage."""
    intrinsic_discount: float = 0.95
    """Discount of the intrinsic reward."""

    def network_needs(self, spaces, network):
        return Needs(settings={"normalize_observations": True}, further_outputs={"intrinsic_value": 1})

    def own_parts(self, model):
        embedding = Module(Embedding(), flat_observation(model.example))
        return {"target": embedding, "predictor": embedding}  # Each gets weights of its own.

    def part_optimizers(self, context):
        return {"target": optax.set_to_zero(), "predictor": optax.adam(3e-4)}

    def initial_state(self, params):
        return super().initial_state(params) | {"novelty": jnp.ones(())}  # ActorCritic keeps this metric's mean.

    def loss(self, model, params, state, batch, context):
        prediction, _ = model.unroll(params, batch.steps, batch.memory)
        reached = flat_observation(prediction[1:])
        errors = prediction.parts["predictor"](reached) - prediction.parts["target"](reached)
        novelty = (errors**2).mean(-1)
        intrinsic_rewards = 0.1 * jax.lax.stop_gradient(novelty) / (state["novelty"] + 1e-8)

        policy = prediction[:-1].policy
        log_probs, actors = policy.log_prob(batch.actions), batch.extras["log_prob"]
        traces = {"valid": batch.valid, "lambda_": self.trace_decay, "advantage_lambda": self.trace_decay}
        # The intrinsic return goes on past a terminal state, so that curiosity does not fear the end of a game.
        values = prediction.further_outputs["intrinsic_value"][..., 0]
        discounts = jnp.full(batch.rewards.shape, self.intrinsic_discount)
        intrinsic = losses.vtrace(values, intrinsic_rewards, discounts, log_probs - actors, **traces)
        extrinsic = (log_probs, actors, policy.entropy(), prediction.value, batch.rewards, batch.discounts)
        terms = losses.impala_loss(*extrinsic, **traces, **self.loss_options(state))

        curiosity = -self.intrinsic_weight * log_probs * intrinsic.advantages
        value_loss = self.value_weight * 0.5 * (intrinsic.targets - values[:-1]) ** 2
        terms = terms._replace(total=terms.total + curiosity + value_loss + novelty)
        return self.summarize(terms, prediction.value[:-1], novelty=novelty)


if __name__ == "__main__":
    steps = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    run = oribi.train(RND(normalize_advantages=False), "MountainCar-v0", steps=steps)
    print("mean return", oribi.evaluate(run.policy, "MountainCar-v0").mean, "(-200 never reaches the flag)")
