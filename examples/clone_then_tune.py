"""Clones behaviour from logged data, and then goes on with reinforcement learning from the cloned weights."""

import sys

import gymnasium as gym
import jax
import numpy as np
import optax

import oribi

ENV = "CartPole-v1"
steps = int(sys.argv[1]) if sys.argv[1:] else 100_000

# The log comes from a controller that minds the pole but not the cart. Yours might come from np.load.
env, observations, actions = gym.make(ENV), [], []
observation, _ = env.reset(seed=0)
for _ in range(2_000):
    observations.append(observation)
    actions.append(int(observation[3] > 0))
    observation, _, terminated, truncated, _ = env.step(actions[-1])
    if terminated or truncated:
        observation, _ = env.reset()

# Without a normaliser, the network's inputs stay what they were in cloning.
network = oribi.Network(normalize_observations=False)
with oribi.Trainer(oribi.PPO(), ENV, network=network, quiet=True) as trainer:
    policy = trainer.policy  # It has not trained yet.
observations, actions = np.stack(observations), policy.encode_action(np.array(actions))
optimizer = optax.adam(3e-3)


def loss(params):
    prediction, _ = policy.apply(params, observations)
    return -prediction.policy.log_prob(actions).mean()


@jax.jit
def update(params, state):
    changes, state = optimizer.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, changes), state


params, state = policy.params, optimizer.init(policy.params)
for _ in range(200):
    params, state = update(params, state)
clone = policy.with_params(params)
print("mean return of the clone", oribi.evaluate(clone, ENV).mean)

run = oribi.train(oribi.PPO(), ENV, network=network, init_from=clone, steps=steps)
print("mean return after tuning", oribi.evaluate(run.policy, ENV).mean)
