"""Every way of collecting gives the same trajectories."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from oribi.envs.envpool import PoolEnvs
from support import AGENTS, RECURRENT, collect, experiment, flat, small_network


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_scanned_and_stepped_unrolls_are_the_same(env_id, monkeypatch):
    def unrolls():
        agent = AGENTS["impala"].replace(unroll_length=16)
        return collect(experiment(agent, env_id, RECURRENT, env_kwargs={"max_episode_steps": 10}), 3)

    with monkeypatch.context() as patch:
        patch.setattr(PoolEnvs, "step", None)
        scanned = unrolls()
    monkeypatch.setattr(PoolEnvs, "traced", lambda _: None)
    stepped = unrolls()
    assert_allclose(flat(scanned), flat(stepped), atol=1e-4)
    assert_array_equal(stepped[0].steps.observation[-1], stepped[1].steps.observation[0])
    assert stepped[0].steps.first[1:].any()


IN_COLOUR = {"gray_scale": False, "stack_num": 2, "max_episode_steps": 30}


@pytest.mark.parametrize("kwargs", [{}, pytest.param(IN_COLOUR, marks=pytest.mark.thorough)])
def test_stacks_rebuilt_on_the_device_from_single_frames_are_the_envs_own(kwargs, request):
    def steps(**settings):
        agent, network = oribi.Impala(unroll_length=5, batch_size=2), small_network(convolutions=[(2, 8, 8)])
        built = experiment(agent, "Breakout-v5", network, num_envs=2, env_kwargs=kwargs, **settings)
        return [trajectory.steps for trajectory in collect(built, 50)]

    on_host = steps()
    request.getfixturevalue("accelerator")
    for ours, theirs in zip(steps(actors=1), on_host, strict=True):
        (on_device,) = ours.observation.arrays
        assert isinstance(on_device, jax.Array)
        assert_array_equal(np.asarray(on_device)[0], theirs.observation)
    assert any(each.first[1:].any() for each in on_host)
