"""Envs as people really write them. Worker processes import this file, so it imports no JAX."""

import os
import random
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Plain(gym.Env):
    """Pays `pay` for each of five steps. Subclasses and tests change one thing."""

    def __init__(self, pay=1.0, index=0):
        self.pay, self.index = pay, index
        self.observation_space, self.action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), self.info()

    def step(self, action):
        self.time, self.action = self.time + 1, action
        return self.observe(), self.pay, self.time == 5, False, self.info()

    def observe(self):
        return np.zeros(self.observation_space.shape, np.float32)

    def info(self):
        return {"index": self.index}

    def get(self, name):
        return getattr(self, name)

    def set_pay(self, pay, times=1):
        self.pay = pay * times
        return self.index

    def fail(self):
        raise ZeroDivisionError("no such level")


class Walk(gym.Env):
    """Every observation, reward, mask and ending depends on the seed and on all actions so far."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(place=spaces.Box(-99, 99, (2,)), time=spaces.Discrete(5))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.normal(size=2).astype(np.float32), 0
        return self.show()

    def step(self, action):
        assert self.mask[action], "illegal action"
        self.place, self.time = self.place + np.float32(action), self.time + 1
        observation, info = self.show()
        terminated = self.np_random.random() < 0.25
        return observation, float(self.place[0]), terminated, self.time == 4, info | {"time": self.time}

    def show(self):
        self.mask = np.arange(3) != self.np_random.integers(3)
        return {"place": self.place, "time": self.time}, {"action_mask": self.mask}


class Observer(Plain):
    """Tells of its process."""

    def __init__(self, index=0):
        super().__init__(index=index)
        self.arguments, self.threads = sys.argv[1:], {threading.get_ident()}

    def step(self, action):
        self.threads.add(threading.get_ident())
        self.pay = np.random.rand() + random.random()
        return super().step(action)


class Fragile(Plain):
    """Breaks once, in env 0's third step. The next `bad_starts` envs then fail to start in the same way."""

    def __init__(self, how, bad_starts=0, index=0):
        super().__init__(index=index)
        self.how, self.level = how, None
        tries = len(list(Path().glob("start-*")))
        if Path("broke").exists() and tries < bad_starts:
            Path(f"start-{tries}").touch()
            self.break_down()

    def break_down(self):
        if self.how == "exits":
            os._exit(3)
        raise ConnectionError("the simulator is down")

    def step(self, action):
        if self.time == 2 and self.index == 0 and not Path("broke").exists():
            Path("broke").touch()
            self.break_down()
        return super().step(action)


class SlowToClose(Plain):
    def close(self):
        time.sleep(self.pay)
        Path(f"closed-{self.index}").touch()
