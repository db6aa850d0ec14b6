"""One recurrent pixel network under two algorithms. It needs `pip install minigrid`.

python examples/change_one_word.py [STEPS]
"""

import sys

import gymnasium as gym
from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

import oribi


def minigrid_pixels():
    """An 11x11 view at 8 pixels a tile is 88x88."""
    return ImgObsWrapper(RGBImgPartialObsWrapper(gym.make("MiniGrid-Empty-5x5-v0", agent_view_size=11), tile_size=8))


network = oribi.Network(
    convolutions=[(32, 3, 5), (64, 3, 5), (128, 3, 2)],
    dense=[1024],
    activation="tanh",
    memory="lstm",
    memory_size=1024,
    previous_action=True,
    previous_reward=True,
    separate_value=True,
)
shared = {"unroll_length": 16, "batch_size": 4, "optimizer": "rmsprop", "max_gradient_norm": 42, "learning_rate": 1e-4}
agents = [
    oribi.Impala(**shared),
    oribi.R2D2(
        **shared,
        dueling=True,
        double_q=True,
        n_step=3,
        target_period=500,
        replay_capacity=50_000,
        replay_ratio=1,
        epsilon_start=1.0,
        epsilon_end=0.1,
        epsilon_steps=10_000,
    ),
]

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 50_000
for agent in agents:
    settings = {"num_envs": 4, "evaluate_every": steps // 2 + 1, "evaluation_episodes": 1, "max_restarts": 5}
    last = oribi.train(agent, minigrid_pixels, steps=steps, network=network, **settings).metrics[-1]
    print(f"{type(agent).__name__}: return {last['evaluation_return']:.2f} after {last['updates']} updates")
