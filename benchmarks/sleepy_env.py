"""A Python env that sleeps for 10 ms a step, as one would that waits for a simulator."""

import time

import gymnasium as gym
import numpy as np


class SleepyEnv(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        time.sleep(0.01)
        self.steps += 1
        return np.zeros(4, np.float32), float(action), False, self.steps == 200, {}
