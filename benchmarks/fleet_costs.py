"""What one unroll of a remote actor costs, in CPU time and in bytes. Each gets new parameters, and nothing is learned.

Usage: python tests/local_ray.py 1 python benchmarks/fleet_costs.py
"""

import contextlib
import sys
import time
from pathlib import Path

import oribi
from oribi.experiments.config import RunSettings
from oribi.experiments.setup import set_up

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from local_ray import actor_processes

UNROLL = 20
# Each env's network, and the numbers of envs and of unrolls to measure with.
WORKLOADS = {
    "CartPole-v1": (oribi.Network(dense=(64, 64), separate_value=False), 16, 500),
    "Pong-v5": (oribi.Network(torso="nature"), 16, 30),
}


def measure(env, network, envs, unrolls):
    settings = RunSettings(num_envs=envs, remote_actors=1, ray_address="auto")
    loop = set_up(oribi.Impala(unroll_length=UNROLL, batch_size=envs), env, network, settings).loop
    loop.learner.initialize(seed=0)
    snapshot = loop.learner.snapshot(loop.scheduler.hparams)
    with contextlib.closing(loop.collector) as fleet:
        fleet.start(snapshot, first_step=0)

        def totals_after(rounds):
            for _ in range(rounds):
                fleet.collect(give_up=bool)
                fleet.publish(snapshot._replace(params=dict(snapshot.params)))
            actor = sum(sum(process.cpu_times()[:2]) for process in actor_processes())
            return dict(fleet._rollouts[0].counts), actor, time.process_time()

        (before, *began), (after, *ended) = totals_after(5), totals_after(unrolls)
    done = after["unrolls"] - before["unrolls"]
    times = [f"{1e3 * (end - start) / done:,.1f} ms" for start, end in zip(began, ended, strict=True)]
    sizes = [f"{(after[name] - before[name]) / done / 1e3:,.0f} kB" for name in ("received", "sent")]
    print("| " + " | ".join([f"{env}, {envs} envs x {UNROLL} steps", *times, *sizes]) + " |", flush=True)


if __name__ == "__main__":
    print("| unroll | actor's CPU | learner's CPU | unroll's size | parameters' size |\n" + "| --- " * 5 + "|")
    for env, workload in WORKLOADS.items():
        measure(env, *workload)
