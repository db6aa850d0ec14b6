"""An env on DeepMind's dm_env API as a gymnasium env, through shimmy's conversions."""

from typing import Any

import gymnasium
import numpy as np

from oribi.errors import OribiError


class DeepMindEnv(gymnasium.Env):
    """A dm_env. That API has no seed, so the env is seeded only if it has a `seed` method or is DM Control's."""

    def __init__(self, env: Any) -> None:
        try:
            from shimmy.utils import dm_env as conversions
        except ImportError:
            raise OribiError("it is a dm_env, and those need shimmy: pip install shimmy.") from None
        self.env, self._conversions = env, conversions
        if isinstance(env.action_spec(), list | tuple):
            raise OribiError(
                "its action spec is a list, as for several players. Make it a PettingZoo parallel env, as shimmy's "
                "DmControlMultiAgentCompatibilityV0 does."
            )
        try:
            self.observation_space = conversions.dm_spec2gym_space(env.observation_spec())
            self.action_space = conversions.dm_spec2gym_space(env.action_spec())
        except (NotImplementedError, TypeError) as error:
            raise OribiError(f"shimmy cannot convert its specs: {error} Use arrays, or dicts of them.") from None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._seed(seed)
        return self._conversions.dm_obs2gym_obs(self.env.reset().observation), {}

    def _seed(self, seed: int) -> None:
        if callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        # DM Control's suite keeps its generator in the task, and its composer in the env.
        for owner, name in ((getattr(self.env, "task", None), "random"), (self.env, "random_state")):
            if isinstance(generator := getattr(owner, name, None), np.random.RandomState):
                generator.seed(seed)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._conversions.dm_env_step2gym_step(self.env.step(action))

    def render(self) -> Any:
        return self.env.render() if hasattr(self.env, "render") else None

    def close(self) -> None:
        self.env.close()
