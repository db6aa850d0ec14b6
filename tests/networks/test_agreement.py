"""Modules under which actor and learner would disagree are refused, and memories over sequences keep to the seam."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from gymnasium import spaces

import oribi
from custom_modules import LastStep
from oribi.envs.spaces import describe_spaces
from oribi.networks import Memory
from oribi.networks.built_model import BuiltModel
from oribi.networks.checks import check_agreement
from oribi.networks.memory import Attention
from support import small_network, train
from toy_envs import UNIT, Sampler


class Centred(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + nn.Dense(2, kernel_init=nn.initializers.zeros)(x - x.mean(0, keepdims=True))


class SoftmaxOverRows(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        return nn.softmax(nn.Dense(self.outputs)(x), axis=0), x[:, 0]


class Dropping(nnx.Module):
    def __init__(self):
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.dropout(jnp.tile(x, (1, 8)))


def check(**parts):
    check_agreement(BuiltModel(oribi.Network(**parts), describe_spaces(UNIT, spaces.Discrete(3), {}), "policy"))


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"torso": Centred(), "memory": LastStep()}, "torso Centred mixes the rows"),
        ({"head": SoftmaxOverRows}, "head SoftmaxOverRows mixes the rows"),
        ({"torso": Dropping()}, "as dropout does"),
        ({"memory": LastStep("no reset")}, "LastStep lets one episode show in the next"),
        ({"memory": LastStep("no state")}, "LastStep gives other results step by step"),
        ({"memory": LastStep("shape")}, r"LastStep returned .* the state \[7, 64\]"),
        ({"memory": Memory()}, "needs a method blank_state"),
    ],
)
def test_a_module_that_would_disagree_with_itself_is_refused(parts, cause):
    with pytest.raises(oribi.OribiError, match=cause):
        check(**parts)


def test_a_users_memory_over_sequences_trains_on_policy_and_loads():
    run = train("impala", Sampler, network=small_network(memory=LastStep()), lag=0, out="run")
    assert max(report["importance_ratio_deviation"] for report in run.metrics) < 1e-5
    policy = oribi.load("run")
    policy.act([0, 1])
    assert policy.memory.shape == (8,)


def test_attention_sees_just_its_window_in_each_layer():
    memory, inputs = Attention(size=4, window=3, layers=2), np.random.default_rng(0).normal(size=(10, 1, 2))
    arguments = np.zeros((10, 1), bool), memory.blank_state(1, 2)

    shapes = jax.eval_shape(lambda: memory.init(jax.random.key(0), inputs, *arguments, method="unroll"))
    variables = jax.tree.map(lambda x: 0.05 + 0.05 * np.sin(np.arange(x.size)).reshape(x.shape), shapes)
    last_output = jax.jit(lambda inputs: memory.apply(variables, inputs, *arguments, method="unroll")[0][-1])
    matters = [(last_output(inputs + 9 * step[:, None, None]) != last_output(inputs)).any() for step in np.eye(10)]
    assert matters == [False] * 3 + [True] * 7
