"""Describes all that is public, as data. At a release: python tests/public_interface.py > tests/releases/COMMIT.json"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re

from oribi.experiments import cli
from oribi.types import TimeStep

MODULES = ("oribi", "oribi.agents", "oribi.agents.losses", "oribi.networks")
PRIVATE_CONSTRUCTORS = ("Policy", "Model", "Prediction", "ActionDistribution")
COMMANDS = (
    *(f"{verb} {agent}" for verb in ("train", "check") for agent in ("impala", "a3c", "ppo", "r2d2")),
    *("eval", "export", "sweep", "search", "report"),
)
REQUIRED = "required"


def parameters(function):
    """Each parameter as "kind name=default", in order."""

    def default(parameter):
        if parameter.default is inspect.Parameter.empty:
            return REQUIRED
        return repr(parameter.default) if isinstance(parameter.default, int | float | str | None) else "object"

    return [f"{p.kind.name} {p.name}={default(p)}" for p in inspect.signature(function).parameters.values()]


def members(kind):
    """What a class offers, with what it inherits from Oribi's other classes."""
    own_classes = [base for base in kind.__mro__ if base.__module__.startswith("oribi")]
    names = {name for base in own_classes for name in vars(base)}
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    operators = {"__call__", "__getitem__", "__iter__", "__enter__", "__exit__"}
    found = {}
    for name in sorted(names | fields):
        if name in operators or not name.startswith(("_", "model_")):
            member = getattr(kind, name, None)
            found[name] = parameters(member) if inspect.isfunction(member) and name not in fields else "attribute"
    if hasattr(kind, "model_fields"):
        return found | {name: f"setting={field.default!r}" for name, field in kind.model_fields.items()}
    if kind.__name__ not in PRIVATE_CONSTRUCTORS and not issubclass(kind, Exception):
        found["()"] = parameters(kind)
    return found


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        cli.run([*command.split(), "--help"])
    return sorted(set(re.findall(r"(?:^  |, )(--[a-z0-9-]+)", printed.getvalue(), re.MULTILINE)))


def describe():
    """From the path of each public thing to its parameters or flags, its default, or what kind of thing it is."""
    described = {f"oribi {command}": flags(command) for command in COMMANDS}
    things = {"batch.steps": TimeStep}
    for module in map(importlib.import_module, MODULES):
        things |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    first_paths = {}
    for path, thing in things.items():
        if first_paths.setdefault(id(thing), path) != path:
            described[path] = f"the same as {first_paths[id(thing)]}"
        elif inspect.isclass(thing):
            described[path] = "class"
            described |= {f"{path}.{name}": member for name, member in members(thing).items()}
        else:
            described[path] = "module" if inspect.ismodule(thing) else parameters(thing)
    return described


if __name__ == "__main__":
    lines = [f"{json.dumps(path)}: {json.dumps(thing)}" for path, thing in describe().items()]
    print("{\n" + ",\n".join(lines) + "\n}")
