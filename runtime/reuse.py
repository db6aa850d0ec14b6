"""Reusing traced and compiled code from one run to the next in a process, as in a search or a notebook.

Only Oribi's own agents and networks take part. A user's code may read a global variable that has changed since the
last run, so any run with such code is traced anew.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import jax

from oribi.agents import Agent, losses
from oribi.networks.built_model import BuiltModel
from oribi.process import Result
from oribi.runtime.hyperparameters import float_names

_MOST_KEPT = 32  # results of each reusable function
_Static = ParamSpec("_Static")


def reusable(
    make: Callable[Concatenate[Agent, BuiltModel, _Static], Result],
) -> Callable[Concatenate[Agent, BuiltModel, _Static], Result]:
    """Decorates a function that makes a jitted one, so that equal built-in agents and models get the same result.

    `make` must depend on nothing but its arguments, which are the cache's key, and on JAX's backend.
    """

    @functools.lru_cache(maxsize=_MOST_KEPT)
    def cached(backend: str, *arguments: Any, **keywords: Any) -> Result:
        return make(*arguments, **keywords)

    @functools.wraps(make)
    def reusing(agent: Agent, model: BuiltModel, /, *static: _Static.args, **keywords: _Static.kwargs) -> Result:
        if _can_reuse(agent, model):
            return cached(jax.default_backend(), agent, model, *static, **keywords)  # type: ignore[arg-type]
        return make(agent, model, *static, **keywords)

    return reusing


def _can_reuse(agent: Agent, model: BuiltModel) -> bool:
    return is_built_in(agent) and model.is_built_in


def is_built_in(agent: Agent) -> bool:
    """Whether the agent's class is one of Oribi's, and nobody has replaced a method of it or a loss function."""
    owners = [losses, *(kind for kind in type(agent).__mro__ if issubclass(kind, Agent))]
    members = [member for owner in owners for name, member in vars(owner).items() if not name.startswith("__")]
    # `functools.wraps` copies a function's `__module__`, but not its globals.
    modules = [member.__globals__.get("__name__", "") for member in members if inspect.isfunction(member)]
    return all(module.startswith("oribi.") for module in (type(agent).__module__, *modules))


def without_floats(agent: Agent) -> Agent:
    """The agent for code that gets its float settings as `Hyperparameters`, so that runs which differ in them share it.

    All floats of a built-in agent come that way. They are NaN here, so that no value can be built in unnoticed.
    """
    if not is_built_in(agent):
        return agent
    return type(agent).model_construct(None, **dict(agent) | dict.fromkeys(float_names(agent), math.nan))
