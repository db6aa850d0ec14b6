"""Oribi, through the path that `oribi train` takes, with its logs and checkpoints.

Usage: drive_oribi.py WORKLOAD SECONDS [setting=value ...]
"""

import tempfile
from pathlib import Path

from meter import Meter, parse_args

HERE = Path(__file__).parent
WORKLOADS = {
    "cartpole": f"impala --config {HERE}/cartpole.toml",
    "cartpole-ppo": "ppo --env CartPole-v1 --activation tanh --no-normalize-layers",
    "cartpole-solve": "impala --env CartPole-v1 --steps 500_000 --report-every 2000",
    "pong": f"impala --config {HERE}/pong.toml",
    "atari-gpu": f"impala --config {HERE}/atari_gpu.toml",
    "slow-env": "impala --env slow_env:SlowEnv",
    # Stable-Baselines3's sizes, with no layer norm, and one update of 256 steps for each new one.
    "cheetah-sac": "sac --env HalfCheetah-v4 --dense 256 256 --critic-dense 256 256 --no-layer-norm --batch-size 256 "
    "--unroll-length 1 --replay-ratio 256 --replay-min-size 100",
    # RLlib's driver trains on 32 steps an update, and on about 1.9 steps for each new one.
    "cartpole-dqn-lstm": "r2d2 --env CartPole-v1 --memory lstm --memory-size 64 --dense 64 64 --head-dense 64 "
    "--burn-in 8 --unroll-length 16 --batch-size 2 --n-step 1 --replay-ratio 2 --replay-min-size 1000",
}


def main():
    workload, seconds, given = parse_args()
    meter = Meter(workload, seconds)

    import oribi
    from oribi.experiments import cli

    cli.prepare_process()
    from oribi.experiments.cli import train
    from oribi.settings import given_values

    words = WORKLOADS[workload].split() + [f"--{name}={value}" for name, value in given.items()]
    if not meter.solve:
        words += ["--steps", "1e9", "--report-every", "10000" if workload in ("cartpole", "cartpole-ppo") else "1"]
    env, (agent, network, settings) = train.read_run("train", words)
    cli.tune_allocator(env, settings.backend)
    with (
        tempfile.TemporaryDirectory() as out,
        oribi.Trainer(agent, env, network=network, out=out, **given_values(settings)) as trainer,
    ):
        for report in trainer:
            mean = report["episode_return"] if report["episodes"] >= 100 else None
            if report["updates"] and meter.update(report["step"], mean):
                break
        meter.finish()
    print(meter.line(peer="oribi", settings=given), flush=True)


if __name__ == "__main__":
    main()
