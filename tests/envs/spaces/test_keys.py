"""Keys that are members of an enum count as the strings or integers that they equal."""

import enum
import json

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import oribi
from batches import opened
from odd_envs import Plain
from oribi.envs.spaces import describe_spaces
from oribi.experiments.config import RunSettings

NAMES = {"ARM": "arm", "MASK": "action_mask", "WON": "won"}
KINDS = [enum.StrEnum("Key", NAMES), enum.Enum("Key", NAMES, type=str)]


def keyed(keys, index=0):
    class Keyed(Plain):
        def observe(self):
            return {keys.ARM: [0.5, 0.5], "other": 1}

        def info(self):
            return {keys.MASK: np.array([1, 0, 1])} | ({keys.WON: 3.0} if self.index else {})

    env = Keyed(index=index)
    env.observation_space = spaces.Dict({keys.ARM: env.observation_space, "other": spaces.Discrete(2)})
    env.action_space = spaces.Dict({keys.ARM: env.action_space})
    return env


@pytest.mark.parametrize("keys", KINDS)
@pytest.mark.parametrize("how", ["single", "NextStep", "SameStep", "wrapped"])
def test_spaces_masks_and_info_may_have_enum_keys(keys, how):
    env = SyncVectorEnv(
        [lambda: keyed(keys), lambda: keyed(keys, 1)], autoreset_mode=how if "Step" in how else "NextStep"
    )
    options = {"info_keys": RunSettings(info_keys=[keys.WON]).info_keys}
    wrappers = [lambda env: env] if how == "wrapped" else []
    with opened(
        (lambda index: keyed(keys, index)) if how == "single" else env, wrappers=wrappers, options=options
    ) as envs:
        steps = [envs.reset()] + [envs.step({"arm": np.array([2, 2])}) for _ in range(7)]
        assert [action[keys.ARM] for action in envs.call("get", "action")] == [2, 2]
        info = envs.take_events().info
    assert {type(key) for key in [*envs.spec.observation, *envs.spec.action, *info]} == {str}
    assert info == {"won": [3] * 6} and envs.spec.mask_origin == "info['action_mask']"
    assert steps[-1].action_mask.tolist() == [[1, 0, 1]] * 2 and (steps[-1].observation["arm"] == 0.5).all()


def test_integer_keys_of_any_type_are_stored_as_plain_ones():
    space = spaces.Dict({enum.IntEnum("Key", "ONE").ONE: spaces.Discrete(2), np.int64(2): spaces.Discrete(2)})
    stored = json.loads(json.dumps(describe_spaces(space, space, {}).to_json()))
    assert [key for key, _ in stored["observation"]["parts"]] == [1, 2]


def test_an_enum_that_equals_no_string_is_refused_with_the_kind_that_works():
    with pytest.raises(oribi.OribiError, match="StrEnum"):
        opened(lambda: keyed(enum.Enum("Key", NAMES)))
