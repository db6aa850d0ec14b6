import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from oribi.envs.actions import ActionDecoder, single_action
from oribi.envs.masks import encode_scalar
from oribi.envs.spaces import describe_spaces, encode_mask, encode_observation, tokenize
from oribi.specs import Spec
from oribi.types import leaves
from support import flat, small_network, train
from toy_envs import UNIT, Sampler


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


@pytest.mark.parametrize("seed", range(8))
def test_any_spaces_train_and_act(seed):
    observation_space, action_space = random_spaces(seed)
    network = small_network(memory=["none", "lstm"][seed % 2], previous_action=True, previous_reward=True)
    kwargs = {"observation_space": observation_space, "action_space": action_space}
    run = train(["impala", "impala", "a3c", "ppo"][seed % 4], Sampler, 40, network, env_kwargs=kwargs, max_restarts=0)
    assert run.metrics[-1]["updates"] > 0 == run.metrics[-1]["skipped_updates"]
    assert np.isfinite(flat(run.policy.params)).all()
    assert action_space.contains(run.policy.act(observation_space.sample()))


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


@pytest.mark.parametrize("value", [[1, 0], (1.0, 0.0), np.array([1.0, 0.0]), np.array([[1, 0]]), [True, False]])
def test_harmless_differences_are_cast(value):
    encoded = encode_observation(describe_spaces(UNIT, UNIT, {}).observation, value)
    assert_array_equal(encoded, np.array([1, 0], np.float32), strict=True)


@pytest.mark.parametrize("reward", [2, np.array(2.0), np.array([2]), [2.0], np.float32(2)])
def test_a_reward_may_be_any_single_number(reward):
    assert encode_scalar(reward, "the reward") == 2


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


@pytest.mark.parametrize("mask", [[1, 0, 0, 1, 1], (np.array([1, 0]), np.array([0, 1, 1])), [[1, 0], [0, 1, 1]]])
def test_a_mask_may_be_flat_or_in_parts(mask):
    spec = describe_spaces(UNIT, spaces.MultiDiscrete([2, 3]), {"action_mask": mask})
    assert encode_mask(spec, None, {"action_mask": mask}).tolist() == [True, False, False, True, True]


def test_tokens_are_the_same_in_every_process_and_release():
    assert tokenize("go to it, go", 6).tolist() == [18880, 43597, 6596, 25674, 18880, 0]
