"""Lets tests share traced and compiled code. Most of their time would otherwise go into making it again.

Oribi itself traces every run anew, because a user's code may read a global variable that has changed.
"""

import functools
import json
from pathlib import Path

import jax

from oribi import Agent
from oribi.experiments.training import setup
from oribi.runtime import assembly
from oribi.runtime.keys import make_key
from oribi.runtime.learning import learner
from oribi.runtime.learning.devices import LearnerDevices
from oribi.runtime.learning.state import initial_state

_MOST_MEMORY_MAPS = 40_000  # Linux allows 65,530, and each compiled program takes dozens.
_made, _originals = {}, {}


def _share(owner, name, key):
    make = _originals[owner, name] = getattr(owner, name)

    def shared(*arguments, **keywords):
        identity = name, key(*arguments, **keywords)
        if identity not in _made:
            _made[identity] = make(*arguments, **keywords)
        return _made[identity]

    setattr(owner, name, shared)


# Most of an agent's settings change neither how it acts nor its first state, so such agents share those too.
def _acting(agent, model):
    return model, Agent.act if type(agent).act is Agent.act else agent


@functools.cache
def _initial_state(agent, model):
    create = functools.partial(initial_state, agent, model, make_key(0))
    traced, shapes = jax.make_jaxpr(create, return_shape=True)(model.param_shapes)
    return model, str(traced), repr(traced.consts), jax.tree.structure(shapes)


def share_compiled_code():
    _share(setup, "BuiltModel", lambda network, spec, outputs: (network, json.dumps(spec.to_json()), outputs))
    _share(assembly, "compile_act", _acting)
    _share(learner, "compile_initial_state", _initial_state)
    _share(LearnerDevices, "map", lambda self, f, *_, **__: (f.func, f.args, tuple(self._all_hosts), self._jit))


def stop_sharing(monkeypatch):
    for (owner, name), original in _originals.items():
        monkeypatch.setattr(owner, name, original)


def forget_compiled_code_if_there_is_too_much():
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > _MOST_MEMORY_MAPS:
        _made.clear()
        jax.clear_caches()
