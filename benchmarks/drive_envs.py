"""The ceiling: envs alone, with random actions and no network.

Usage: drive_envs.py {cartpole,pong,atari-gpu,slow-env} SECONDS
"""

import multiprocessing
import os
import time

import numpy as np
from meter import Meter, parse_args
from slow_env import SlowEnv

CORES = len(os.sched_getaffinity(0))
MACHADO = {"repeat_action_probability": 0.25, "noop_max": 1, "full_action_space": True}
POOLS = {
    "cartpole": {"task_id": "CartPole-v1", "num_envs": 64, "num_threads": 1},
    "pong": {"task_id": "Pong-v5", "num_envs": 32, "num_threads": CORES},
    "atari-gpu": {"task_id": "Breakout-v5", "num_envs": 128, "num_threads": CORES, **MACHADO},
}


def step_slow_env(seconds):
    env, steps, until = SlowEnv(), 0, time.monotonic() + seconds
    env.reset()
    while time.monotonic() < until:
        env.step(0)
        steps += 1
    return steps


def main():
    workload, seconds, _ = parse_args()
    meter, steps = Meter(workload, seconds), 0
    if workload == "slow-env":
        with multiprocessing.get_context("spawn").Pool(CORES) as processes:
            while not meter.update(steps):
                steps += sum(processes.map(step_slow_env, [1.0] * CORES, chunksize=1))
    else:
        import envpool

        pool = envpool.make_gymnasium(**POOLS[workload])
        pool.reset()
        actions = np.random.default_rng(0).integers(pool.action_space.n, size=(50, len(pool)))
        while not meter.update(steps):
            for row in actions:
                pool.step(row)
            steps += actions.size
    print(meter.line(peer="envs alone"), flush=True)


if __name__ == "__main__":
    main()
