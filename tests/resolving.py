"""Resolving settings on real envs, with nothing traced."""

import functools

import oribi
from oribi.envs.lookup import find_env
from oribi.experiments.config import Config, RunSettings
from oribi.experiments.resolve import resolve


@functools.cache
def examined(env):
    return find_env(env, {}).examine(in_process=True)


def resolved(agent, env="CartPole-v1", network=None, hosts=1, **run):
    """The settings as they were given, and as they were resolved."""
    given = Config(agent, oribi.Network(**network or {}), RunSettings(**run))
    return given, resolve(given, None, *examined(env), hosts=hosts)
