"""A saved policy acts as its agent does, less exploration."""

import dataclasses
import functools
import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import oribi
from custom_agents import Gentle
from oribi.envs.spaces import describe_spaces
from oribi.experiments.export.program import trace_program
from oribi.networks.built_model import BuiltModel
from oribi.networks.checks import random_params
from oribi.runtime.hyperparameters import ZERO_HPARAMS
from oribi.runtime.policy import trained_model_of
from oribi.runtime.serving import Serving, TrainedModel, serving_agent
from support import small_network, train
from toy_envs import UNIT


class Echo(gym.Env):
    observation_space = action_space = UNIT

    def reset(self, *, seed=None, options=None):
        return [0, 0], {}

    def step(self, action):
        return [0, 0], action[0], True, False, {}


def test_an_agents_own_act_serves_in_every_place_with_the_settings_of_the_moment():
    agent = Gentle(unroll_length=4, batch_size=4, reach=[(0, 0.3), (20, 0.01)])
    run = train(agent, Echo, 40, out="run", evaluate_every=40, evaluation_episodes=2)
    script = "import oribi; print(*oribi.load('run').act([0, 0]))"
    elsewhere = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    found = [*run.policy.act([0, 0]), *map(float, elsewhere), oribi.evaluate(run.policy, Echo, 2).mean]
    assert_allclose([*found, run.metrics[-1]["evaluation_return"]], 0.5, atol=0.01)

    record = json.loads(Path("run/settings.json").read_text())
    for name, cause in [("__main__:Gentle", "cannot be imported"), ("toy_envs:Sampler", "not an agent")]:
        Path("run/settings.json").write_text(json.dumps(record | {"policy_agent": name}))
        with pytest.raises(oribi.OribiError, match=f"{cause}.*agent="):
            oribi.load("run")
    assert_allclose(oribi.load("run", agent=Gentle).act([0, 0]), 0.5, atol=0.01)


OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (200, 2))


@functools.cache
def model_for(outputs, tasks):
    spec = dataclasses.replace(describe_spaces(UNIT, gym.spaces.Discrete(3), {}), tasks=tasks)
    model = BuiltModel(small_network(), spec, outputs)
    return model, random_params(model, np.random.default_rng(0))


def served(agent, tasks=()):
    """The name of the class that the agent's saved policy acts with, and that policy."""
    model, params = model_for(agent.outputs(), tasks)
    serving = Serving(model, serving_agent(agent, model))
    return type(serving.agent).__name__, oribi.Policy(TrainedModel(serving, params, ZERO_HPARAMS, None, None))


def acting(parent, choose):
    def act(self, prediction, context):
        return choose(prediction, context), parent.act(self, prediction, context)[1]

    return type("Own", (parent,), {"act": act})()


def at_random(prediction, context):
    return jax.random.randint(context.key, (len(prediction.value), 1), 0, 3)


def worst_unless_exploring(prediction, context):
    return at_random(prediction, context) if context.exploring else jnp.argmin(prediction.q_values, -1)[:, None]


def inverted(prediction):
    return dataclasses.replace(prediction, outputs=-prediction.outputs)


