"""Memory and memory maps over many calls of train and evaluate in one process: many_runs.py [CALLS]"""

import gc
import sys

import psutil

import oribi

calls, process = int(sys.argv[1]) if sys.argv[1:] else 200, psutil.Process()
agents = [oribi.Impala(), oribi.PPO(), oribi.A3C(), oribi.R2D2()]
for call in range(1, calls + 1):
    run = oribi.train(agents[call % len(agents)], "CartPole-v1", steps=3000, seed=call, quiet=True)
    oribi.evaluate(run.policy, "CartPole-v1", episodes=1)
    if call % max(1, calls // 10) == 0:
        gc.collect()
        maps = len(process.memory_maps(grouped=False))
        print(f"call {call}: {process.memory_info().rss / 2**20:,.0f} MiB, {maps:,} memory maps", flush=True)
