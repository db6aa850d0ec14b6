"""From whatever a user calls an env to the backend that runs it."""

import functools
import os
from typing import Any

import gymnasium

from oribi.envs.backends.pool import registry
from oribi.envs.backends.pool.source import PoolSource
from oribi.envs.backends.python import registered
from oribi.envs.backends.python.source import PythonSource
from oribi.envs.source import EnvSource
from oribi.envs.user_modules import import_user_module
from oribi.errors import OribiError, suggestion


def find_env(
    env: Any,
    kwargs: dict[str, Any],
    backend: str = "auto",
    atari_protocol: str | None = None,
    *,
    usual_protocol: str | None = None,
) -> EnvSource:
    """Resolves an id, "module:attribute", "module:Id-v0", a class or a factory.

    `atari_protocol` is the user's, and must apply to the env. Without it, `usual_protocol` is taken if it does.
    """
    if not isinstance(env, str):
        source: EnvSource = PythonSource.from_factory(env, kwargs)
    elif ":" in env:
        source = _from_module(env, kwargs)
    else:
        source = _from_id(env, kwargs, backend)
    if backend == "envpool" and source.backend != "envpool":
        raise OribiError(f"{source.name} is a Python env, so envpool cannot run it. Leave out the backend.")
    if atari_protocol is None and usual_protocol in source.protocols:
        atari_protocol = usual_protocol
    return source if atari_protocol is None else source.with_protocol(atari_protocol)


def _from_module(name: str, kwargs: dict[str, Any]) -> EnvSource:
    module_name, _, attribute = name.rpartition(":")
    module, folders = import_user_module(module_name), (os.getcwd(),)
    try:
        factory = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        if attribute in gymnasium.registry:
            return PythonSource.from_registry(attribute, kwargs, name, folders)
        hint = suggestion(attribute, [*dir(module), *gymnasium.registry])
        raise OribiError(f"The module {module_name} neither defines nor registers {attribute!r}.{hint}") from None
    return PythonSource.from_factory(factory, kwargs, name, folders)


def _from_id(env_id: str, kwargs: dict[str, Any], backend: str) -> EnvSource:
    known: list[str] = []
    advice = ""
    if backend != "gymnasium":
        try:
            if registry.family_of(env_id):
                return PoolSource.from_id(env_id, kwargs)
            known += registry.all_ids()
        except ImportError as error:
            advice += f" envpool's ids are unavailable because it does not load: {error}."
    if missing_package := registered.import_owner(env_id):
        advice += f" Such ids come from a package that is not installed: pip install {missing_package}."
    if backend != "envpool":
        if env_id in gymnasium.registry:
            return PythonSource.from_registry(env_id, kwargs, env_id)
        known += gymnasium.registry
    where = "envpool or gymnasium" if backend == "auto" else backend
    hint = suggestion(env_id, known) or " For your own env, write module:Class or module:Id-v0."
    raise OribiError(f"There is no env {env_id!r} in {where}.{hint}{advice}")