@pytest.mark.parametrize(
    ("parent", "choose", "served_by", "pick"),
    [
        (oribi.Impala, lambda p, c: p.policy.sample(jax.random.split(c.key)[1]), "Impala", np.argmax),
        (oribi.Impala, lambda p, c: p.policy.sample_and_log_prob(c.key)[0], "Impala", np.argmax),
        (oribi.Impala, lambda p, c: p.policy.mode(), "Own", np.argmax),
        (oribi.Impala, lambda p, c: inverted(p).policy.sample(c.key), "Own", np.argmin),
        (oribi.Impala, lambda p, c: (inverted(p) if c.greedy else p).policy.sample(c.key), "Own", np.argmin),
        (oribi.R2D2, lambda p, c: p.epsilon_greedy(c.key, 1.0), "R2D2", np.argmax),
        (oribi.R2D2, lambda p, c: p.epsilon_greedy(c.key, 1.0, -p.q_values), "Own", np.argmin),
        (oribi.R2D2, lambda p, c: inverted(p).epsilon_greedy(c.key, 1.0), "Own", np.argmin),
        (oribi.R2D2, worst_unless_exploring, "Own", np.argmin),
    ],
)
def test_exploration_is_left_out_and_the_class_is_needed_unless_act_returns_a_plain_draw(
    parent, choose, served_by, pick
):
    name, policy = served(acting(parent, choose))
    actions = policy.act(OBSERVATIONS, greedy=True)
    assert name == served_by
    assert actions.tolist() == pick(policy.outputs, axis=-1).tolist()


def test_epsilon_greedy_hardly_explores_in_a_saved_policy():
    _, policy = served(acting(oribi.R2D2, lambda p, c: p.epsilon_greedy(c.key, 1.0, -p.q_values)))
    assert np.mean(policy.act(OBSERVATIONS) == policy.outputs.argmin(-1)) > 0.98


@pytest.mark.parametrize("parent", [oribi.Impala, oribi.R2D2])
def test_an_agents_own_noise_stays_in_its_policy_which_refuses_to_be_greedy(parent):
    name, policy = served(acting(parent, at_random))
    assert (name, set(policy.act(np.zeros((50, 2))))) == ("Own", {0, 1, 2})
    with pytest.raises(oribi.OribiError, match=r"Have it draw none where context\.greedy is true"):
        policy.act([0, 0], greedy=True)


@pytest.mark.parametrize(
    "choose",
    [
        lambda p, c: jnp.ones((len(p.value), 1)) if c.greedy else at_random(p, c),
        lambda p, c: jnp.where(c.exploring, at_random(p, c), 1),
    ],
)
def test_an_agent_whose_noise_heeds_the_mode_can_be_greedy(choose):
    assert served(acting(oribi.R2D2, choose))[1].act([0, 0], greedy=True) == 1


@pytest.mark.parametrize(
    "draw_twice",
    [
        lambda p, keys: jnp.stack([p.policy.sample(key) for key in keys]),
        lambda p, keys: jax.vmap(p.policy.sample)(keys),
    ],
)
def test_an_export_does_not_make_two_draws_from_the_same_noise(draw_twice):
    _, policy = served(acting(oribi.Impala, lambda p, c: draw_twice(p, jax.random.split(c.key)).max(0)))
    with pytest.raises(oribi.OribiError, match="Make one draw"):
        trace_program(trained_model_of(policy), greedy=False)
    assert "noise" not in trace_program(trained_model_of(policy), greedy=True).inputs


def test_a_q_learner_that_samples_its_outputs_in_training_does_so_afterwards():
    _, policy = served(type("Soft", (oribi.Agent,), {"outputs": lambda self: "q"})())
    assert set(policy.act(np.zeros((50, 2)))) == {0, 1, 2}


def test_only_a_policy_whose_action_depends_on_the_task_requires_it():
    _, policy = served(acting(oribi.Impala, lambda p, c: 2 * p.task[:, None]), tasks=("a", "b"))
    with pytest.raises(oribi.OribiError, match=r"Pass task, as an index into \['a', 'b'\]"):
        policy.act([0, 0])
    assert [policy.act([0, 0], task=task) for task in (0, 1)] == [0, 2]
    _, policy = served(acting(oribi.Impala, lambda p, c: p.policy.mode()), tasks=("a", "b"))
    assert policy.act([0, 0]) == policy.outputs.argmax()


def test_a_policy_that_was_trained_without_a_mask_obeys_one():
    _, policy = served(oribi.Impala())
    assert policy.act(OBSERVATIONS[:3], action_mask=np.eye(3)).tolist() == [0, 1, 2]
