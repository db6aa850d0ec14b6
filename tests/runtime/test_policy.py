"""A policy acts as the actor and the learner do, and `apply` is its network as a pure function."""

import functools
import itertools

import gymnasium as gym
import jax
import numpy as np
import pytest
from agent_inputs import model_and_params
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from oribi.networks.parts import by_path
from oribi.runtime.hyperparameters import ZERO_HPARAMS
from oribi.runtime.serving import Serving, TrainedModel
from support import AGENTS, RECURRENT, SMALL, collect, experiment, flat, small_network, train
from toy_envs import ACTION_SPACES, UNIT, Masked, Sampler

SPACE = spaces.Dict(place=spaces.Discrete(3, start=5), speed=UNIT)


def untrained(agent, **spaces_and_network):
    model, params = model_and_params(agent, **spaces_and_network)
    return oribi.Policy(TrainedModel(Serving(model, agent), params, ZERO_HPARAMS, None, None))


MASK_IN_INFO = {"observation_space": Masked("info").observation_space, "action_space": Masked.action_space}
MASK_IN_INFO["info"] = {"action_mask": np.ones(4, np.int8)}


@pytest.fixture
def policy():
    network = dict(RECURRENT) | {"activation": "tanh"}
    return untrained(oribi.Impala(), observation_space=SPACE, action_space=ACTION_SPACES["mixed"], **network)


def observations(*leading):
    rng = np.random.default_rng(0)
    return {"place": rng.integers(5, 8, leading), "speed": rng.uniform(-1, 1, (*leading, 2)).astype(np.float32)}


