"""How fast a fleet is as it grows, and beside RLlib's IMPALA. Run it with nothing else on the machine.

Each measurement has a cluster of its own on this machine, which declares a CPU for each actor.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from compare import HERE, measure

UNROLL = 20
NAMES = {"oribi": "Oribi", "rllib": "RLlib"}


def measure_fleet(workload, actors, envs, seconds, seed):
    total = actors * envs
    settings = {"remote_actors": actors, "ray_address": "auto", "num_envs": total, "batch_size": total, "seed": seed}
    if workload == "sleepy":  # with the sizes of the workload `cartpole`
        settings |= {"env": "sleepy_env:SleepyEnv", "unroll_length": UNROLL, "config": HERE / "cartpole.toml"}
    driver = [sys.executable, HERE / "drive_oribi.py", {"sleepy": "slow-env"}.get(workload, workload), str(seconds)]
    cluster = [sys.executable, HERE.parent / "tests/local_ray.py", str(actors)]
    words = [*cluster, *driver, *(f"{name}={value}" for name, value in settings.items())]
    result = subprocess.run(words, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"Oribi failed on {workload}:\n{result.stderr[-3000:]}")
    line = result.stdout.splitlines()[-1]
    print(line, file=sys.stderr)
    return json.loads(line)


def measure_one(system, actors, seed, options):
    if system == "oribi":
        return measure_fleet(options.workload, actors, options.envs, options.seconds, seed)
    sizes = {"runners": actors, "envs": options.envs, "unroll": UNROLL, "batch": actors * options.envs * UNROLL}
    return measure("rllib", options.workload, options.seconds, options.environments, seed=seed, **sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["sleepy", "pong"])
    parser.add_argument("--actors", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--envs", type=int, default=1, help="For each actor.")
    parser.add_argument("--rllib", action="store_true", help="Run RLlib too, in turn with Oribi.")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=10, help="Length of each measurement.")
    parser.add_argument("--environments", type=Path, default=HERE.parent / ".venv-peers", help="Where RLlib goes.")
    options = parser.parse_args()
    print("| actors | system | steps/s: median (range) | for each actor | Oribi / it |\n" + "| --- " * 5 + "|")
    for actors in options.actors:
        rates = {system: [] for system in ["oribi", "rllib"][: 1 + options.rllib]}
        for seed in range(1, options.repeats + 1):
            for system, own in rates.items():
                own.append(measure_one(system, actors, seed, options)["steps_per_second"])
        for system, own in rates.items():
            median = statistics.median(own)
            figure, ratio = (
                f"{median:,.0f} ({min(own):,.0f} to {max(own):,.0f})",
                statistics.median(rates["oribi"]) / median,
            )
            print(f"| {actors} | {NAMES[system]} | {figure} | {median / actors:,.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
