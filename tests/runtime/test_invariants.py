"""Things that must be equal: N devices and one, actor and learner, one run and its repeat."""

import contextlib
import itertools
import logging

import jax
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from oribi.envs.backends.pool.envs import PoolEnvs
from oribi.runtime import trajectories
from oribi.runtime.learning import chunks
from support import (
    AGENTS,
    collect,
    collect_batch,
    experiment,
    flat,
    learner_state,
    raw_gradient,
    small_network,
    train,
    with_plain_descent,
)
from toy_envs import Sampler

RECURRENT = small_network(memory="lstm", previous_action=True, previous_reward=True)
ACTION_SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "multi": spaces.MultiDiscrete([3, 1, 2]),
    "mixed": spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(-2, 3, (2,))),
}
IMAGES = {"observation_space": spaces.Box(0, 255, (2, 20, 20), np.uint8)}


@pytest.mark.parametrize(
    ("name", "action", "memory"),
    [case for case in itertools.product(AGENTS, ACTION_SPACES, ["none", "lstm"]) if case[:2] != ("r2d2", "mixed")],
)
def test_every_agent_action_space_and_memory_trains_alike_on_one_and_two_devices(name, action, memory):
    agent = AGENTS[name].replace(optimizer_epsilon=1e-3)  # A tiny one would magnify rounding in tiny gradients.
    network = small_network(memory=memory, previous_action=True)
    settings = {"env_kwargs": {"action_space": ACTION_SPACES[action]}, "max_restarts": 0}
    one, two = (train(agent, Sampler, 60, network, devices=devices, **settings) for devices in (1, 2))
    assert one.metrics[-1]["updates"] > 0 == one.metrics[-1]["skipped_updates"]
    assert_allclose(flat(one.policy.params), flat(two.policy.params), atol=1e-4)


@pytest.mark.parametrize(("name", "width"), [("impala", 8), *((name, 25) for name in AGENTS)])
def test_raw_gradients_agree_on_1_2_and_4_devices(name, width):
    changes = {"ppo": {"epochs": 1, "minibatches": 1}, "r2d2": {"burn_in": 2}}.get(name, {})
    agent = with_plain_descent(AGENTS[name].replace(batch_size=width, **changes))
    built = [experiment(agent, Sampler, RECURRENT, devices=devices) for devices in (1, 2, 4)]
    batch = collect_batch(built[0], width)
    weights = np.random.default_rng(0).uniform(1, 9, width) if name == "r2d2" else 1.0
    one, *others = (raw_gradient(each, batch, weights=weights) for each in built)
    assert abs(one).max() > 0.01
    for other in others:
        assert_allclose(other, one, atol=2e-6)


def test_the_gradient_is_that_of_the_weighted_mean_over_valid_steps():
    built = experiment(with_plain_descent(AGENTS["r2d2"].replace(batch_size=5)), Sampler, devices=2)
    batch, weights, state = collect_batch(built, 5), np.array([2.0, 1, 8, 4, 1]), learner_state(built)

    def loss(trainable):
        whole = oribi.agents.agent.make_batch(built.config.agent, batch)
        per_step = built.config.agent.loss(
            built.model, state["params"] | {"weights": trainable}, state["agent"], whole, None
        ).per_step
        return (per_step * weights[None] / 8).sum() / batch.valid.sum()

    expected = jax.jit(jax.grad(loss))(state["params"]["weights"])
    assert not batch.valid.all()
    assert_allclose(raw_gradient(built, batch, weights=weights), flat(expected), atol=2e-6)


@pytest.mark.parametrize("name", ["impala", "ppo"])
def test_cache_sized_chunks_give_the_whole_batchs_gradient(name, monkeypatch):
    gradients = []
    for pixels in (10**9, 1):
        monkeypatch.setattr(chunks, "CPU_CHUNK_PIXELS", pixels)
        built = experiment(with_plain_descent(AGENTS[name]), Sampler, RECURRENT, env_kwargs=IMAGES)
        gradients.append(raw_gradient(built, collect_batch(built, 4)))
    assert_allclose(*gradients, atol=2e-6)


