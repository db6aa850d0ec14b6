"""From whatever a user calls an env to batches of it."""

import contextlib
import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any, Literal

import gymnasium
import numpy as np

from oribi.envs.backends.pool import envs as pool
from oribi.envs.backends.pool import registry as pool_registry
from oribi.envs.backends.python import registered
from oribi.envs.backends.python.adapter import construct
from oribi.envs.backends.python.serial import EnvGroup, SerialEnvs
from oribi.envs.backends.python.workers import WorkerEnvs
from oribi.envs.batched import BatchedEnv
from oribi.errors import OribiError, suggestion
from oribi.specs import Spec


@dataclasses.dataclass(frozen=True)
class EnvSource:
    name: str
    backend: Literal["envpool", "gymnasium"]
    kwargs: dict[str, Any]
    make: Callable[..., Any] | None = None  # one Python env, from its index
    atari_protocol: str | None = None
    also_in_gymnasium: bool = False

    def open(
        self,
        seeds: dict[int, int],
        workers: int,
        *,
        info_keys: tuple[str, ...] = (),
        restart: bool = False,
        timeout: float = float("inf"),
    ) -> BatchedEnv:
        """One env for each (index, seed). `workers` counts envpool's threads, or processes for Python envs."""
        if self.make is None:
            kwargs = pool.ATARI_PROTOCOLS.get(self.atari_protocol or "", {}) | self.kwargs
            return pool.PoolEnvs(self.name, kwargs, seeds, workers, info_keys)
        group = EnvGroup(self.name, self.make, seeds, info_keys, restart)
        return WorkerEnvs(group, workers, timeout) if workers else SerialEnvs(group)

    def open_to_film(self, seeds: dict[int, int], workers: int) -> BatchedEnv:
        """Envs whose first can render. Python envs run in this process."""
        if make := self.make:
            return dataclasses.replace(self, make=lambda index: make(index, to_film=index == 0)).open(seeds, 0)
        pool.check_rendering(self.name)
        return dataclasses.replace(self, kwargs=self.kwargs | {"render_mode": "rgb_array"}).open(seeds, workers)

    def probe(self, in_process: bool) -> Spec:
        with contextlib.closing(self.open({0: 0}, workers=0 if in_process else 1)) as envs:
            return envs.spec

    def default_workers(self, cores: int) -> int:
        return pool.default_threads(self.name, cores) if self.backend == "envpool" else cores


def env_seeds(indices: range, *stream: int) -> dict[int, int]:
    """An unrelated seed for each env. envpool's own `seed + index` would give runs 0 and 1 the same envs."""
    return {index: int(np.random.default_rng([*stream, index]).integers(2**31 - 8)) for index in indices}


def find_env(env: Any, kwargs: dict[str, Any], backend: str = "auto", atari_protocol: str | None = None) -> EnvSource:
    """Resolves an id, "module:attribute", "module:Id-v0", a class or a factory."""
    source = _from_name(env, kwargs, backend) if isinstance(env, str) else _from_factory(env, kwargs)
    if backend == "envpool" and source.backend != "envpool":
        raise OribiError(f"{source.name} is a Python env, so envpool cannot run it. Leave out the backend.")
    if atari_protocol in (None, source.atari_protocol):
        return source
    if source.atari_protocol not in pool.ATARI_PROTOCOLS or atari_protocol not in pool.ATARI_PROTOCOLS:
        raise OribiError(
            f"atari_protocol={atari_protocol!r} does not apply to {source.name}. "
            f"The protocols {', '.join(pool.ATARI_PROTOCOLS)} are for envpool's Atari ids, such as Pong-v5."
        )
    return dataclasses.replace(source, atari_protocol=atari_protocol)


def _from_factory(factory: Any, kwargs: dict[str, Any], name: str | None = None) -> EnvSource:
    if not callable(factory) or (hasattr(factory, "step") and not isinstance(factory, type)):
        raise OribiError(
            f"The env must be an id, a class or a function that makes one, but it is a {type(factory).__name__} "
            "object. Training needs many copies: pass the class, or `lambda: MyEnv(...)`."
        )
    named = factory.func if isinstance(factory, functools.partial) else factory
    name = name or f"{named.__module__}:{getattr(named, '__qualname__', type(named).__qualname__)}"
    return EnvSource(name, "gymnasium", kwargs, functools.partial(construct, factory, kwargs=kwargs))


def _from_name(name: str, kwargs: dict[str, Any], backend: str) -> EnvSource:
    module_name, _, env_id = name.rpartition(":")
    family, pooled = None, []
    advice = ""
    if module_name:
        module = import_user_module(module_name)
        with contextlib.suppress(AttributeError):
            return _from_factory(functools.reduce(getattr, env_id.split("."), module), kwargs, name)
        if env_id not in gymnasium.registry:
            hint = suggestion(env_id, [*dir(module), *gymnasium.registry])
            raise OribiError(f"The module {module_name} neither defines nor registers {env_id!r}.{hint}")
    elif backend != "gymnasium":
        try:
            family = pool_registry.family_of(env_id)
            pooled = [] if family else pool_registry.all_ids()
        except ImportError as error:
            advice = f" envpool's ids are unavailable because it does not load: {error}."
    if family:
        protocol = "impala" if family == "atari" else None
        in_both = env_id in gymnasium.registry or family == "minigrid"
        return EnvSource(name, "envpool", kwargs, None, protocol, also_in_gymnasium=in_both)
    if missing_package := registered.import_owner(env_id):
        advice += f" Such ids come from a package that is not installed: pip install {missing_package}."
    if env_id not in gymnasium.registry or backend == "envpool":
        known = [*pooled, *(gymnasium.registry if backend != "envpool" else ())]
        where = "envpool or gymnasium" if backend == "auto" else backend
        hint = suggestion(name, known) or " For your own env, write module:Class or module:Id-v0."
        raise OribiError(f"There is no env {name!r} in {where}.{hint}{advice}")
    env_spec = gymnasium.spec(env_id)
    make = functools.partial(registered.make_registered, env_spec, kwargs)
    return EnvSource(name, "gymnasium", kwargs, make, "ale" if registered.is_ale(env_spec) else None)


def import_user_module(name: str) -> Any:
    """Imports a module that the user named, which may lie in the working directory."""
    pool_registry.stop_postponing()
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except (ImportError, TypeError, ValueError) as error:
        raise OribiError(
            f"The module {name!r} cannot be imported: {error}. Run from its folder, or add that to PYTHONPATH."
        ) from None
