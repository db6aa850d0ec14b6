"""Memory and memory maps over many calls of train and evaluate in one process: many_runs.py [CALLS]"""

import gc
import sys

import jax
import psutil

import oribi

jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
calls, process = int(sys.argv[1]) if sys.argv[1:] else 200, psutil.Process()
agents = [oribi.Impala(), oribi.PPO(), oribi.A3C(), oribi.R2D2()]
for call in range(1, calls + 1):
    # An unroll on envpool takes seconds to compile and cannot be cached, so only every 21st call has one.
    envs = {} if call % 21 == 0 else {"backend": "gymnasium", "workers": 0}
    network = oribi.Network(dense=[8], separate_value=False)
    run = oribi.train(
        agents[call % len(agents)], "CartPole-v1", steps=300, seed=call, network=network, quiet=True, **envs
    )
    oribi.evaluate(run.policy, "CartPole-v1", episodes=1, max_steps=500)
    if call % max(1, calls // 10) == 0:
        gc.collect()
        maps = len(process.memory_maps(grouped=False))
        print(f"call {call}: {process.memory_info().rss / 2**20:,.0f} MiB, {maps:,} memory maps", flush=True)
