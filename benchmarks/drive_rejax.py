"""Rejax's PPO with one pass over each sample, without logs, evaluation or checkpoints. Compiling is not timed.

Usage: drive_rejax.py WORKLOAD SECONDS [seed=N]
"""

import json
import time

import jax
from meter import JAX_WORKLOADS, age, jax_steps, parse_args, peak_megabytes
from rejax import PPO


def main():
    workload, seconds, given = parse_args(seed=0)
    (env, seeds), steps = JAX_WORKLOADS[workload], jax_steps(workload, seconds) // 2
    ppo = PPO.create(
        env=env,
        total_timesteps=steps,
        eval_freq=steps,
        num_envs=64,
        num_steps=32,
        num_epochs=1,
        num_minibatches=1,
        learning_rate=2e-3,
        skip_initial_evaluation=True,
        agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
    ).replace(eval_callback=lambda algorithm, state, key: state.global_step)
    keys = jax.random.split(jax.random.PRNGKey(given["seed"]), seeds)
    train, argument = (jax.vmap(ppo.train), keys) if seeds > 1 else (ppo.train, keys[0])
    compiled = jax.jit(train).lower(argument).compile()
    startup, began = age(), time.monotonic()
    state, _ = jax.block_until_ready(compiled(argument))
    window = time.monotonic() - began
    rate = float(state.global_step.sum()) / window
    result = {"steps_per_second": round(rate), "startup_seconds": round(startup, 1), "peak_rss_mb": peak_megabytes()}
    print(json.dumps({"workload": workload, "peer": "rejax", "window_seconds": round(window, 1)} | result))


if __name__ == "__main__":
    main()
