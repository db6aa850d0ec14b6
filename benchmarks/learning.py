"""Trains with presets and prints the table of docs/results.md. Give words to run only the rows that contain them."""

import sys
from pathlib import Path

import oribi

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
ALL = [oribi.Impala, oribi.A3C, oribi.PPO, oribi.R2D2]
TASKS = [  # env, agents, memory, steps, seeds
    ("CartPole-v1", [oribi.Impala], "none", 500_000, 5),
    ("CartPole-v1", ALL[1:], "none", 500_000, 3),
    ("Pendulum-v1", ALL[:3], "none", 1_000_000, 1),
    ("toy_envs:Cue", [oribi.Impala], "lstm", 60_000, 5),
    ("toy_envs:Cue", ALL[1:], "lstm", 60_000, 1),
    ("toy_envs:Cue", [oribi.Impala], "none", 60_000, 1),
    ("popgym-PositionOnlyCartPoleEasy-v0", [oribi.Impala, oribi.R2D2], "lstm", 400_000, 1),
    ("MiniGrid-DoorKey-6x6-v0", [oribi.Impala], "none", 1_500_000, 1),
    ("MiniGrid-Empty-8x8-v0", ALL[1:], "none", 150_000, 1),
    ("MiniGrid-MemoryS7-v0", [oribi.Impala], "lstm", 1_000_000, 1),
]

for env, agents, memory, steps, seeds in TASKS:
    for agent in agents:
        label = f"| {env} | {agent.__name__} | {memory} | {steps:,} |"
        if all(word in label for word in sys.argv[1:]):
            returns = []
            for seed in range(seeds):
                run = oribi.train(
                    agent(), env, network=oribi.Network(memory=memory), steps=steps, seed=seed, quiet=True
                )
                returns.append(f"{oribi.evaluate(run.policy, env, episodes=100).mean:.3g}")
            print(f"{label} {', '.join(returns)} |", flush=True)