def test_actor_learner_and_reloaded_policy_agree_across_an_episode_end():
    class Recording(oribi.Impala):
        def act(self, prediction, context):
            return prediction.policy.mode(), {"log_prob": prediction.value, "outputs": prediction.outputs}

    kwargs = {"observation_space": spaces.Box(999, 1001, (3,)), "action_space": ACTION_SPACES["mixed"]}
    trained = train("impala", Sampler, 300, RECURRENT, env_kwargs=kwargs, out="run", devices=4).policy
    built = experiment(Recording(unroll_length=12, batch_size=4), Sampler, RECURRENT, env_kwargs=kwargs)
    built.components.learner.initialize(0, trained.params)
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


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_scanned_and_stepped_unrolls_are_the_same(env_id, monkeypatch):
    def unrolls():
        agent = AGENTS["impala"].replace(unroll_length=16)
        return collect(experiment(agent, env_id, RECURRENT, env_kwargs={"max_episode_steps": 10}), 3)

    with monkeypatch.context() as patch:
        patch.setattr(PoolEnvs, "step", None)
        scanned = unrolls()
    monkeypatch.setattr(PoolEnvs, "traced", lambda _: None)
    stepped = unrolls()
    assert_allclose(flat(scanned), flat(stepped), atol=1e-4)
    assert_array_equal(stepped[0].steps.observation[-1], stepped[1].steps.observation[0])
    assert stepped[0].steps.first[1:].any()


@pytest.mark.parametrize("name", AGENTS)
def test_a_seed_gives_the_same_bits_whatever_the_timing_and_the_workers(name):
    def params(seed=0, delay=0.002, **settings):
        run = train(
            name, Sampler, 200, RECURRENT, seed=seed, num_envs=6, actors=2, env_kwargs={"delay": delay}, **settings
        )
        return flat(run.policy.params)

    first = params(workers=0)
    assert_array_equal(params(workers=3, out="run", checkpoint_seconds=0.05, report_every=7), first)
    if name == "impala":
        assert (params(seed=1, delay=0) != first).any()


def test_actors_on_devices_of_their_own_give_the_same_run(monkeypatch):
    def params(**settings):
        agent = AGENTS["ppo"].replace(batch_size=6)
        return flat(train(agent, Sampler, 200, env_kwargs=IMAGES, actors=2, devices=2, **settings).policy.params)

    shared, joined, join = params(), [], trajectories.join
    monkeypatch.setattr(trajectories, "join", lambda parts: joined.extend(parts) or join(parts))
    assert_array_equal(params(actor_devices=2), shared)
    assert all(isinstance(part.steps.observation, jax.Array) for part in joined)
    assert joined[0].steps.observation.dtype == np.uint8


@pytest.mark.parametrize(
    ("name", "env", "devices"),
    [("impala", "CartPole-v1", 1), ("ppo", Sampler, 2), ("a3c", Sampler, 2), ("r2d2", Sampler, 1)],
)
def test_nothing_recompiles_or_piles_up_after_the_first_update(name, env, devices, caplog):
    settings = {"num_envs": 3, "workers": 0, "quiet": True, "devices": devices, "report_every": 1, "steps": 700}
    kwargs = {"lengths": [1]} if env is Sampler else {}
    arrays = []
    with (
        oribi.Trainer(AGENTS[name], env, network=RECURRENT, env_kwargs=kwargs, **settings) as trainer,
        contextlib.ExitStack() as later,
    ):
        next(report for report in trainer if report["updates"])
        jax.config.update("jax_log_compiles", True)
        later.callback(jax.config.update, "jax_log_compiles", False)
        with caplog.at_level(logging.WARNING):
            arrays += [len(jax.live_arrays()) for _ in trainer]
    assert "Compiling" not in caplog.text
    assert max(arrays[len(arrays) // 2 :]) <= max(arrays[: len(arrays) // 2]) + 100


@pytest.mark.parametrize("kwargs", [{}, {"gray_scale": False, "stack_num": 2, "max_episode_steps": 30}])
def test_stacks_rebuilt_on_the_device_from_single_frames_are_the_envs_own(kwargs):
    def steps(**settings):
        agent, network = oribi.Impala(unroll_length=250, batch_size=2), small_network(convolutions=[(2, 8, 8)])
        return collect(experiment(agent, "Breakout-v5", network, num_envs=2, env_kwargs=kwargs, **settings))[0].steps

    on_host, on_device = steps(), steps(actor_devices=1)
    assert isinstance(on_device.observation, jax.Array) and on_host.first[1:].any()
    assert_array_equal(on_device.observation, on_host.observation)
