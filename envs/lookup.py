"""Well-known sets of envs, by name.

From whatever a user calls an env to the backend that runs it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import gymnasium

from oribi.envs import envpool_registry as registry
from oribi.envs.batched import EnvSource
from oribi.envs.envpool import PoolSource
from oribi.envs.jax import source as jax_envs
from oribi.envs.jax.source import JaxSource, is_jax_env
from oribi.envs.multitask import SEPARATOR, TasksSource
from oribi.envs.python import factories as registered
from oribi.envs.python.source import PythonSource, VectorObjectSource
from oribi.envs.user_modules import folders_to_import_from, import_user_module
from oribi.envs.vector.autoreset import is_vector_env
from oribi.envs.wrappers import Wrapper
from oribi.errors import OribiError, suggestion

_ATARI_57 = """
    Alien Amidar Assault Asterix Asteroids Atlantis BankHeist BattleZone BeamRider Berzerk Bowling Boxing Breakout
    Centipede ChopperCommand CrazyClimber Defender DemonAttack DoubleDunk Enduro FishingDerby Freeway Frostbite
    Gopher Gravitar Hero IceHockey Jamesbond Kangaroo Krull KungFuMaster MontezumaRevenge MsPacman NameThisGame
    Phoenix Pitfall Pong PrivateEye Qbert Riverraid RoadRunner Robotank Seaquest Skiing Solaris SpaceInvaders
    StarGunner Surround Tennis TimePilot Tutankham UpNDown Venture VideoPinball WizardOfWor YarsRevenge Zaxxon
"""
SUITES = {
    "atari-57": [f"{game}-v5" for game in _ATARI_57.split()],
    "atari-5": [f"{game}-v5" for game in ("BattleZone", "DoubleDunk", "NameThisGame", "Phoenix", "Qbert")],
    "classic-control": ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"],
    "mujoco": [f"{body}-v4" for body in ("Ant", "HalfCheetah", "Hopper", "Humanoid", "Swimmer", "Walker2d")],
}


_FOR_JAX_SUITES = " An id of a JAX suite needs its backend, such as gymnax."


def find_env(
    env: Any,
    kwargs: dict[str, Any],
    backend: str = "auto",
    atari_protocol: str | None = None,
    *,
    usual_protocol: str | None = None,
    wrappers: Sequence[Wrapper | str] = (),
) -> EnvSource:
    """Resolves an id, "module:attribute", "module:Id-v0", a class, a factory, a vector or JAX env, or several.

    `atari_protocol` is the user's, and must apply to the env. Without it, `usual_protocol` is taken if it does.
    """
    tasks = list_tasks(env)
    found = tuple(_find_wrapper(wrapper) if isinstance(wrapper, str) else wrapper for wrapper in wrappers)
    sources = [
        dataclasses.replace(_find_one(task, kwargs, backend, atari_protocol, usual_protocol), wrappers=found)
        for task in tasks
    ]
    if any(isinstance(wrapper, str) for wrapper in wrappers):
        sources = [
            dataclasses.replace(source, import_folders=folders_to_import_from())
            if isinstance(source, PythonSource)
            else source
            for source in sources
        ]
    return sources[0] if len(sources) == 1 else TasksSource.from_sources(sources)


def list_tasks(env: Any) -> list[Any]:
    """The envs in a list, in a suite, or in names with commas between them. Any other env is a list of one."""
    if isinstance(env, list | tuple) and not is_jax_env(env):
        if not env:
            raise OribiError("The list of envs is empty. Name at least one.")
        return [task for part in env for task in list_tasks(part)]
    if not isinstance(env, str):
        return [env]
    return [task for name in env.split(SEPARATOR) for task in SUITES.get(name.strip().lower(), [name.strip()])]


def _find_one(env: Any, kwargs: dict[str, Any], backend: str, protocol: str | None, usual: str | None) -> EnvSource:
    if isinstance(env, str):
        source = _from_module(env, kwargs, backend) if ":" in env else _from_id(env, kwargs, backend)
    else:
        source = _from_object(env, kwargs, backend)
    if backend == "envpool" and source.backend != "envpool":
        raise OribiError(f"{source.name} is not one of its ids, so envpool cannot run it. Leave out the backend.")
    if protocol is None and usual in source.protocols:
        protocol = usual
    return source if protocol is None else source.with_protocol(protocol)


def _from_object(
    env: Any, kwargs: dict[str, Any], backend: str, name: str | None = None, folders: tuple[str, ...] = ()
) -> EnvSource:
    if is_jax_env(env) or backend in jax_envs.BACKENDS:
        return JaxSource.from_object(env, kwargs, name)
    if is_vector_env(env) and not isinstance(env, type):
        source = VectorObjectSource.from_object(env, kwargs)
        return dataclasses.replace(source, name=name or source.name)
    return PythonSource.from_factory(env, kwargs, name, folders)


def _find_wrapper(name: str) -> Wrapper:
    module_name, _, attribute = name.rpartition(":")
    if not module_name:
        raise OribiError(f"The wrapper {name!r} needs its module too, as in gymnasium.wrappers:FlattenObservation.")
    module = import_user_module(module_name)
    try:
        return functools.reduce(getattr, attribute.split("."), module)  # type: ignore[return-value]
    except AttributeError:
        raise OribiError(
            f"The module {module_name} has no {attribute!r}.{suggestion(attribute, dir(module))}"
        ) from None


def _from_module(name: str, kwargs: dict[str, Any], backend: str) -> EnvSource:
    module_name, _, attribute = name.rpartition(":")
    module, folders = import_user_module(module_name), folders_to_import_from()
    try:
        factory = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        if attribute in gymnasium.registry:
            return PythonSource.from_registry(attribute, kwargs, name, folders)
        hint = suggestion(attribute, [*dir(module), *gymnasium.registry])
        raise OribiError(f"The module {module_name} neither defines nor registers {attribute!r}.{hint}") from None
    return _from_object(factory, kwargs, backend, name, folders)


def _from_id(env_id: str, kwargs: dict[str, Any], backend: str) -> EnvSource:
    if backend in jax_envs.BACKENDS:
        return JaxSource.from_id(env_id, kwargs, backend)
    known: list[str] = []
    advice = ""
    if backend != "gymnasium":
        try:
            if registry.family_of(env_id) and (backend == "envpool" or not registered.is_users_own(env_id)):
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
    hint = suggestion(env_id, [*known, *SUITES]) or " For your own env, write module:Class or module:Id-v0."
    raise OribiError(f"There is no env {env_id!r} in {where}.{hint}{advice}{_FOR_JAX_SUITES}")
