"""Small envs whose right behaviour is known. Worker processes import this file, so it imports no JAX."""

import copy
import os
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

UNIT = spaces.Box(-1, 1, (2,))
ACTION_SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "multi": spaces.MultiDiscrete([3, 1, 2]),
    "mixed": spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(-2, 3, (2,))),
}
IMAGES = {"observation_space": spaces.Box(0, 255, (2, 20, 20), np.uint8)}


class Sampler(gym.Env):
    """Shows samples of any space, and raises on an action outside its own."""

    def __init__(self, observation_space=UNIT, action_space=None, lengths=(1, 2, 9), delay=0.0):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = spaces.Discrete(3) if action_space is None else action_space
        self.lengths, self.delay = lengths, delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.choice(self.lengths)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        time.sleep(self.delay * os.urandom(1)[0] / 255)
        self.left -= 1
        terminal = bool(self.np_random.integers(2))
        ended = self.left == 0
        reward = self.np_random.normal()
        return self.observation_space.sample(), reward, ended and terminal, ended and not terminal, {"left": self.left}


class Cue(gym.Env):
    """Shows one of two cues, and `delay` steps later pays 1 for the matching action. Chance is 0.5."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def __init__(self, delay=7):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return np.array([2 * self.cue - 1, self.delay == 0], np.float32), {}

    def step(self, action):
        asked, self.time = self.time == self.delay, self.time + 1
        return np.array([0, self.time == self.delay], np.float32), float(asked and action == self.cue), asked, False, {}


class Mission(gym.Env):
    """The words alone decide the right action."""

    ORDERS = ("go to the red door", "go to the blue door", "pick up the red key")
    observation_space = spaces.Dict(mission=spaces.Text(24, charset="abcdefghijklmnopqrstuvwxyz "), noise=UNIT)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.order = int(self.np_random.integers(3))
        self.observation = {"mission": self.ORDERS[self.order], "noise": self.np_random.uniform(-1, 1, 2)}
        return self.observation, {}

    def step(self, action):
        return self.observation, float(action == self.order), True, False, {}


class Masked(gym.Env):
    """Raises on an illegal action. The second state has one legal action, and the final state none."""

    MASKS = ([1, 0, 1, 1], [0, 1, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0])
    action_space = spaces.Discrete(4)

    def __init__(self, where="observation"):
        self.where = where
        self.observation_space = spaces.Dict(state=spaces.Discrete(4))
        if where == "observation":
            self.observation_space["action_mask"] = spaces.MultiBinary(4)

    def show(self):
        shown = {"observation": {"state": self.state}, "info": {}}
        shown[self.where]["action_mask"] = np.array(self.MASKS[self.state], np.int8)
        return shown["observation"], shown["info"]

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return self.show()

    def step(self, action):
        assert self.MASKS[self.state][action], "illegal action"
        self.state += 1
        observation, info = self.show()
        return observation, -1.0 + 0.5 * (action == 0), self.state == 3, False, info


class Corridor(gym.Env):
    """One state with one legal action, which costs 1, for ever. A time limit cuts it every `limit` steps."""

    observation_space, action_space = UNIT, spaces.Discrete(2)

    def __init__(self, limit=2, final_info=None):
        self.limit, self.final_info = limit, final_info

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return [1, 1], {"action_mask": [1, 0]}

    def step(self, action):
        self.time += 1
        cut = self.time == self.limit
        info = self.final_info if cut and self.final_info is not None else {"action_mask": [1, 0]}
        return [1, 1], -1.0, False, cut, info


class Counter(gym.Env):
    """Counts its steps, pays 1 for each and is truncated at `limit`. `at` is where `misbehave` takes over."""

    observation_space, action_space = spaces.Dict(count=spaces.Box(0, np.inf, (1,))), spaces.Discrete(2)

    def __init__(self, limit=3, at=None, how=None, once_in=None, trace=None, index=0):
        self.limit, self.at, self.how, self.once_in, self.trace, self.index = limit, at, how, once_in, trace, index
        self.total = 0
        self.note("made")

    def note(self, event):
        if self.trace:
            Path(self.trace, f"{event}-{os.getpid()}-{self.index}").touch()

    def reset(self, *, seed=None, options=None):
        if self.how == "reset raises":
            raise RuntimeError("no licence for the simulator")
        if self.how == "slow start" and seed is not None:
            time.sleep(1.0)
        self.count = 0
        return {"count": [0]}, {}

    def step(self, action):
        self.count, self.total = self.count + 1, self.total + 1
        info = {"index": self.index, "jax": "jax" in sys.modules}
        result = [{"count": np.array([self.count], np.float64)}, 1, False, self.count == self.limit, info]
        if self.total == self.at and self.index == 0 and not (self.once_in and Path(self.once_in).exists()):
            if self.once_in:
                Path(self.once_in).touch()
            self.misbehave(result)
        return tuple(result)

    def misbehave(self, result):
        match self.how:
            case "raises":
                raise ZeroDivisionError("the simulator broke")
            case "exits":
                os._exit(3)
            case "sleeps":
                self.note("asleep")
                time.sleep(600)
            case "nan":
                result[0] = {"count": [np.nan]}
            case "shape":
                result[0] = {"count": [1, 2]}
            case "infinite":
                result[1] = np.inf

    def close(self):
        self.note("closed")
