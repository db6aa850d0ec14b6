"""A program written against any release keeps working."""

import importlib
import inspect
import json
import re
from pathlib import Path

import flax.linen as nn
import pytest

from public_interface import MODULES, REQUIRED, describe

RELEASES = sorted(Path(__file__).parent.glob("*.json"))


def accepts_every_call(released, now):
    """Whether the parameters or flags of `now` take every call that those of `released` did, to the same effect."""
    positional = [parameter for parameter in released if parameter.startswith("POSITIONAL")]
    # A parameter that was required may gain a default.
    required = {parameter.partition("=")[0]: parameter for parameter in released if parameter.endswith(REQUIRED)}
    now = [required.get(parameter.partition("=")[0], parameter) for parameter in now]
    added = [parameter for parameter in now if parameter not in released]
    return (
        now[: len(positional)] == positional
        and set(released) <= set(now)
        and not any(parameter.endswith(REQUIRED) and not parameter.startswith("VAR") for parameter in added)
    )


def breaks(released, now):
    def kept(before, after):
        both_called = isinstance(before, list) and isinstance(after, list)
        return accepts_every_call(before, after) if both_called else before == after

    return {path: (before, now.get(path)) for path, before in released.items() if not kept(before, now.get(path))}


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_released_name_signature_default_and_flag_is_still_there(release):
    assert breaks(json.loads(release.read_text()), describe()) == {}


A, B = "POSITIONAL_OR_KEYWORD a=required", "POSITIONAL_OR_KEYWORD b=1"


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        ([A, B, "KEYWORD_ONLY c=None"], False),
        ([A, B, "KEYWORD_ONLY c=required"], True),
        ([A, "POSITIONAL_OR_KEYWORD c=0", B], True),
        ([A, "POSITIONAL_OR_KEYWORD b=2"], True),
        ([A], True),
        (None, True),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(now, broken):
    assert bool(breaks({"f": [A, B]}, {"f": now})) == broken


def public_callables():
    for module in map(importlib.import_module, MODULES):
        for thing in (getattr(module, name) for name in module.__all__):
            if inspect.isclass(thing):
                names = [name for name in vars(thing) if not name.startswith("_") and not hasattr(nn.Module, name)]
                yield from (getattr(thing, name) for name in names if inspect.isfunction(getattr(thing, name, None)))
            elif callable(thing):
                yield thing


def test_every_public_function_documents_each_of_its_arguments():
    functions = [function for function in public_callables() if function.__module__.startswith("oribi")]
    undocumented = [
        f"{function.__qualname__}({name})"
        for function in functions
        for name in inspect.signature(function).parameters
        if name != "self" and not re.search(rf"^ +\**{name}: ", inspect.getdoc(function) or "", re.MULTILINE)
    ]
    assert len(functions) > 40 and undocumented == []
