"""Shortcuts for tests that step batches of envs with no agent."""

import contextlib

import numpy as np
from numpy.testing import assert_array_equal

from oribi.envs.batched import EnvOptions, env_seeds
from oribi.envs.lookup import find_env
from oribi.types import leaves


def opened(env, workers=0, count=2, backend="auto", protocol=None, wrappers=(), options=None, **kwargs):
    source = find_env(env, kwargs, backend, protocol, wrappers=wrappers)
    return contextlib.closing(source.open(env_seeds(range(count), 0), workers, EnvOptions(**options or {})))


def run_steps(envs, count, action=0):
    return [envs.reset()] + [envs.step(np.full(envs.num_envs, action, np.int64)) for _ in range(count)]


def play(envs, count, seed=0):
    """Steps under a random policy for a Discrete, which obeys masks."""
    random, steps = np.random.default_rng(seed), [envs.reset()]
    for _ in range(count):
        mask = steps[-1].action_mask
        scores = random.random((envs.num_envs, *envs.spec.choices)) + (0 if mask is None else mask)
        steps.append(envs.step(scores.argmax(1)))
    return steps


def column(steps, name, row=0):
    return [getattr(step, name)[row].tolist() for step in steps]


def assert_same_steps(found, expected):
    for time, pair in enumerate(zip(found, expected, strict=True)):
        for arrays in zip(*(leaves(step._replace(previous_action=None)) for step in pair), strict=True):
            assert_array_equal(*arrays, f"at step {time}", strict=True)
