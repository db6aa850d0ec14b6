"""RLlib IMPALA (or DQN with an LSTM: workload cartpole-dqn-lstm), on the CPU.

Usage: drive_rllib.py {cartpole,cartpole-solve,pong,sleepy,cartpole-dqn-lstm} SECONDS [key=value ...]
Needs: torch, ray[rllib]==2.61.0, envpool==1.2.5, psutil.
Run it in a network namespace that has only loopback: Ray opens listening sockets.
"""

import os
import sys
from typing import ClassVar

from meter import Meter, age, parse_args


def main():
    workload, seconds, given = parse_args()
    o = {
        "seed": 1,
        "runners": 1,
        "envs": 64,
        "unroll": 32,
        "batch": 2048,
        "threads": 1,
        "env_threads": 1,
        "lr": 5e-4,
        "stack": "new",
        "wait": 0.05,
        "report_s": 2.0,
    }
    o.update(
        {
            "cartpole": {"runners": 2, "envs": 32},
            "cartpole-solve": {"envs": 16, "batch": 500, "report_s": 1.0},
            "pong": {"envs": 32, "unroll": 20, "batch": 640},
            "sleepy": {"envs": 1, "unroll": 20, "batch": 20},
            "cartpole-dqn-lstm": {"runners": 0, "envs": 1, "unroll": 20, "batch": 32},  # crashed with envs=16
        }[workload]
    )
    o.update(given)
    meter = Meter(workload, seconds)
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # use 127.0.0.1; otherwise Ray looks for an outward route
        RAY_worker_niceness="0",
    )

    import tempfile

    import gymnasium as gym
    import ray
    import ray._private.node
    import torch
    from ray.rllib.algorithms.dqn import DQNConfig
    from ray.rllib.algorithms.impala import IMPALAConfig
    from ray.rllib.core.columns import Columns
    from ray.rllib.core.rl_module.apis import ValueFunctionAPI
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec
    from ray.rllib.core.rl_module.torch import TorchRLModule
    from ray.tune.registry import register_env
    from sleepy_env import SleepyEnv
    from torch import nn

    # Even with usage stats off and include_dashboard=False, Ray's API server asks the cloud
    # metadata addresses which cloud this is. Training does not need that process.
    assert hasattr(ray._private.node.Node, "start_api_server")
    ray._private.node.Node.start_api_server = lambda *args, **kwargs: None
    ray.init(
        address="local",
        num_cpus=max(2, o["runners"]),
        num_gpus=0,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=2 * 2**30,
        _temp_dir=tempfile.gettempdir() + "/ray",
    )
    torch.set_num_threads(o["threads"])
    pong, dqn, old = workload == "pong", workload == "cartpole-dqn-lstm", o["stack"] == "old"

    class Pool(gym.vector.VectorEnv):
        metadata: ClassVar = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

        def __init__(self, ctx):
            import envpool

            n = self.num_envs = ctx["num_envs"]
            self.pool = envpool.make_gymnasium(
                "Pong-v5" if pong else "CartPole-v1", num_envs=n, num_threads=o["env_threads"], seed=o["seed"] * 1000
            )
            self.single_observation_space = self.pool.observation_space
            self.single_action_space = gym.spaces.Discrete(self.pool.action_space.n)
            self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, n)
            self.action_space = gym.vector.utils.batch_space(self.single_action_space, n)

        def reset(self, *, seed=None, options=None):
            return self.pool.reset()[0], {}

        def step(self, actions):
            import numpy as np

            return (*self.pool.step(np.asarray(actions))[:4], {})

    class NatureCNN(TorchRLModule, ValueFunctionAPI):
        """Takes uint8 frames, so RLlib moves a quarter of the bytes its stock encoder needs."""

        def setup(self):
            self.torso = nn.Sequential(
                nn.Conv2d(4, 32, 8, 4),
                nn.ReLU(),
                nn.Conv2d(32, 64, 4, 2),
                nn.ReLU(),
                nn.Conv2d(64, 64, 3, 1),
                nn.ReLU(),
                nn.Flatten(),
                nn.Linear(3136, 512),
                nn.ReLU(),
            )
            self.pi, self.vf = nn.Linear(512, int(self.action_space.n)), nn.Linear(512, 1)

        def _forward(self, batch, **kwargs):
            return {Columns.ACTION_DIST_INPUTS: self.pi(self.torso(batch[Columns.OBS] / 255.0))}

        def _forward_train(self, batch, **kwargs):
            hidden = self.torso(batch[Columns.OBS] / 255.0)
            return {Columns.ACTION_DIST_INPUTS: self.pi(hidden), Columns.EMBEDDINGS: hidden}

        def compute_values(self, batch, embeddings=None):
            if embeddings is None:
                embeddings = self.torso(batch[Columns.OBS] / 255.0)
            return self.vf(embeddings).squeeze(-1)

    register_env("pool", Pool)
    register_env("sleepy", lambda _: SleepyEnv())
    config = (
        (DQNConfig() if dqn else IMPALAConfig())
        .env_runners(
            num_env_runners=o["runners"], num_envs_per_env_runner=o["envs"], rollout_fragment_length=o["unroll"]
        )
        .reporting(
            min_time_s_per_iteration=o["report_s"],
            min_sample_timesteps_per_iteration=0,
            metrics_num_episodes_for_smoothing=100,
        )
        .debugging(seed=o["seed"])
        .training(lr=o["lr"])
    )
    if old:
        config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        config.environment("CartPole-v1").resources(num_gpus=0)
        config.training(train_batch_size=o["batch"], model={"fcnet_hiddens": [64, 64], "vf_share_layers": True})
    else:
        env, vectorize = ("sleepy", "sync") if workload == "sleepy" else ("pool", "vector_entry_point")
        config.environment(env, disable_env_checking=True).env_runners(gym_env_vectorize_mode=vectorize)
        config.learners(num_learners=0).training(train_batch_size_per_learner=o["batch"])
        if pong:
            config.rl_module(rl_module_spec=RLModuleSpec(module_class=NatureCNN))
        elif dqn:
            config.rl_module(
                model_config=DefaultModelConfig(
                    fcnet_hiddens=[64, 64], head_fcnet_hiddens=[64], use_lstm=True, lstm_cell_size=64, max_seq_len=20
                )
            )
        else:
            config.rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=True))
    if dqn:
        config.training(
            replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": 100_000},
            burn_in_len=8,
            n_step=1,
            double_q=True,
            dueling=True,
            num_steps_sampled_before_learning_starts=1000,
        )
    else:
        # The default wait of 0 makes the driver spin on one of the two cores.
        config.training(
            timeout_s_sampler_manager=o["wait"],
            vf_loss_coeff=0.5 if pong else 0.05,
            entropy_coeff=0.01 if pong else 0.0,
        )
    algo = config.build_algo()

    def trained():
        if old:
            return algo._counters["num_env_steps_trained"]
        return algo.metrics.peek(("learners", "__all_modules__", "num_env_steps_trained_lifetime"), default=0)

    step = algo.training_step

    def timed_step():
        result = step()
        if meter.first is None and trained() > 0:
            meter.first = age()
        return result

    algo.training_step = timed_step
    marks = []
    while True:
        result = algo.train()
        if meter.first is None:
            continue
        sampled = result["num_env_steps_sampled" if old else "num_env_steps_sampled_lifetime"]
        mean = result["env_runners"].get("episode_return_mean")
        over = meter.update(sampled, mean if mean == mean else None)
        if meter.begin:
            marks.append((meter.last[0], float(trained())))
        print(f"{meter.last[0]:.1f}s sampled={sampled} trained={trained()} return={mean}", file=sys.stderr)
        if over:
            break
    rate = (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])
    line = meter.line(peer="rllib", trained_per_second=round(rate, 1), settings=o)
    algo.stop()
    ray.shutdown()
    print(line, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