def at(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


def test_apply_over_a_sequence_under_jit_equals_acting_step_by_step_and_has_gradients(policy):
    shown, rewards, first = observations(4, 3), np.arange(12.0).reshape(4, 3), np.eye(4, 3, -1, dtype=bool)
    values, previous = [], [np.zeros((3, 3))]
    for time in range(4):
        policy.reset(first[time])
        action = policy.act(at(shown, time), rewards[time], greedy=True)
        assert_allclose(policy.encode_action(action), policy.previous_action, atol=1e-5)
        values.append(policy.value)
        previous.append(policy.previous_action)

    def total_value(params, shown):
        prediction, memory = policy.apply(params, shown, first=first, reward=rewards, previous_action=previous[:-1])
        return prediction.value.sum(), (prediction, memory)

    differentiate = jax.grad(lambda p, speed: total_value(p, shown | {"speed": speed}), (0, 1), has_aux=True)
    (by_weight, by_speed), (prediction, memory) = jax.jit(differentiate)(policy.params, shown["speed"])
    assert_allclose(prediction.value, values, atol=1e-5)
    assert_allclose(flat(memory), flat(policy.memory), atol=1e-5)
    assert flat(by_weight["weights"]["shared"]["torso"]).any() and by_speed.all()
    one, _ = jax.jit(policy.apply)(policy.params, at(shown, (0, 1)))
    assert one.value == pytest.approx(values[0][1], abs=1e-5)


def test_a_policy_goes_on_from_a_memory_that_is_set(policy):
    shown = observations(3)
    policy.act(at(shown, 0))
    memory, previous_action = policy.memory, policy.previous_action
    policy.act(at(shown, 1), 1.0)
    expected, other = policy.value, policy.with_params(policy.params)
    other.memory, other.previous_action = memory, previous_action
    other.act(at(shown, 1), 1.0)
    assert other.value == expected
    other.memory = None
    other.act(at(shown, 1))
    assert other.value != expected
    with pytest.raises(oribi.OribiError, match=r"that of one episode is \(\[8\], \[8\]\)"):
        other.memory = np.zeros(8)
    with pytest.raises(oribi.OribiError, match="this policy's are"):
        policy.with_params(policy.params["weights"])


def test_a_network_that_reads_the_last_step_requires_it_after_an_episodes_first(policy):
    shown = observations(2, 1)
    policy.act(at(shown, 0))
    with pytest.raises(oribi.OribiError, match=r"Call act\(observation, reward\), or reset"):
        policy.act(at(shown, 1))
    policy.act(at(shown, 1), 0.0)
    for arguments in [(shown,), (at(shown, 1), policy.memory)]:
        with pytest.raises(oribi.OribiError, match="reads previous_action and reward"):
            policy.apply(policy.params, *arguments)
    policy.reset([True])
    policy.act(at(shown, 1))
    assert_allclose(jax.jit(policy.apply)(policy.params, at(shown, 1))[0].value, policy.value, atol=1e-5)


def test_apply_without_the_mask_of_training_gives_only_what_does_not_depend_on_it():
    policy = untrained(oribi.R2D2(), **MASK_IN_INFO)
    apply = functools.partial(jax.jit(policy.apply), policy.params, {"state": 0})
    (without, _), (masked, _), (free, _) = apply(), apply(action_mask=np.eye(4)[2]), apply(action_mask=True)
    with pytest.raises(oribi.OribiError, match="Pass action_mask to apply, or action_mask=True"):
        without.q_values.argmax()
    assert without.value == masked.value
    assert (masked.q_values > -1e8).tolist() == [False, False, True, False] and (free.q_values > -1e8).all()


def test_apply_obeys_the_mask_in_the_observation():
    policy = untrained(oribi.R2D2(), observation_space=Masked().observation_space, action_space=Masked.action_space)
    prediction, _ = jax.jit(policy.apply)(policy.params, {"state": np.arange(2), "action_mask": np.eye(2, 4, 2)})
    assert_array_equal(prediction.q_values.argmax(-1), [2, 3])
    both = {"state": 0, "action_mask": np.array([1, 1, 0, 0])}
    for legal in (0, 1):
        further = np.arange(4) != 1 - legal
        assert policy.act(both, greedy=True, action_mask=further) == legal
        assert jax.jit(policy.apply)(policy.params, both, action_mask=further)[0].q_values.argmax() == legal


class Wage(gym.Env):
    observation_space, action_space = UNIT, spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return [1, 1], {}

    def step(self, action):
        return [1, 1], 300.0, True, False, {}


@pytest.mark.parametrize(("name", "rate", "steps"), [("impala", 0.01, 1500), ("r2d2", 0.03, 400)])
def test_the_value_is_offered_in_the_envs_own_units_too(name, rate, steps):
    run = train(AGENTS[name].replace(learning_rate=rate), Wage, steps, out="run")
    for policy in (run.policy, oribi.load("run")):
        policy.act([1, 1])
        assert policy.env_value == pytest.approx(300, rel=0.05) and policy.value < 20


@pytest.mark.parametrize(
    ("multiplier", "normalize_rewards", "value"),
    [(0.01, False, 3), ("set", False, 3), ([(0, 1.0), (50, 20.0)], True, 2)],
)
def test_the_reward_multiplier_scales_values_and_nothing_in_the_envs_units(multiplier, normalize_rewards, value):
    agent = AGENTS["r2d2"].replace(learning_rate=0.03, value_rescaling=False, normalize_rewards=normalize_rewards)
    agent = agent if multiplier == "set" else agent.replace(reward_multiplier=multiplier)
    with oribi.Trainer(agent, Wage, steps=400, out="run", network=small_network(), **SMALL) as trainer:
        if multiplier == "set":
            trainer.set(reward_multiplier=0.01)
        *_, last = trainer
        trained = trainer.policy
    assert last["episode_return"] == 300 and last["reward_rms"] == pytest.approx(value, rel=0.01)
    for policy in (trained, oribi.load("run"), oribi.load("run", agent=oribi.R2D2(value_rescaling=False))):
        policy.act([1, 1])
        assert policy.env_value == pytest.approx(policy.value * 300 / value, rel=1e-3)
        assert policy.value == pytest.approx(value, rel=0.05)


def test_actor_learner_and_reloaded_policy_agree_across_an_episode_end():
    class Recording(oribi.Impala):
        def act(self, prediction, context):
            return prediction.policy.mode(), {"log_prob": prediction.value, "outputs": prediction.outputs}

    kwargs = {"observation_space": spaces.Box(999, 1001, (3,)), "action_space": ACTION_SPACES["mixed"]}
    trained = train("impala", Sampler, 300, RECURRENT, env_kwargs=kwargs, out="run", devices=4).policy
    built = experiment(Recording(unroll_length=12, batch_size=4), Sampler, RECURRENT, env_kwargs=kwargs)
    built.loop.learner.initialize(0, by_path(trained.params))
    unrolls = collect(built, 2)
    steps, extras, memory = unrolls[1]
    assert steps.first[1:-1].any() and not steps.first[0].all()
    prediction, _ = jax.jit(lambda: (built.model.unroll(trained.params, steps, memory)[0].outputs, None))()
    assert_allclose(prediction[:-1], extras["outputs"], atol=1e-5)

    batched, single = oribi.load("run"), oribi.load("run")
    assert_array_equal(flat(batched.params), flat(trained.params))
    assert batched.params["normalizer"]["0"]["mean"] == pytest.approx(1000, abs=0.2)
    for (steps, extras, _), time in itertools.product(unrolls, range(12)):
        batched.reset(steps.first[time])
        batched.act(steps.observation[time], steps.reward[time], greedy=True)
        if steps.first[time, 2]:
            single.reset()
        single.act(steps.observation[time, 2], steps.reward[time, 2], greedy=True)
        assert_allclose(batched.outputs, extras["outputs"][time], atol=1e-5)
        assert_allclose(single.outputs, extras["outputs"][time, 2], atol=1e-5)
        assert_allclose(single.value, batched.value[2], atol=1e-5)
        assert_allclose(single.memory[1], batched.memory[1][2], atol=1e-5)
    assert_array_equal(flat(batched.params), flat(trained.params))


def test_a_policy_names_what_is_wrong_with_a_call():
    policy = untrained(oribi.Impala(), **MASK_IN_INFO, memory="gru", memory_size=4)
    with pytest.raises(oribi.OribiError, match="Pass action_mask"):
        policy.act({"state": 0})
    with pytest.raises(oribi.OribiError, match=r"observation is a int.*\['state'\]"):
        policy.act(0, action_mask=[1, 1, 1, 1])
    assert policy.act({"state": [1, 1]}, action_mask=[[0, 1, 0, 0], [0, 0, 0, 1]]).tolist() == [1, 3]
    with pytest.raises(oribi.OribiError, match=r"remembers 2.*reset\(\)"):
        policy.act({"state": 1}, action_mask=[0, 1, 0, 0])


def test_a_policy_whose_mask_came_from_a_method_refuses_to_act_without_it_and_its_run_resumes():
    class Asked(Sampler):
        def action_masks(self):
            return [False, True, False]

    train("impala", Asked, 20, out="run")
    for policy in (train("impala", Asked, 40, out="run").policy, oribi.load("run")):
        assert policy.act([0, 0], action_mask=[0, 1, 0]) == 1
        with pytest.raises(oribi.OribiError, match=r"action_masks.*Pass action_mask"):
            policy.act([0, 0])


def test_act_and_apply_read_a_mask_alike():
    masked, free = untrained(oribi.R2D2(), **MASK_IN_INFO), untrained(oribi.R2D2())
    assert masked.act({"state": 0}, greedy=True, action_mask=True) == masked.outputs.argmax()
    assert (masked.outputs > -1e8).all()
    prediction, _ = jax.jit(free.apply)(free.params, np.zeros((3, 2)), action_mask=np.eye(3))
    assert jax.jit(lambda x: x.q_values.argmax(-1))(prediction).tolist() == [0, 1, 2]
    for call in (
        free.act,
        functools.partial(free.apply, free.params),
        functools.partial(jax.jit(free.apply), free.params),
    ):
        with pytest.raises(oribi.OribiError, match=r"action_mask is .* but the shape \(2, 3\) is needed"):
            call(np.zeros((2, 2)), action_mask=np.ones(3))
