"""Looking up envpool's ids without importing all of its families, which takes about a second, mostly for Matplotlib.

Every command imports this file before anything else of the envs, so it imports neither NumPy nor gymnasium.
"""

import importlib
import sys
import types

_ALL_FAMILIES = "envpool.entry"
_COMMON_FAMILIES = ("classic_control", "toy_text", "atari", "minigrid", "mujoco.gym")
_CHEAP_FAMILIES = ("classic_control", "toy_text", "minigrid")
_POSTPONED = types.ModuleType(_ALL_FAMILIES)


def postpone_families() -> None:
    """Makes `import envpool` register nothing. Only for a process in which no one else's code uses envpool."""
    sys.modules.setdefault(_ALL_FAMILIES, _POSTPONED)


def stop_postponing() -> None:
    """Lets envpool register all its families, as it usually does."""
    if sys.modules.get(_ALL_FAMILIES) is _POSTPONED:
        del sys.modules[_ALL_FAMILIES]
        if "envpool" in sys.modules:
            importlib.import_module(_ALL_FAMILIES)


def family_of(env_id: str) -> str | None:
    """An id's family, such as "atari", or None if envpool lacks the id. Raises ImportError if envpool does not load."""
    from envpool.registration import registry

    for family in _COMMON_FAMILIES:
        if env_id not in registry.specs:
            importlib.import_module(f"envpool.{family}.registration")
    if env_id not in registry.specs:
        stop_postponing()
    return registry.specs[env_id][0].removeprefix("envpool.") if env_id in registry.specs else None


def is_cheap(env_id: str) -> bool:
    """Whether a step of this env takes less time than handing it to another thread would."""
    return family_of(env_id) in _CHEAP_FAMILIES


def all_ids() -> list[str]:
    """Every id of every family."""
    import envpool

    stop_postponing()
    return envpool.list_all_envs()
