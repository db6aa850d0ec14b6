import decimal
import fractions

import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import oribi
from batches import opened
from odd_envs import Plain
from oribi.envs.actions import ActionDecoder
from oribi.envs.masks import as_picture, encode_scalar
from oribi.envs.spaces import describe_spaces, encode_observation, tokenize, with_roles
from oribi.specs import Spec
from toy_envs import UNIT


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


def types_in(value):
    if isinstance(value, dict):
        return [(key, types_in(part)) for key, part in value.items()]
    if isinstance(value, tuple):
        return tuple(map(types_in, value))
    return type(value), value.dtype, value.shape


def test_an_action_has_the_types_of_a_sample_of_its_space():
    numbers = (
        spaces.Discrete(3),
        spaces.Discrete(3, dtype=np.int32),
        spaces.Box(0, 3, (), np.int64),
        spaces.Box(0, 1, ()),
    )
    arrays = spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3], np.uint8), spaces.Box(0, 1, (2,), np.float64)
    env = Plain()
    env.action_space = spaces.Dict([("z", spaces.Tuple(numbers)), ("a", spaces.Tuple(arrays))])
    with opened(lambda: env, count=1) as envs:
        envs.step(ActionDecoder(envs.spec)(envs.reset().previous_action))
    assert types_in(env.action) == types_in(env.action_space.sample())


@pytest.mark.parametrize(
    ("space", "role"),
    [
        (spaces.Box(-np.inf, np.inf, (50, 40)), "vector"),
        (spaces.Box(0, 5000, (4, 30, 30)), "vector"),
        (spaces.Box(0, np.linspace(1, 9, 900, dtype=np.float32).reshape(30, 30)), "vector"),
        (spaces.Box(0, 10**9, (50, 40), np.int64), "vector"),
        (spaces.Box(0, 1, (4, 80, 80)), "image"),
        (spaces.Box(-np.inf, np.inf, (84, 84, 3)), "image"),
        (spaces.Box(0, 255, (84, 84)), "image"),
        (spaces.Box(0, 65535, (84, 84), np.uint16), "image"),
    ],
)
def test_a_table_is_no_image_unless_a_stored_run_took_it_for_one(space, role):
    spec = describe_spaces(space, UNIT, {})
    stored = spec.to_json()
    assert spec.observation.role == Spec.from_json(stored).observation.role == role
    stored["observation"].pop("taken_as", None)  # as the first release stored it
    assert spec.with_guesses_of(Spec.from_json(stored)).observation.role == "image"


def test_a_guess_can_be_overridden():
    table, board = spaces.Box(-np.inf, np.inf, (50, 40)), spaces.Box(0, 9, (30, 30), np.uint8)
    spec = describe_spaces(spaces.Dict(depth=table, game=spaces.Dict(board=board)), UNIT, {})
    told = with_roles(spec, {"depth": "image", "game.board": "grid"})
    assert [leaf.role for leaf in Spec.from_json(told.to_json()).named_leaves().values()][:2] == ["image", "grid"]
    with pytest.raises(oribi.OribiError, match="Did you mean 'depth'"):
        with_roles(spec, {"dept": "image"})
    with pytest.raises(oribi.OribiError, match="needs integers"):
        with_roles(spec, {"depth": "grid"})
