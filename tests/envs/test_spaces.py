import enum
import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from batches import opened
from odd_envs import Plain
from oribi.envs.actions import ActionDecoder, single_action
from oribi.envs.spaces import describe_spaces, encode_observation, tokenize, with_roles
from oribi.experiments.config import RunSettings
from oribi.specs import Spec
from oribi.types import leaves
from support import flat, small_network, train
from toy_envs import UNIT, Sampler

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


def random_space(rng, acting, depth=0):
    shape = tuple(rng.integers(1, 4, rng.integers(0, 4)).tolist())
    makers = [
        lambda: spaces.Discrete(rng.integers(1, 5), start=rng.integers(-3, 12)),
        lambda: spaces.MultiDiscrete(rng.integers(1, 4, (2, 2)), start=rng.integers(-2, 3, (2, 2))),
        lambda: spaces.MultiBinary(int(rng.integers(1, 4))),
        lambda: spaces.Box(rng.choice([-np.inf, -3.3, 0.1]), rng.choice([np.inf, 0.7]), shape, np.float32),
        lambda: spaces.Box(-0.1, 0.3, shape, rng.choice([np.float16, np.float64])),
        lambda: spaces.Box(1, int(rng.choice([3, 100])), shape, rng.choice([np.uint8, np.int8, np.int64])),
        lambda: spaces.Box(-(10**6), 10**12, shape, np.int64),
        lambda: spaces.Box(0, 1, shape, bool),
    ]
    if not acting:
        makers += [
            lambda: spaces.Text(8),
            lambda: spaces.Box(0, 255, (21, 20, 2), np.uint8),
            lambda: spaces.Discrete(5000),
        ]
    if depth < 2 and rng.random() < 0.9 - 0.6 * depth:
        parts = [random_space(rng, acting, depth + 1) for _ in range(rng.integers(1, 4))]
        return spaces.Tuple(parts) if rng.random() < 0.5 else spaces.Dict(list(zip("zab", parts, strict=False)))
    return makers[rng.integers(len(makers))]()


def random_spaces(seed):
    rng = np.random.default_rng(seed)
    return random_space(rng, acting=False), random_space(rng, acting=True)


def test_any_space_encodes_and_any_network_output_decodes_into_it():
    for seed in range(300):
        observation_space, action_space = random_spaces(seed)
        described = describe_spaces(observation_space, action_space, {})
        spec = Spec.from_json(json.loads(json.dumps(described.to_json(), allow_nan=False)))
        assert spec.to_json() == described.to_json()
        observation_space.seed(seed)
        encoded = encode_observation(spec.observation, observation_space.sample())
        for found, dummy in zip(leaves(encoded), leaves(spec.dummy_step().observation), strict=True):
            assert (found.shape, found.dtype) == (dummy.shape, dummy.dtype)
        rng = np.random.default_rng(seed)
        choices = rng.integers(np.array(spec.choices, int), size=(5, len(spec.choices)))
        actions = ActionDecoder(spec)(
            np.hstack([choices, rng.normal(0, 2, (5, spec.continuous_size))], dtype=np.float32)
        )
        assert all(action_space.contains(single_action(actions, row)) for row in range(5)), action_space
        decoder = ActionDecoder(spec)
        encoded = decoder.encode(actions)
        assert_array_equal(encoded[:, : len(spec.choices)], choices)
        assert_array_equal(decoder.encode(single_action(actions, 0)), encoded[0])
        for again, before in zip(leaves(decoder(encoded)), leaves(actions), strict=True):
            assert_allclose(again.astype(float), before, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(3, 8))])
def test_any_spaces_train_and_act(seed):
    observation_space, action_space = random_spaces(seed)
    network = small_network(memory=["none", "lstm"][seed % 2], previous_action=True, previous_reward=True)
    kwargs = {"observation_space": observation_space, "action_space": action_space}
    run = train(["impala", "impala", "a3c", "ppo"][seed % 4], Sampler, 40, network, env_kwargs=kwargs, max_restarts=0)
    assert run.metrics[-1]["updates"] > 0 == run.metrics[-1]["skipped_updates"]
    assert np.isfinite(flat(run.policy.params)).all()
    assert action_space.contains(run.policy.act(observation_space.sample()))


@pytest.mark.parametrize("value", [[1, 0], (1.0, 0.0), np.array([1.0, 0.0]), np.array([[1, 0]]), [True, False]])
def test_harmless_differences_are_cast(value):
    encoded = encode_observation(describe_spaces(UNIT, UNIT, {}).observation, value)
    assert_array_equal(encoded, np.array([1, 0], np.float32), strict=True)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (UNIT, [1, 2, 3], r"shape \(3,\), but its space says \(2,\)"),
        (UNIT, None, "made of numbers"),
        (UNIT, [[1], [2, 3]], "ragged"),
        (UNIT, [1e300, 0], "must be finite"),
        (spaces.Discrete(3), 3, "outside its space"),
        (spaces.Discrete(3), 0.5, "cannot hold"),
        (spaces.Box(0, 255, (1,), np.uint8), [0.5], "uint8 cannot hold"),
        (spaces.Dict(a=UNIT), {"b": 1}, r"has the keys \['b'\].*\['a'\]"),
        (spaces.Tuple([UNIT, spaces.Text(2)]), ([0, 0], "a b c"), r"observation\[1\].*3 words and the limit is 2"),
    ],
)
def test_real_faults_are_named(space, value, message):
    with pytest.raises(oribi.OribiError, match=message):
        encode_observation(describe_spaces(space, UNIT, {}).observation, value)


@pytest.mark.parametrize(
    ("observation", "action", "message"),
    [
        (
            spaces.Dict(a=spaces.Tuple([UNIT, spaces.Sequence(UNIT)])),
            UNIT,
            r"observation\['a'\]\[1\] is a Sequence.*Pad",
        ),
        (spaces.Graph(UNIT, None), UNIT, "observation is a Graph.*Pad"),
        (UNIT, spaces.Dict(say=spaces.Text(5)), r"action\['say'\] is a Text.*Discrete"),
        (gym.Space(), UNIT, "Wrap the env"),
        (spaces.Dict(action_mask=spaces.MultiBinary(2)), spaces.Discrete(3), "2 entries.*3 choices"),
    ],
)
def test_other_spaces_are_refused_with_their_path_and_a_remedy(observation, action, message):
    with pytest.raises(oribi.OribiError, match=message):
        describe_spaces(observation, action, {})


def test_tokens_are_the_same_in_every_process_and_release():
    assert tokenize("go to it, go", 6).tolist() == [18880, 43597, 6596, 25674, 18880, 0]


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
