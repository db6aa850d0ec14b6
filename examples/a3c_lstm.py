"""A3C with convolutions, pooling and an LSTM, with no state and no flattened size made by hand.

python examples/a3c_lstm.py [STEPS]
"""

import sys

import gymnasium as gym
import numpy as np

import oribi


class BrightCorner(gym.Env):
    """Four 80x80 frames, of which one corner is lit. Naming the corner pays 1, ten times an episode."""

    observation_space = gym.spaces.Box(0, 255, (4, 80, 80), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def show(self):
        self.corner = self.np_random.integers(4)
        lit = np.arange(4).reshape(1, 2, 2) == self.corner
        return np.kron(lit, np.full((4, 40, 40), 255, np.uint8))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def step(self, action):
        reward, self.steps = float(action == self.corner), self.steps + 1
        return self.show(), reward, self.steps == 10, False, {}


network = oribi.Network(
    convolutions=[(32, 5, 1, 2), (32, 5, 1, 2), (64, 4, 1, 2), (64, 3, 1, 2)],  # channels, kernel, stride, pool
    dense=[],
    memory="lstm",
    memory_size=512,
)
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
agent = oribi.A3C(unroll_length=10, batch_size=2)
run = oribi.train(agent, BrightCorner, steps=steps, network=network, num_envs=4, actors=2, pacing="free")
print(f"return {run.metrics[-1]['episode_return']:.1f} of 10")
