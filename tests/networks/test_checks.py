"""A user's module under which actor and learner would disagree is refused."""

import flax.linen as nn
import jax.numpy as jnp
import pytest
from flax import nnx
from gymnasium import spaces

import oribi
from custom_modules import LastStep
from oribi.envs.spaces import describe_spaces
from oribi.networks import Memory
from oribi.networks.built_model import BuiltModel
from oribi.networks.checks import check_agreement
from toy_envs import UNIT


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
