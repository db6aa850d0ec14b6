"""A policy acts as the actor and the learner do."""

import itertools

import jax
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from oribi.networks.parts import by_place
from support import (
    RECURRENT,
    collect,
    experiment,
    flat,
    small_network,
    train,
)
from toy_envs import ACTION_SPACES, Masked, Sampler


def test_actor_learner_and_reloaded_policy_agree_across_an_episode_end():
    class Recording(oribi.Impala):
        def act(self, prediction, context):
            return prediction.policy.mode(), {"log_prob": prediction.value, "outputs": prediction.outputs}

    kwargs = {"observation_space": spaces.Box(999, 1001, (3,)), "action_space": ACTION_SPACES["mixed"]}
    trained = train("impala", Sampler, 300, RECURRENT, env_kwargs=kwargs, out="run", devices=4).policy
    built = experiment(Recording(unroll_length=12, batch_size=4), Sampler, RECURRENT, env_kwargs=kwargs)
    built.components.learner.initialize(0, by_place(trained.params))
    unrolls = collect(built, 2)
    steps, extras, memory = unrolls[1]
    assert steps.first[1:-1].any() and not steps.first[0].all()
    prediction, _ = jax.jit(lambda: (built.model.unroll(trained.params, steps, memory)[0].outputs, None))()
    assert_allclose(prediction[:-1], extras["outputs"], atol=1e-5)

    batched, single = oribi.load("run"), oribi.load("run")
    assert_array_equal(flat(batched.params), flat(trained.params))
    assert batched.params["normalizer"]["0"]["mean"] == pytest.approx(1000, abs=0.2)
    for (steps, extras, _), time in itertools.product(unrolls, range(12)):
        batched.reset(steps.first[time])
        batched.act(steps.observation[time], steps.reward[time], greedy=True)
        if steps.first[time, 2]:
            single.reset()
        single.act(steps.observation[time, 2], steps.reward[time, 2], greedy=True)
        assert_allclose(batched.outputs, extras["outputs"][time], atol=1e-5)
        assert_allclose(single.outputs, extras["outputs"][time, 2], atol=1e-5)
        assert_allclose(single.value, batched.value[2], atol=1e-5)
        assert_allclose(single.memory[1], batched.memory[1][2], atol=1e-5)
    assert_array_equal(flat(batched.params), flat(trained.params))


def test_a_policy_names_what_is_wrong_with_a_call():
    policy = train("impala", Masked, 20, small_network(memory="gru"), env_kwargs={"where": "info"}).policy
    with pytest.raises(oribi.OribiError, match="Pass action_mask"):
        policy.act({"state": 0})
    with pytest.raises(oribi.OribiError, match=r"observation is a int.*\['state'\]"):
        policy.act(0, action_mask=[1, 1, 1, 1])
    assert policy.act({"state": [1, 1]}, action_mask=[[0, 1, 0, 0], [0, 0, 0, 1]]).tolist() == [1, 3]
    with pytest.raises(oribi.OribiError, match=r"remembers 2.*reset\(\)"):
        policy.act({"state": 1}, action_mask=[0, 1, 0, 0])


def test_a_policy_whose_mask_came_from_a_method_refuses_to_act_without_it_and_its_run_resumes():
    class Asked(Sampler):
        def action_masks(self):
            return [False, True, False]

    train("impala", Asked, 20, out="run")
    for policy in (train("impala", Asked, 40, out="run").policy, oribi.load("run")):
        assert policy.act([0, 0], action_mask=[0, 1, 0]) == 1
        with pytest.raises(oribi.OribiError, match=r"action_masks.*Pass action_mask"):
            policy.act([0, 0])
