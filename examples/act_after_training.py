"""An env on the old gym API, in a script with no __main__ guard, and a recurrent policy that needs no state from you.

python examples/act_after_training.py [STEPS]
"""

import sys

from gymnasium.spaces import Box

import oribi


class Echo:
    """Pays minus the distance between the observation and the action. Doing nothing returns -25."""

    def __init__(self, config):
        self.observation_space = Box(-config["range"], config["range"], (1,))
        self.action_space = Box(-5, 5, (1,))

    def reset(self):
        self.steps = 0
        self.shown = self.observation_space.sample()
        return self.shown

    def step(self, action):
        reward = -abs(self.shown - action)
        self.steps += 1
        self.shown = self.observation_space.sample()
        return self.shown, reward, self.steps == 10, {}


steps = int(sys.argv[1]) if len(sys.argv) > 1 else 400_000
network = oribi.Network(memory="lstm", memory_size=256, previous_action=True, previous_reward=True)
policy = oribi.train(oribi.Impala(), Echo, steps=steps, network=network, env_kwargs={"range": 5}).policy
print(f"greedy return {oribi.evaluate(policy, Echo, episodes=100, greedy=True, env_kwargs={'range': 5}).mean:.2f}")

env = Echo({"range": 3})
policy.reset()
observation, reward, done, total = env.reset(), 0.0, False, 0.0
while not done:
    observation, reward, done, _ = env.step(policy.act(observation, reward, greedy=True))
    total += reward.item()
print(f"return on a narrower range {total:.2f}")
