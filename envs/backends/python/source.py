"""Python envs from a class, a factory or gymnasium's registry."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, Self

import gymnasium

from oribi.envs.backends.python import registered
from oribi.envs.backends.python.adapter import construct
from oribi.envs.backends.python.serial import EnvGroup, SerialEnvs
from oribi.envs.backends.python.workers import WorkerEnvs
from oribi.envs.batched import BatchedEnv, EnvOptions
from oribi.envs.source import EnvSource
from oribi.errors import OribiError


@dataclasses.dataclass(frozen=True, kw_only=True)
class PythonSource(EnvSource):
    """Its workers are processes. With none, the envs step in this one."""

    backend = "gymnasium"
    most_evaluation_envs = 10

    make: Callable[..., Any]  # one env, from its index and optionally `to_film`
    creator: Any  # the class or function behind `make`, or its import path
    import_folders: tuple[str, ...] = ()  # where the env's code may look for modules, besides `sys.path`

    @classmethod
    def from_factory(
        cls, factory: Any, kwargs: dict[str, Any], name: str | None = None, import_folders: tuple[str, ...] = ()
    ) -> Self:
        """From a class or a function. Without a `name`, it goes by its import path."""
        if not callable(factory) or (hasattr(factory, "step") and not isinstance(factory, type)):
            raise OribiError(
                f"The env must be an id, a class or a function that makes one, but it is a {type(factory).__name__} "
                "object. Training needs many copies: pass the class, or `lambda: MyEnv(...)`."
            )
        named = factory.func if isinstance(factory, functools.partial) else factory
        name = name or f"{named.__module__}:{getattr(named, '__qualname__', type(named).__qualname__)}"
        make = functools.partial(construct, factory, kwargs=kwargs)
        return cls(name=name, kwargs=kwargs, make=make, creator=factory, import_folders=import_folders)

    @classmethod
    def from_registry(
        cls, env_id: str, kwargs: dict[str, Any], name: str, import_folders: tuple[str, ...] = ()
    ) -> Self:
        """From an id that gymnasium knows."""
        env_spec = gymnasium.spec(env_id)
        make = functools.partial(registered.make_registered, env_spec, kwargs)
        protocol = "ale" if registered.is_ale(env_spec) else None
        return cls(
            name=name,
            kwargs=kwargs,
            atari_protocol=protocol,
            make=make,
            creator=env_spec.entry_point,
            import_folders=import_folders,
        )

    def open(self, seeds: dict[int, int], workers: int, options: EnvOptions | None = None) -> BatchedEnv:
        group = EnvGroup(self.name, self.make, seeds, options or EnvOptions(), self.import_folders)
        return WorkerEnvs(group, workers) if workers else SerialEnvs(group)

    def open_to_film(self, seeds: dict[int, int], workers: int) -> BatchedEnv:
        filming = dataclasses.replace(self, make=lambda index: self.make(index, to_film=index == 0))
        return filming.open(seeds, workers=0)

    def code(self) -> list[Any]:
        if not isinstance(self.creator, str):
            return [self.creator]
        # An entry point that only the workers import stays unimported here, since it may be large.
        module_name, _, attribute = self.creator.partition(":")
        found = getattr(sys.modules.get(module_name), attribute, None)
        return [] if found is None else [found]

    def default_workers(self, cores: int) -> int:
        return cores

    def evaluation_workers(self, cores: int) -> int:
        return 0

    def describe(self, workers: int) -> str:
        return f"in {workers} worker process(es)" if workers else "in this process"

    def idle_settings(self, workers: int) -> dict[str, str]:
        return {} if workers else {"env_timeout": "without worker processes"}
