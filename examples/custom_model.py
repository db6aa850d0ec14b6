"""Your own torso, head and env.

python examples/custom_model.py [STEPS]
"""

import sys

import flax.linen as nn
import gymnasium as gym

import oribi


class Torso(nn.Module):
    @nn.compact
    def __call__(self, observation):
        return nn.relu(nn.Dense(64)(nn.relu(nn.Dense(64)(observation))))


class Head(nn.Module):
    # Pendulum has one action, and this is 2: the policy is a Gaussian, with a mean and a log standard
    # deviation for each action. Oribi passes the number in, so that nobody has to work it out.
    num_outputs: int

    @nn.compact
    def __call__(self, features):
        outputs = nn.Dense(self.num_outputs, kernel_init=nn.initializers.normal(0.01))(features)
        return outputs, nn.Dense(1)(features)  # The value may be [N] or [N, 1].


class GentlePendulum(gym.Wrapper):
    """Pendulum, with a higher price on torque."""

    def __init__(self, torque_price=0.01):
        super().__init__(gym.make("Pendulum-v1"))
        self.torque_price = torque_price

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward - self.torque_price * action[0] ** 2, terminated, truncated, info


steps = int(sys.argv[1]) if len(sys.argv) > 1 else 500_000
for env in ("Pendulum-v1", GentlePendulum):
    run = oribi.train(oribi.Impala(), env, steps=steps, network=oribi.Network(torso=Torso(), head=Head))
    print(f"return {oribi.evaluate(run.policy, env, episodes=5).mean:.0f}")
