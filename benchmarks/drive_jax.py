"""Oribi's compiled loop, with its logs and checkpoints. The time runs from the first report until all is saved.

Usage: drive_jax.py WORKLOAD SECONDS [agent=ppo] [setting=value ...]
"""

import json
import tempfile
import threading
import time
from pathlib import Path

from meter import JAX_WORKLOADS, age, jax_steps, parse_args, peak_megabytes

CONFIG = Path(__file__).parent / "jax_envs.toml"


def note_first_report(log, times):
    while not (log.exists() and log.stat().st_size):
        time.sleep(0.005)
    times += [time.monotonic(), age()]


def main():
    workload, seconds, given = parse_args(agent="impala", seed=0)
    (env, seeds), steps = JAX_WORKLOADS[workload], jax_steps(workload, seconds)

    import oribi
    from oribi.experiments import cli

    cli.prepare_process()
    from oribi.experiments.cli import train
    from oribi.settings import given_values

    first_seed, words = given.pop("seed") * seeds, [given.pop("agent"), f"--env={env}", f"--config={CONFIG}"]
    words += [f"--{name}={value}" for name, value in ({"steps": steps, "report_every": 100_000} | given).items()]
    _, (agent, network, settings) = train.read_run("train", words)
    with tempfile.TemporaryDirectory() as out:
        log, times = Path(out) / f"seed{first_seed}" / "metrics.jsonl", []
        threading.Thread(target=note_first_report, args=(log, times), daemon=True).start()
        each = range(first_seed, first_seed + seeds)
        runs = oribi.train_seeds(agent, env, seeds=each, network=network, out=out, **given_values(settings))
        window = time.monotonic() - times[0]
    rate = sum(run.steps - run.metrics[0]["step"] for run in runs) / window
    result = {"steps_per_second": round(rate), "startup_seconds": round(times[1], 1), "peak_rss_mb": peak_megabytes()}
    print(json.dumps({"workload": workload, "peer": "oribi", "window_seconds": round(window, 1)} | result))


if __name__ == "__main__":
    main()
