import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from batches import opened
from odd_envs import Plain
from oribi.envs.actions import ActionDecoder
from oribi.envs.spaces import describe_spaces, encode_observation
from toy_envs import UNIT


def test_offsets_and_bounds_hold():
    action_space = spaces.Dict(a=spaces.Box(2, 6, (1,)), b=spaces.Discrete(3, start=-1))
    spec = describe_spaces(spaces.Discrete(4, start=10), action_space, {})
    assert encode_observation(spec.observation, 12) == 2
    actions = ActionDecoder(spec)(np.array([[0, -1], [1, 0.5], [2, 7]], np.float32))
    assert_array_equal(actions["b"], [-1, 0, 1])
    assert_allclose(actions["a"], [[2], [5], [6]])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ((3, [0.5]), "outside its space"),
        (([0, 1], [0.5]), r"has shape \(1,\), but \(2, 1\)"),
        (1, "parts of its space"),
    ],
)
def test_an_action_outside_the_space_cannot_be_encoded(action, message):
    spec = describe_spaces(UNIT, spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (1,))]), {})
    with pytest.raises(oribi.OribiError, match=message):
        ActionDecoder(spec).encode(action)


@pytest.mark.parametrize("action", [[3, 0], [-1, 0], [0, np.nan]])
def test_a_bad_action_never_reaches_an_env(action):
    spec = describe_spaces(UNIT, spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (1,))]), {})
    with pytest.raises(oribi.OribiError, match="action"):
        ActionDecoder(spec)(np.array([action], np.float32))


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
