"""Lets tests share traced and compiled code. Most of their time would otherwise go into making it again.

Oribi itself traces every run anew, because a user's code may read a global variable that has changed.
"""

import functools
import json
from pathlib import Path

import jax

from oribi import SAC, Agent, Impala
from oribi.experiments import setup
from oribi.networks import parts as places
from oribi.runtime import learner
from oribi.runtime import loop as assembly
from oribi.runtime.component import make_key
from oribi.runtime.devices import LearnerDevices
from oribi.runtime.gradient import initial_state
from oribi.runtime.hyperparameters import float_names

_MOST_MEMORY_MAPS = 40_000  # Linux allows 65,530, and each compiled program takes dozens.
_made, _originals, _read = {}, {}, {}


def _share(owner, name, key):
    make = _originals[owner, name] = getattr(owner, name)

    def shared(*arguments, **keywords):
        identity = name, jax.default_backend(), key(*arguments, **keywords)
        try:
            hash(identity)
        except TypeError:  # as for a pretrained module
            return make(*arguments, **keywords)
        if identity not in _made:
            _made[identity] = make(*arguments, **keywords)
        return _made[identity]

    setattr(owner, name, shared)


# Most of an agent's settings change neither how it acts nor its first state, so such agents share those too.
def _acting(agent, model):
    samples = type(agent).act is Agent.act or (type(agent).act is Impala.act and not agent.replay_fraction)
    return model, Agent.act if samples else _without_floats(agent)


def _without_floats(agent):
    """Compiled code takes a built-in agent's float settings as arguments."""
    if not (isinstance(agent, Agent) and type(agent).__module__.startswith("oribi.")):
        return agent
    outside_compiled_code = {"replay_capacity", "replay_min_size"} & set(type(agent).model_fields)
    return agent.model_copy(update=dict.fromkeys([*float_names(agent), *outside_compiled_code], 1.0))


def _model(network, spec, outputs, needs, declare_parts):
    agent = declare_parts.__self__
    has_parts = type(agent).own_parts not in (Agent.own_parts, Impala.own_parts) or getattr(agent, "popart", False)
    return network, json.dumps(spec.to_json()), outputs, repr(needs), has_parts and _parts(agent)


def _parts(agent):
    return (agent.critic_dense, agent.layer_norm, agent.initial_temperature) if type(agent) is SAC else agent


@functools.cache
def _initial_state(agent, model):
    create = functools.partial(initial_state, agent, model, make_key(0))
    traced, shapes = jax.make_jaxpr(create, return_shape=True)(places.by_place(model.param_shapes))
    return model, str(traced), repr(traced.consts), jax.tree.structure(shapes)


def _with_earlier_reads(trace_with_settings):
    """Shared code is not traced again, so the settings that it read the first time count for later runs too."""

    def remembering(agent, model, trace):
        floats, result = trace_with_settings(agent, model, trace)
        floats.read_in_step |= _read.get(key := (type(agent), repr(dict(_without_floats(agent)))), set())
        _read[key] = floats.read_in_step
        return floats, result

    return remembering


def share_compiled_code():
    _originals[assembly, "trace_with_settings"] = assembly.trace_with_settings
    assembly.trace_with_settings = _with_earlier_reads(assembly.trace_with_settings)
    _share(setup, "BuiltModel", _model)
    _share(setup, "Serving", lambda model, agent: (model, _without_floats(agent)))
    _share(assembly, "compile_act", _acting)
    _share(learner, "compile_initial_state", _initial_state)
    _share(
        LearnerDevices,
        "map",
        lambda self, f, *_, **__: (f.func, *map(_without_floats, f.args), tuple(self._all_hosts), self._jit),
    )


def stop_sharing(monkeypatch):
    for (owner, name), original in _originals.items():
        monkeypatch.setattr(owner, name, original)


def forget_compiled_code_if_there_is_too_much():
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > _MOST_MEMORY_MAPS:
        _made.clear()
        jax.clear_caches()
