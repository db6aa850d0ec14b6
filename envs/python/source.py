"""Python envs from a class, a factory or gymnasium's registry.

A vector env that the user has made already.
"""

import contextlib
import dataclasses
import functools
import logging
import sys
from collections.abc import Callable
from typing import Any, Self

import cloudpickle
import gymnasium

from oribi.envs.batched import BatchedEnv, EnvOptions, EnvSource
from oribi.envs.introspection import vector_core
from oribi.envs.python import factories as registered
from oribi.envs.python.adapters import refuse_other_apis
from oribi.envs.python.factories import Order, construct
from oribi.envs.python.serial import EnvGroup, LocalEnvs
from oribi.envs.python.workers import WorkerEnvs
from oribi.envs.wrappers import name_of
from oribi.errors import OribiError
from oribi.specs import Spec

_log = logging.getLogger("oribi")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PythonSource(EnvSource):
    """Its workers are processes. With none, the envs step in this one."""

    backend = "gymnasium"

    make: Callable[..., Any]  # one env, from an `Order`
    creator: Any  # the class or function behind `make`, or its import path
    import_folders: tuple[str, ...] = ()  # where the env's code may look for modules, besides `sys.path`
    # These two are known once the source has been examined.
    first_copy: Spec | None = None  # the spaces that a run takes from the first env, which all others must fit
    needs_worker: bool = False  # whether the env changes its process, and so cannot run beside the user's code

    @classmethod
    def from_factory(
        cls, factory: Any, kwargs: dict[str, Any], name: str | None = None, import_folders: tuple[str, ...] = ()
    ) -> Self:
        """From a class or a function. Without a `name`, it goes by its import path."""
        if not callable(factory) or (hasattr(factory, "step") and not isinstance(factory, type)):
            refuse_other_apis(factory, f"The {type(factory).__name__} cannot be the env: ")
            raise OribiError(
                f"The env must be an id, a class, a function that makes one, or a vector env, but it is a "
                f"{type(factory).__name__} object. Training needs many copies: pass the class, or `lambda: MyEnv(...)`."
            )
        make = functools.partial(construct, factory, kwargs)
        return cls(
            name=name or name_of(factory),
            kwargs=kwargs,
            maker=factory,
            make=make,
            creator=factory,
            import_folders=import_folders,
        )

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
            maker=env_spec,
            atari_protocol=protocol,
            make=make,
            creator=env_spec.entry_point,
            import_folders=import_folders,
        )

    def open(self, seeds: dict[int, int], workers: int, options: EnvOptions | None = None) -> BatchedEnv:
        options = options or EnvOptions()
        group = EnvGroup(
            self.name, self.make, seeds, options, self.import_folders, self.wrappers, self.width, self.first_copy
        )
        return WorkerEnvs(group, max(workers, 1)) if workers or self.needs_worker else LocalEnvs(group)

    def examine(self, in_process: bool) -> tuple[Self, Spec]:
        with contextlib.closing(self.open({0: 0}, 0 if in_process else 1, EnvOptions(from_any_thread=False))) as envs:
            source = dataclasses.replace(self, width=envs.width, are_players=envs.are_players, first_copy=envs.spec)
        if isinstance(envs, LocalEnvs) and envs.process_state.has_changed_process and not self.is_one_object:
            self._announce_worker()
            source = dataclasses.replace(source, needs_worker=True)
        return source, envs.spec

    def _announce_worker(self) -> None:
        cause = f"{self.name} changes the working directory or a signal handler, so it needs a worker process"
        try:
            cloudpickle.dumps((self.make, self.wrappers))
        except Exception as error:
            raise OribiError(
                f"{cause}, but it cannot be sent to one: {error}. Create such objects inside the env."
            ) from None
        _log.warning(f"{cause}. It gets one in spite of workers=0.")

    def open_to_film(self, seeds: dict[int, int], workers: int, options: EnvOptions | None = None) -> BatchedEnv:
        first = next(iter(seeds)) // self.width

        def make(order: Order) -> Any:
            return self.make(dataclasses.replace(order, to_film=order.index == first))

        return dataclasses.replace(self, make=make, needs_worker=False).open(seeds, 0, options)

    def as_one_of_several(self) -> Self:
        if self.atari_protocol != "ale" or "full_action_space" in self.kwargs:
            return self
        return dataclasses.replace(self, make=functools.partial(self.make, full_action_space=True))

    def for_policy(self, spec: Spec) -> Self:
        return self.as_one_of_several() if spec.tasks else self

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
        return f"in {max(workers, 1)} worker process(es)" if workers or self.needs_worker else "in this process"

    def idle_settings(self, workers: int) -> dict[str, str]:
        return {} if workers or self.needs_worker else {"env_timeout": "without worker processes"}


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
