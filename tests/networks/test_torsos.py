"""The built-in torso fits any image."""

import jax
import numpy as np
import pytest
from gymnasium import spaces

import oribi
from oribi.envs.spaces import describe_spaces
from oribi.networks import torsos
from oribi.networks.built_model import BuiltModel
from oribi.networks.checks import random_params


def model_for(space, **settings):
    return BuiltModel(oribi.Network(**settings), describe_spaces(space, spaces.Discrete(3), {}), "policy")


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def count(model):
    return sum(x.size for x in jax.tree.leaves(model.param_shapes["weights"]))


@pytest.mark.parametrize(
    ("shape", "layout", "seen"),
    [
        ((4, 84, 84), "auto", "84x84x4 image (channels first), convolutions 32@8/4, 64@4/2, 64@3/1"),
        ((84, 84, 4), "auto", "84x84x4 image (channels last)"),
        ((84, 84), "auto", "84x84x1 image"),
        ((4, 84, 84, 3), "auto", "84x84x12 image (channels last)"),
        ((4, 3, 84, 84), "auto", "84x84x12 image (channels first)"),
        ((20, 24, 32), "channels_last", "20x24x32 image (channels last)"),
        ((480, 640, 3), "auto", "64@3/1, 64@3/2, 64@3/2, 64@3/2"),
        ((7, 7, 3), "auto", "one-hot cells"),
    ],
)
def test_any_image_gets_a_fitting_torso(shape, layout, seen):
    model = model_for(pixels(*shape), image_layout=layout)
    assert seen in torsos.describe_encoder(model.spec.observation, model.network)
    assert count(model) < 2_000_000


def test_the_named_torsos_have_the_papers_sizes():
    head = 4 * 512 + 4 + 1
    assert count(model_for(pixels(4, 84, 84), torso="nature")) == 1_684_128 + head
    assert count(model_for(pixels(4, 84, 84), torso="deep")) == 1_089_232 + 4 * 256 + 4 + 1


@pytest.mark.parametrize("settings", [{}, {"torso": "deep"}, {"compute_dtype": "bfloat16"}])
def test_both_layouts_of_one_image_give_the_same_outputs(settings):
    image = np.random.default_rng(0).integers(256, size=(1, 3, 24, 28), dtype=np.uint8)
    values = []
    for observation in (image, image.transpose(0, 2, 3, 1)):
        model = model_for(pixels(*observation.shape[1:]), dense=(8,), **settings)
        step = model.spec.dummy_step(1)._replace(observation=observation)
        prediction, _ = jax.jit(model.step)(random_params(model, np.random.default_rng(0)), step, {"shared": None})
        assert prediction.value.dtype == np.float32 and np.any(np.asarray(prediction.torso_features))
        values.append(np.asarray(prediction.value))
    assert values[0] == pytest.approx(values[1], rel=1e-3)
