"""Oribi's own agents and networks reuse compiled code, and anything with a user's code is traced anew."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oribi
from oribi.agents import ActorCritic, losses
from oribi.runtime.reuse import is_built_in
from support import AGENTS, experiment, flat, small_network, train
from toy_envs import Counter, Sampler

IMPALA = AGENTS["impala"]


def learn_function(agent=IMPALA, env=Sampler, network=None):
    return experiment(agent, env, network, initialize=False).loop.learner._learn


def test_a_run_with_other_floats_reuses_the_code_and_learns_what_it_would_without(request):
    other = IMPALA.replace(learning_rate=0.1, discount=0.5)
    assert learn_function(other) is learn_function()
    first, reusing = (flat(train(agent, Sampler, 40).policy.params) for agent in (IMPALA, other))
    request.getfixturevalue("without_reuse")
    assert_array_equal(reusing, flat(train(other, Sampler, 40).policy.params))
    assert np.isfinite(reusing).all() and (reusing != first).any()


@pytest.mark.parametrize(
    "change",
    [{"agent": IMPALA.replace(max_gradient_norm=None)}, {"network": small_network(activation="elu")}, {"env": Counter}],
    ids=["agent", "network", "env"],
)
def test_any_other_difference_is_traced_anew(change):
    assert learn_function(**change) is not learn_function()


def test_a_users_module_is_traced_anew():
    network = small_network(torso=nn.Dense(2), dense=None)
    assert learn_function(network=network) is not learn_function(network=network)


def test_a_subclass_is_a_users_code():
    class Mine(oribi.Impala):
        pass

    assert not is_built_in(Mine())
    assert all(map(is_built_in, [*AGENTS.values(), oribi.SAC()]))


@pytest.mark.parametrize(
    ("owner", "name"), [(oribi.Impala, "loss"), (ActorCritic, "loss_options"), (losses, "impala_loss")]
)
def test_a_replaced_method_or_loss_function_is_traced_anew(owner, name, monkeypatch):
    before, original, calls = learn_function(), getattr(owner, name), []

    @functools.wraps(original)
    def counting(*arguments, **keywords):
        calls.append(name)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counting)
    assert learn_function() is not before and calls


@pytest.mark.thorough
def test_the_placeholders_of_shared_code_reach_no_computation():
    agent = AGENTS["r2d2"].replace(normalize_rewards=True)
    with jax.debug_nans(True):
        assert train(agent, Sampler, 8, jit=False).steps == 8
