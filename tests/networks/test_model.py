import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from custom_modules import CountingCell, Head, Torso
from oribi.envs.spaces import describe_spaces
from oribi.networks import torsos
from oribi.networks.built_model import BuiltModel
from oribi.networks.memory import MEMORIES, make_memory
from support import (
    AGENTS,
    collect,
    collect_batch,
    experiment,
    learner_state,
    raw_gradient,
    small_network,
    train,
    with_plain_descent,
)
from toy_envs import UNIT, Sampler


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
        value_of = jax.jit(
            lambda step, model=model: model.step(model.init(jax.random.key(0)), step, {"shared": None})[0].value
        )
        values.append(np.asarray(value_of(step)))
    assert values[0].dtype == np.float32
    assert values[0] == pytest.approx(values[1], rel=1e-3)
    assert values[0] != 0


@pytest.mark.parametrize("memory", ["lstm", "gru", CountingCell(), nn.OptimizedLSTMCell(4)], ids=str)
def test_nothing_leaks_from_one_episode_into_the_next(memory):
    network = small_network(memory=memory, previous_action=True, previous_reward=True)
    built = experiment(AGENTS["impala"].replace(unroll_length=24), Sampler, network, num_envs=1)
    (steps, _, memory), params = collect(built)[0], learner_state(built)["params"]
    unroll = jax.jit(lambda steps, memory: built.model.unroll(params, steps, memory)[0].value)
    start = np.flatnonzero(steps.first)[2]
    past = np.arange(25)[:, None] < start
    disturbed = steps._replace(
        observation=steps.observation + past[..., None],
        reward=steps.reward + past + steps.first,
        previous_action=(steps.previous_action + (past | steps.first)[..., None]) % 3,
    )
    before, after = unroll(steps, memory), unroll(disturbed, jax.tree.map(lambda x: x + 1, memory))
    assert_array_equal(before[start:], after[start:])
    assert (before[:start] != after[:start]).all()


@pytest.mark.parametrize("name", [*MEMORIES, CountingCell()], ids=str)
def test_any_memory_gives_the_same_step_by_step_as_over_a_whole_sequence(name):
    memory = make_memory({"memory": name, "memory_size": 4, "memory_window": 3, "memory_layers": 2})
    rng = np.random.default_rng(0)
    inputs, first = rng.normal(size=(9, 3, 5)).astype(np.float32), rng.random((9, 3)) < 0.3
    weights, state = jax.jit(memory.init)([jax.random.key(0)] * len(memory.parts), inputs[0])
    weights = jax.tree.map(lambda x: x + 0.05 * rng.normal(size=x.shape).astype(x.dtype), weights)
    unroll = jax.jit(memory.unroll)
    whole, last_state = unroll(weights, inputs, first, state)
    for time in range(9):
        outputs, state = unroll(weights, inputs[time : time + 1], first[time : time + 1], state)
        assert_allclose(outputs[0], whole[time], atol=2e-5)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-5), state, last_state)


def test_each_episode_starts_from_the_cells_own_state():
    built = experiment(AGENTS["impala"], Sampler, small_network(memory=CountingCell()), env_kwargs={"lengths": [5]})
    ages = [trajectory.memory["shared"]["age"][0] for trajectory in collect(built, 4)[1:]]
    assert ages == [104, 102, 106]  # after 4, 8 and 12 steps, with 6 from one start to the next


def test_a_value_with_a_last_axis_of_one_has_the_same_gradient():
    gradients = []
    for squeeze in (True, False):
        network = oribi.Network(torso=Torso(), head=lambda n, squeeze=squeeze: Head(n, squeeze=squeeze))
        built = experiment(with_plain_descent(AGENTS["impala"]), "Pendulum-v1", network)
        gradients.append(raw_gradient(built, collect_batch(built, 4)))
    assert_allclose(*gradients, atol=1e-6)
    assert abs(gradients[0]).max() > 0.01


