"""A vector env that the user has made already."""

import dataclasses
from typing import Any, Self

from oribi.envs.backends.python.group import EnvGroup
from oribi.envs.backends.python.local import LocalEnvs
from oribi.envs.backends.python.source import PythonSource
from oribi.envs.batched import BatchedEnv, EnvOptions
from oribi.envs.introspection import vector_core
from oribi.errors import OribiError


@dataclasses.dataclass(frozen=True, kw_only=True)
class VectorObjectSource(PythonSource):
    """There is only the one object. It steps in this process, is never replaced, and is left open."""

    is_one_object = True

    size: int

    @classmethod
    def from_object(cls, env: Any, kwargs: dict[str, Any]) -> Self:
        """It goes by its class, and by its id if it has one."""
        if kwargs:
            raise OribiError("env_kwargs cannot change a vector env that is made already. Leave them out.")
        core = vector_core(env)
        if getattr(core, "closed", False):
            raise OribiError(f"The {type(env).__name__} has been closed. Make a new one.")
        env_id = getattr(getattr(core, "spec", None), "id", "")
        name = f"<{type(core).__name__}{f' {env_id}' if env_id else ''}>"
        size = getattr(env, "num_envs", 1)
        return cls(name=name, kwargs={}, maker=env, make=lambda order: env, creator=type(core), size=size)

    def open(self, seeds: dict[int, int], workers: int, options: EnvOptions | None = None) -> BatchedEnv:
        options = dataclasses.replace(options or EnvOptions(), restart=False)
        seeds = dict(list(seeds.items())[: self.size])
        return LocalEnvs(EnvGroup(self.name, self.make, seeds, options, wrappers=self.wrappers, is_borrowed=True))

    def default_workers(self, cores: int) -> int:
        return 0

    def describe(self, workers: int) -> str:
        return "in this process"

    def idle_settings(self, workers: int) -> dict[str, str]:
        return dict.fromkeys(("workers", "max_restarts", "env_timeout"), "on a vector env that is made already")
