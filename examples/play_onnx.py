"""Plays games with an exported policy. It needs neither JAX nor Oribi: pip install onnxruntime gymnasium.

oribi export runs/cartpole policy.onnx
python play_onnx.py policy.onnx CartPole-v1
"""

import sys

import gymnasium as gym
import numpy as np
import onnxruntime

TYPES = {"tensor(float)": np.float32, "tensor(int32)": np.int32, "tensor(uint8)": np.uint8, "tensor(bool)": bool}


def play(session, env, seed):
    """One game's return, in an env whose observation and action are one array each."""
    # The batch has one row, and everything starts at zero.
    inputs = {x.name: np.zeros((1, *x.shape[1:]), TYPES[x.type]) for x in session.get_inputs()}
    output_names = [x.name for x in session.get_outputs()]
    rng = np.random.default_rng(seed)
    observation, info = env.reset(seed=seed)
    reward, total, first, done = 0.0, 0.0, True, False
    while not done:
        # A policy has only those of these inputs that it reads.
        known = {"observation": observation, "reward": reward, "first": first, "action_mask": info.get("action_mask")}
        for name in known.keys() & inputs.keys():
            inputs[name][0] = known[name]
        if "noise" in inputs:
            inputs["noise"] = rng.standard_normal(inputs["noise"].shape, np.float32)

        outputs = dict(zip(output_names, session.run(output_names, inputs), strict=True))
        # Each output next_X is the input X of the next step.
        inputs |= {name.removeprefix("next_"): x for name, x in outputs.items() if name.startswith("next_")}

        observation, reward, terminated, truncated, info = env.step(outputs["action"][0])
        total, first, done = total + reward, False, terminated or truncated
    return total


if __name__ == "__main__":
    session, env = onnxruntime.InferenceSession(sys.argv[1]), gym.make(sys.argv[2])
    for seed in range(3):
        print(f"return {play(session, env, seed):.1f}")
