"""The batch size is free of the number of envs and of devices.

python examples/any_batch_size.py [STEPS]
"""

import sys

import oribi

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000

# Without four accelerators, the first run splits the CPU into four simulated devices.
for unroll_length, batch_size, num_envs, devices in [(20, 25, 64, 4), (16, 32, 1, 4), (16, 32, 64, 1), (20, 25, 1, 1)]:
    agent = oribi.Impala(unroll_length=unroll_length, batch_size=batch_size)
    run = oribi.train(agent, "CartPole-v1", steps=steps, num_envs=num_envs, devices=devices, quiet=True)
    score = run.metrics[-1]["episode_return"]
    print(f"{unroll_length * batch_size} steps a batch, {num_envs} env(s), {devices} device(s): return {score:.0f}")
