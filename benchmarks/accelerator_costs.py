"""What an accelerator's paths cost the host, on 8 simulated devices that pass for GPUs.

It prints the CPU time of acting and the updates of each agent on 1 and on 8 devices, and the time of R2D2's batches.
"""

import logging
import statistics
import sys
import threading
import time

import jax
import numpy as np

import oribi
from oribi.experiments.bench.probes import act_for_a_round, first_batch, rate, started

jax.config.update("jax_num_cpu_devices", 8)
jax.default_backend = lambda: "gpu"
logging.getLogger("oribi").setLevel(logging.ERROR)
SMALL = oribi.Network(convolutions=[(4, 8, 8)], dense=[16])  # A simulated device's work would hide the host's.


def acting():
    for env, network in (("CartPole-v1", None), ("Pong-v5", SMALL)):
        costs = []
        for devices in (1, 8):
            with started(oribi.Impala(), env, network, devices=devices) as (_, loop):
                costs.append(1e6 / rate(lambda: act_for_a_round(loop), 3, clock=time.process_time))
        print(f"acting on {env}: {costs[0]:.1f} and {costs[1]:.1f} CPU-microseconds a step, {costs[1] / costs[0]:.2f}x")


def updates():
    steady = {"optimizer_epsilon": 1e-3}  # A tiny one would magnify rounding in tiny gradients.
    agents = [kind(**steady) for kind in (oribi.Impala, oribi.A3C, oribi.PPO, oribi.R2D2)]
    for agent in [*agents, oribi.SAC(replay_ratio=8, **steady)]:
        env = "Pendulum-v1" if isinstance(agent, oribi.SAC) else "CartPole-v1"
        runs = [oribi.train(agent, env, steps=4000, devices=devices, quiet=True) for devices in (1, 8)]
        one, eight = (
            np.concatenate([np.ravel(x) for x in jax.tree.leaves(run.policy.params["weights"])]) for run in runs
        )
        counts = [run.metrics[-1]["updates"] for run in runs]
        print(f"{type(agent).__name__}: {counts} updates, weights within {abs(one - eight).max():.0e}", flush=True)


def replay():
    """The paper's batch and memory, from a replay that is small enough to fill quickly."""
    agent = oribi.R2D2(replay_capacity=40_000, replay_min_size=16_000)
    with started(agent, "Pong-v5", SMALL, preset="paper", num_envs=32, devices=1) as (_, loop):
        source, times, threads = loop.batch_source, [], set()
        first_batch(loop)
        loop.collector.close()
        draw = source._draw

        def timed_draw():
            threads.add(threading.current_thread().name)
            began = time.perf_counter()
            drawn = jax.block_until_ready(draw())
            times.append(time.perf_counter() - began)
            return drawn

        for _ in range(20):
            drawn = source._submit(timed_draw).result()
    megabytes = drawn.stacks.frames.nbytes / 1e6
    print(f"an R2D2 batch: {megabytes:.0f} MB of frames in {1e3 * statistics.median(times):.0f} ms, in {threads}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("acting", "updates", "replay"):
        globals()[part]()
