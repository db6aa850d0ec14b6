"""Building a model: its head, its equality, and the faults that it refuses."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_inputs import CONTEXT, loss_inputs, model_and_params
from gymnasium import spaces
from numpy.testing import assert_allclose

import oribi
from custom_modules import Head, Torso
from oribi.envs.spaces import describe_spaces
from oribi.networks.built_model import BuiltModel
from support import AGENTS, flat, train
from toy_envs import UNIT, Sampler


def model_for(space, **settings):
    return BuiltModel(oribi.Network(**settings), describe_spaces(space, spaces.Discrete(3), {}), "policy")


def test_a_value_with_a_last_axis_of_one_has_the_same_gradient():
    agent, gradients = AGENTS["impala"], []
    _, params, state, batch = loss_inputs(agent, action_space=UNIT, torso=Torso(), head=Head)
    for squeeze in (True, False):
        head = functools.partial(Head, squeeze=squeeze)
        model, _ = model_and_params(agent, action_space=UNIT, torso=Torso(), head=head)
        loss = functools.partial(agent.loss, model, state=state, batch=batch, context=CONTEXT)
        gradients.append(flat(jax.jit(jax.grad(lambda params, loss=loss: loss(params).per_step.mean()))(params)))
    assert_allclose(*gradients, atol=1e-6)
    assert abs(gradients[0]).max() > 0.01


def test_the_built_in_log_std_stops_at_its_clip_and_comes_back():
    class ThereAndBack(oribi.Agent):
        def loss(self, model, params, state, batch, context):
            entropy = model.unroll(params, batch.steps, batch.memory)[0][:-1].policy.entropy()
            return oribi.agents.Loss(jnp.where(context.progress < 0.75, -entropy, entropy), {"entropy": entropy})

    agent = ThereAndBack(unroll_length=4, batch_size=4, learning_rate=0.5, anneal_learning_rate=False)
    run = train(agent.replace(optimizer="rmsprop"), Sampler, 400, env_kwargs={"action_space": spaces.Box(-1, 1, (1,))})
    log_stds = [report["entropy"] - 0.5 * np.log(2 * np.pi * np.e) for report in run.metrics if "entropy" in report]
    assert max(log_stds) == pytest.approx(2) and log_stds[-1] < 0


class Inline(nn.Module):
    function: object

    @nn.compact
    def __call__(self, *inputs):
        return self.function(*inputs)

    def initialize_carry(self, key, input_shape):
        return jnp.zeros((input_shape[0], 4))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head": lambda n: Head(n, value_width=2)}, r"head Head returned a value of shape \(7, 2\).*\(7,\)"),
        ({"head": lambda n: Head(n + 1)}, r"head Head returned outputs of shape \(7, 4\), but \(7, 3\)"),
        ({"head": nn.Dense}, r"head Dense returned \[7, 3\]. Return \(outputs"),
        ({"head": Head(3)}, "pass the class Head"),
        ({"torso": Torso}, r"pass an instance, Torso\(...\)"),
        ({"torso": Inline(lambda x: nn.Dropout(0.5, deterministic=False)(x))}, "dropout.*deterministic=True"),
        ({"torso": Inline(lambda x: nn.BatchNorm(False)(x))}, "batch_stats.*LayerNorm"),
        ({"torso": Inline(lambda x: x.ravel())}, r"torso Inline returned \[14\] for 7 rows"),
        (
            {"torso": Inline(lambda x: x @ jnp.ones((5, 5)))},
            r"torso Inline failed on \[7, 2\] at .*test_built_model.py:\d+",
        ),
        ({"memory": Inline(lambda state, x: (x, x))}, r"memory Inline returned \(\[7, 64\], \[7, 64\]\).*\[7, 4\]"),
        ({"memory": nn.Dense(4)}, "memory Dense failed on initialize_carry"),
        ({"memory": "lsmt"}, "Did you mean 'lstm'"),
        ({"torso": "nature"}, "has no image"),
        ({"convolutions": [[32, 3]]}, r"\[channels, kernel, stride\]"),
    ],
)
def test_a_faulty_network_is_refused_in_the_users_own_terms(settings, message):
    with pytest.raises(oribi.OribiError, match=message):
        model_for(UNIT, **settings)


def test_models_are_equal_only_if_they_are_built_in_and_compute_the_same():
    def build(agent=None, space=UNIT, **settings):
        agent, spec = agent or oribi.SAC(), describe_spaces(space, UNIT, {})
        return BuiltModel(oribi.Network(dense=(4,), **settings), spec, agent.outputs(), None, agent.own_parts)

    assert len({build(), build(oribi.SAC(discount=0.5))}) == 1
    assert len({build(oribi.Impala(popart=True)) for _ in range(2)}) == 1
    agents = oribi.SAC(initial_temperature=0.5), oribi.SAC(critic_dense=(4,)), oribi.Impala()
    others = [*map(build, agents), build(activation="tanh"), build(space=spaces.Box(0, 1, (2,)))]
    assert len({build(), *others}) == 6
    own_part = type("Mine", (oribi.Impala,), {"own_parts": lambda self, model: {"knob": 0.0}})()
    for settings in ({"torso": Torso()}, {"head": Head}, {"agent": own_part}):
        model = build(**settings)
        assert not model.is_built_in and model in {model} and model != build(**settings)
