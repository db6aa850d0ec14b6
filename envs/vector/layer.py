"""The base of Oribi's own layers over a vector env."""

from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


class Layer(VectorEnv):
    """It resets on the next step. Unlike gymnasium's wrappers, it takes any object that follows the vector API."""

    def __init__(self, env: Any, observation_space: Any = None, action_space: Any = None) -> None:
        self.env, self.num_envs = env, env.num_envs
        self.single_observation_space = env.single_observation_space if observation_space is None else observation_space
        self.single_action_space = env.single_action_space if action_space is None else action_space
        self.metadata = {**(getattr(env, "metadata", None) or {}), "autoreset_mode": AutoresetMode.NEXT_STEP}
        self.render_mode = getattr(env, "render_mode", None)

    # The spaces of the whole batch are large for images, and only gymnasium's vector wrappers ask for them.
    @property
    def observation_space(self) -> Any:  # type: ignore[override]
        """That of the whole batch."""
        return batch_space(self.single_observation_space, self.num_envs)

    @property
    def action_space(self) -> Any:  # type: ignore[override]
        """That of the whole batch."""
        return batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=seed, **({"options": options} if options else {}))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        return self.env.step(actions)

    def render(self) -> Any:
        return self.env.render() if hasattr(self.env, "render") else None

    def close(self, **kwargs: Any) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def __del__(self) -> None:
        """gymnasium's base class would close the env here, and it may be the user's."""
