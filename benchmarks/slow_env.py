"""A Python env that takes 1 ms of CPU a step."""

import time

import gymnasium as gym
import numpy as np


class SlowEnv(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        until = time.thread_time() + 1e-3
        while time.thread_time() < until:
            pass
        self.steps += 1
        return np.zeros(4, np.float32), float(action), False, self.steps == 200, {}
