import decimal
import fractions

import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import oribi
from oribi.envs.spaces import describe_spaces, encode_observation, tokenize
from oribi.envs.values import as_picture, encode_scalar
from toy_envs import UNIT


@pytest.mark.parametrize("reward", [2, np.array(2.0), np.array([2]), [2.0], np.float32(2)])
def test_a_reward_may_be_any_single_number(reward):
    assert encode_scalar(reward, "the reward") == 2


def leaf_of(space):
    return describe_spaces(space, UNIT, {}).observation


@pytest.mark.parametrize(
    "value",
    [
        np.array([0.5, 1], dtype=object),
        [decimal.Decimal("0.5"), True],
        [fractions.Fraction(1, 2), np.array(1)],
        np.array([[np.float16(0.5)], [1]], dtype=object),
    ],
)
def test_whatever_plainly_is_numbers_is_taken(value):
    assert encode_observation(leaf_of(UNIT), value).tolist() == [0.5, 1]
    assert encode_scalar(value[0], "the reward") == 0.5


@pytest.mark.parametrize("value", [np.array([0.5, None]), np.array([0.5, "1"], dtype=object), [1j, 0]])
def test_other_objects_are_not_numbers(value):
    with pytest.raises(oribi.OribiError, match="made of numbers"):
        encode_observation(leaf_of(UNIT), value)


@pytest.mark.parametrize(
    "text", [np.str_("go on"), np.array("go on"), np.array(["go on"], object), ["go on"], b"go on"]
)
def test_whatever_plainly_is_a_string_is_taken(text):
    assert encode_observation(leaf_of(spaces.Text(5)), text).tolist() == tokenize("go on", 5).tolist()


GREY = np.arange(30, dtype=np.uint8).reshape(5, 6) * 8


COLOUR = GREY[..., None].repeat(3, 2)


@pytest.mark.parametrize(
    "picture",
    [
        COLOUR.astype(np.int64),
        COLOUR / 255,
        COLOUR.astype(np.float32),
        COLOUR.transpose(2, 0, 1),
        COLOUR.tolist(),
        [0 * COLOUR, COLOUR],
        GREY,
        np.dstack([COLOUR, GREY]),
        Image.fromarray(GREY).convert("P"),
    ],
    ids=range(9),
)
def test_whatever_plainly_is_a_picture_is_taken(picture):
    np.testing.assert_array_equal(as_picture(picture), COLOUR, strict=True)


@pytest.mark.parametrize("picture", [None, "ansi", np.zeros(9), COLOUR * 9.0, np.full((5, 6, 3), np.nan)], ids=range(5))
def test_other_things_are_not_pictures(picture):
    with pytest.raises(oribi.OribiError, match="picture"):
        as_picture(picture)
