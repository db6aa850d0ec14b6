"""What a reward wrapper costs IMPALA on Pong: python benchmarks/wrapper_cost.py [ROUNDS]

Three trainers are open at once, and take turns of one report each, so all meet the same load on the machine.
"""

import contextlib
import functools
import sys

import gymnasium as gym
import numpy as np
from turns import take_turn

import oribi
from oribi.experiments import cli

STEPS_A_TURN = 640  # one unroll of every env, and one update
WRAPPERS = {
    "no wrapper": [],
    "a wrapper for single envs": [functools.partial(gym.wrappers.TransformReward, func=lambda reward: 2 * reward)],
    "a vector wrapper": [functools.partial(gym.wrappers.vector.TransformReward, func=lambda rewards: 2 * rewards)],
}


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if sys.argv[1:] else 30
    cli.keep_freed_memory()  # as the command line does
    cli.tune_allocator("Pong-v5", "auto")
    agent, network = oribi.Impala(unroll_length=20, batch_size=32), oribi.Network(torso="nature")
    settings = {"num_envs": 32, "atari_protocol": "envpool", "report_every": 1, "lag": 0, "quiet": True}
    with contextlib.ExitStack() as trainers:
        runs = [
            iter(trainers.enter_context(oribi.Trainer(agent, "Pong-v5", network=network, wrappers=own, **settings)))
            for own in WRAPPERS.values()
        ]
        seconds = np.array([[take_turn(reports) for reports in runs] for _ in range(rounds + 2)])[2:] / STEPS_A_TURN
    for position, label in enumerate(WRAPPERS):
        wall, cpu = np.median(seconds[:, position], axis=0) * 1e6
        extra_wall, extra_cpu = np.median(seconds[:, position] / seconds[:, 0], axis=0) - 1
        print(f"{label:<26} {wall:4.0f} us a step ({extra_wall:+.1%}), {cpu:4.0f} us of CPU ({extra_cpu:+.1%})")