def test_the_built_in_log_std_stops_at_its_clip_and_comes_back():
    class ThereAndBack(oribi.Agent):
        def loss(self, model, params, state, batch, context):
            entropy = model.unroll(params, batch.steps, batch.memory)[0][:-1].policy.entropy()
            return oribi.agents.Loss(jnp.where(context.progress < 0.75, -entropy, entropy), {"entropy": entropy})

    agent = ThereAndBack(unroll_length=4, batch_size=4, learning_rate=0.5, anneal_learning_rate=False)
    run = train(agent.replace(optimizer="rmsprop"), Sampler, 400, env_kwargs={"action_space": spaces.Box(-1, 1, (1,))})
    log_stds = [report["entropy"] - 0.5 * np.log(2 * np.pi * np.e) for report in run.metrics if "entropy" in report]
    assert max(log_stds) == pytest.approx(2) and log_stds[-1] < 0


class Inline(nn.Module):
    function: object

    @nn.compact
    def __call__(self, *inputs):
        return self.function(*inputs)

    def initialize_carry(self, key, input_shape):
        return jnp.zeros((input_shape[0], 4))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head": lambda n: Head(n, value_width=2)}, r"head Head returned a value of shape \(7, 2\).*\(7,\)"),
        ({"head": lambda n: Head(n + 1)}, r"head Head returned outputs of shape \(7, 4\), but \(7, 3\)"),
        ({"head": nn.Dense}, r"head Dense returned \[7, 3\]. Return \(outputs"),
        ({"head": Head(3)}, "pass the class Head"),
        ({"torso": Torso}, r"pass an instance, Torso\(...\)"),
        ({"torso": Inline(lambda x: nn.Dropout(0.5, deterministic=False)(x))}, "dropout.*deterministic=True"),
        ({"torso": Inline(lambda x: nn.BatchNorm(False)(x))}, "batch_stats.*LayerNorm"),
        ({"torso": Inline(lambda x: x.ravel())}, r"torso Inline returned \[14\] for 7 rows"),
        ({"torso": Inline(lambda x: x @ jnp.ones((5, 5)))}, r"torso Inline failed on \[7, 2\] at .*test_model.py:\d+"),
        ({"memory": Inline(lambda state, x: (x, x))}, r"memory Inline returned \(\[7, 64\], \[7, 64\]\).*\[7, 4\]"),
        ({"memory": nn.Dense(4)}, "memory Dense failed on initialize_carry"),
        ({"memory": "lsmt"}, "Did you mean 'lstm'"),
        ({"torso": "nature"}, "has no image"),
        ({"convolutions": [[32, 3]]}, r"\[channels, kernel, stride\]"),
    ],
)
def test_a_faulty_network_is_refused_in_the_users_own_terms(settings, message):
    with pytest.raises(oribi.OribiError, match=message):
        model_for(UNIT, **settings)


def test_normalised_images_lose_their_background_and_keep_what_moves():
    frames = np.random.default_rng(0).integers(200, size=(1, 2, 20, 20), dtype=np.uint8).repeat(20, 0)
    frames[np.arange(20), 0, np.arange(20), 5] += 50
    model = model_for(pixels(2, 20, 20), normalize_images=True)
    start = model.normalizer.initial_moments()
    moments = model.normalizer.update(start, frames[None], np.ones((1, 20), bool), lambda x: x)
    deviation = np.sqrt(frames.var(0).mean() + (0.02 * 255) ** 2)
    assert_allclose(model.normalizer.standardize(moments, frames), (frames - frames.mean(0)) / deviation, atol=1e-4)
    assert not model.normalizer.standardize(start, frames).any()


def test_models_are_equal_only_if_they_are_built_in_and_compute_the_same():
    def build(agent=None, space=UNIT, **settings):
        agent, spec = agent or oribi.SAC(), describe_spaces(space, UNIT, {})
        return BuiltModel(oribi.Network(dense=(4,), **settings), spec, agent.outputs(), None, agent.own_parts)

    assert len({build(), build(oribi.SAC(discount=0.5))}) == 1
    assert len({build(oribi.Impala(popart=True)) for _ in range(2)}) == 1
    agents = oribi.SAC(initial_temperature=0.5), oribi.SAC(critic_dense=(4,)), oribi.Impala()
    others = [*map(build, agents), build(activation="tanh"), build(space=spaces.Box(0, 1, (2,)))]
    assert len({build(), *others}) == 6
    own_part = type("Mine", (oribi.Impala,), {"own_parts": lambda self, model: {"knob": 0.0}})()
    for settings in ({"torso": Torso()}, {"head": Head}, {"agent": own_part}):
        model = build(**settings)
        assert not model.is_built_in and model in {model} and model != build(**settings)
