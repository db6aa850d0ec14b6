"""Stable-Baselines3 on envpool: SAC on cheetah-sac, and A2C on the rest.

Usage: drive_sb3.py {cartpole,cartpole-solve,pong,cheetah-sac} SECONDS [key=value ...]
Needs: torch, stable-baselines3==2.9.2, envpool==1.2.5, psutil.
"""

from meter import Meter, parse_args


def main():
    workload, seconds, given = parse_args()
    o = {"seed": 1, "lr": 7e-4, "env_threads": 1, "threads": 1, "envs": 64, "unroll": 32, "channels_last": False}
    o.update(
        {
            "cartpole": {},
            "cartpole-solve": {"envs": 8, "unroll": 5},  # RL Zoo's A2C CartPole settings
            "pong": {"envs": 32, "unroll": 20, "threads": 2, "env_threads": 2, "channels_last": True},
            "cheetah-sac": {"envs": 4, "threads": 2},
        }[workload]
    )
    o.update(given)
    meter = Meter(workload, seconds)

    import collections

    import envpool
    import gymnasium as gym
    import numpy as np
    import torch
    from stable_baselines3 import A2C, SAC
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import VecEnv

    torch.set_num_threads(o["threads"])
    pong, n = workload == "pong", o["envs"]
    env_id = {"pong": "Pong-v5", "cheetah-sac": "HalfCheetah-v4"}.get(workload, "CartPole-v1")
    returns = collections.deque(maxlen=100)

    class Pool(VecEnv):
        """envpool with SB3's reset-in-the-same-step convention."""

        def __init__(self):
            self.pool = envpool.make_gymnasium(env_id, num_envs=n, num_threads=o["env_threads"], seed=o["seed"] * 1000)
            self.running = np.zeros(n)
            actions = self.pool.action_space
            actions = gym.spaces.Box(-1, 1, actions.shape) if actions.shape else gym.spaces.Discrete(actions.n)
            super().__init__(n, self.pool.observation_space, actions)

        def reset(self):
            return self.pool.reset()[0]

        def step_async(self, actions):
            self.actions = actions

        def step_wait(self):
            obs, reward, terminated, truncated, _ = self.pool.step(self.actions)
            done = terminated | truncated
            self.running += reward
            infos = [{}] * n
            ids = np.flatnonzero(done)
            if len(ids):
                for i in ids:
                    infos[i] = {
                        "terminal_observation": obs[i].copy(),
                        "TimeLimit.truncated": bool(truncated[i] and not terminated[i]),
                    }
                returns.extend(self.running[ids])
                self.running[ids] = 0
                obs[ids] = self.pool.reset(ids.astype(np.int32))[0]
            return obs, reward, done, infos

        def get_attr(self, attr_name, indices=None):
            return [None] * n

        def env_is_wrapped(self, wrapper_class, indices=None):
            return [False] * n

        def close(self): ...
        def set_attr(self, *args, **kwargs): ...
        def env_method(self, *args, **kwargs): ...

    class Clock(BaseCallback):
        over = False

        def _on_rollout_start(self):
            if self.model.num_timesteps > getattr(self.model, "learning_starts", 0):
                mean = sum(returns) / 100 if len(returns) == 100 else None
                self.over = meter.update(self.model.num_timesteps, mean)

        def _on_step(self):
            return not self.over

    common = {
        "n_steps": o["unroll"],
        "learning_rate": o["lr"],
        "seed": o["seed"],
        "device": "cpu",
        "ent_coef": 0.01 if pong else 0.0,
    }
    if workload == "cheetah-sac":  # Its defaults are 256x256 and batches of 256. -1 makes an update for each step.
        model = SAC("MlpPolicy", Pool(), gradient_steps=-1, seed=o["seed"], device="cpu")
    else:
        model = A2C("CnnPolicy" if pong else "MlpPolicy", Pool(), **common)
    if o["channels_last"]:
        model.policy.to(memory_format=torch.channels_last)
    model.learn(10**10, callback=Clock(), log_interval=None)
    print(meter.line(peer="sb3", settings=o), flush=True)


if __name__ == "__main__":
    main()
