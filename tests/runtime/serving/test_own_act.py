"""A saved policy acts as its agent does, less exploration."""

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
from support import AGENTS, experiment, train
from toy_envs import UNIT, Sampler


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


def acting(parent, choose):
    def act(self, prediction, context):
        return choose(prediction, context), parent.act(self, prediction, context)[1]

    agent = AGENTS["r2d2" if parent is oribi.R2D2 else "impala"]
    kind = type("Own", (parent,), {"act": act})
    return experiment(kind(**{name: getattr(agent, name) for name in agent.model_fields_set}), Sampler)


def at_random(prediction, context):
    return jax.random.randint(context.key, (len(prediction.value), 1), 0, 3)


def worst_unless_exploring(prediction, context):
    return at_random(prediction, context) if context.exploring else jnp.argmin(prediction.q_values, -1)[:, None]


@pytest.mark.parametrize(
    ("parent", "choose", "served_by", "pick"),
    [
        (oribi.Impala, lambda p, c: p.policy.sample(jax.random.split(c.key)[1]), "Impala", np.argmax),
        (oribi.Impala, lambda p, c: p.policy.mode(), "Own", np.argmax),
        (oribi.R2D2, lambda p, c: p.epsilon_greedy(c.key, 1.0, p.q_values), "R2D2", np.argmax),
        (oribi.R2D2, lambda p, c: p.epsilon_greedy(c.key, 1.0, -p.q_values), "Own", np.argmin),
        (oribi.R2D2, at_random, "R2D2", np.argmax),
        (oribi.R2D2, worst_unless_exploring, "Own", np.argmin),
    ],
)
def test_exploration_is_left_out_and_the_class_is_needed_only_if_it_then_differs(parent, choose, served_by, pick):
    built = acting(parent, choose)
    policy = oribi.Policy(built.trained_model())
    actions = policy.act(np.random.default_rng(0).uniform(-1, 1, (20, 2)), greedy=True)
    assert type(built.serving.agent).__name__ == served_by
    assert actions.tolist() == pick(policy.outputs, axis=-1).tolist()


def test_greedy_says_so_when_it_cannot_remove_an_agents_own_noise(caplog):
    oribi.Policy(acting(oribi.Impala, at_random).trained_model()).act([0, 0], greedy=True)
    assert "greedy cannot remove them" in caplog.text
