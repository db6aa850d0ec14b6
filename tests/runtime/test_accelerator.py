"""An accelerator's paths, on simulated devices: the same algorithm, data that crosses once, and one compilation."""

import collections
import contextlib
import logging
import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from jax_envs import WALK
from oribi.envs.batched import env_seeds
from oribi.networks import Conv, max_pool
from oribi.runtime.component import Stream, host_stream
from oribi.runtime.devices import replica
from oribi.runtime.gradient import choose_chunking
from oribi.runtime.machine import Platform
from support import AGENTS, SMALL, experiment, flat, small_network, train
from toy_envs import IMAGES, UNIT, Sampler

pytestmark = pytest.mark.usefixtures("accelerator")
PIXELS = small_network(convolutions=[(2, 5, 5)])
ATARI = {"img_height": 21, "img_width": 21, "max_episode_steps": 30}
SLOW = pytest.mark.thorough
EVERY_AGENT = AGENTS | {"sac": oribi.SAC(batch_size=4, critic_dense=[8], replay_ratio=8, replay_min_size=16)}


def task_for(name):
    network = oribi.Network(convolutions=[(2, 5, 5)], dense=[8])
    return (network, IMAGES | {"action_space": UNIT}) if name == "sac" else (PIXELS, IMAGES)


def give_memory(monkeypatch, size):
    monkeypatch.setattr(Platform, "device_memory", size)


def test_where_actors_run_and_how_many_follows_from_the_work_and_not_the_devices():
    def layout(agent="impala", network=None, **settings):
        placement = experiment(AGENTS[agent], Sampler, network, initialize=False, **settings).layout.placement
        return placement.acts_on_host, [device.id for device in placement.actors]

    assert layout(devices=4) == layout(devices=1) == (True, [0])
    assert layout(network=small_network(dense=(512, 512)), num_envs=64, devices=4) == (False, [0, 2])
    assert layout(network=PIXELS, env_kwargs=IMAGES, num_envs=512, devices=2) == (False, [0, 0, 1, 1])
    assert layout("a3c", PIXELS, env_kwargs=IMAGES, num_envs=2, pacing="free") == (False, [0])


@pytest.mark.parametrize("env", [Sampler, WALK], ids=["actors", "compiled"])
def test_a_light_network_takes_one_gpu_unless_more_are_asked_for(env):
    def learners(dense, devices=None):
        agent, network = AGENTS["impala"].replace(batch_size=64), small_network(dense=dense)
        return len(experiment(agent, env, network, False, num_envs=64, devices=devices).layout.placement.learner)

    assert (learners([64, 64]), learners([64, 64], devices=2), learners([512, 512])) == (1, 2, 4)


def test_a_convolutions_gradient_in_bfloat16_counts_every_pixel():
    images = np.ones((16, 42, 42, 1), np.float32)
    layer = Conv(2, 1, dtype="bfloat16")
    gradient = jax.jit(jax.grad(lambda params, x: (layer.apply(params, x) * x).sum()))
    for leaf in jax.tree.leaves(gradient(layer.init(jax.random.key(0), images[:1]), images)):
        assert_allclose(leaf, images.size, rtol=0.01)


def test_a_pools_gradient_has_no_scatter():
    gradient = jax.jit(jax.grad(lambda images: max_pool(images, 3, 2).sum()))
    program = jax.export.export(gradient, platforms=["cuda"])(jax.ShapeDtypeStruct((2, 84, 84, 16), "bfloat16"))
    assert not re.search(r"stablehlo\.\w*scatter", program.mlir_module())


@pytest.mark.parametrize(
    "name", ["a3c", *(pytest.param(name, marks=SLOW) for name in ("impala", "ppo", "r2d2", "sac"))]
)
def test_every_agent_makes_the_same_updates_on_one_device_and_on_four(name):
    agent, (network, kwargs) = EVERY_AGENT[name].replace(optimizer_epsilon=1e-3, batch_size=4), task_for(name)
    one, four = (train(agent, Sampler, 80, network, env_kwargs=kwargs, devices=devices) for devices in (1, 4))
    assert_allclose(flat(one.policy.params), flat(four.policy.params), atol=1e-4)
    assert one.metrics[-1]["updates"] == four.metrics[-1]["updates"] > 0


def test_a3cs_batches_are_full_however_its_envs_are_dealt_to_actors():
    agent, endless = AGENTS["a3c"].replace(batch_size=4), {"limit": 1000}
    runs = [train(agent, "toy_envs:Counter", 160, env_kwargs=endless, actors=actors) for actors in (1, 4)]
    assert [run.metrics[-1]["updates"] for run in runs] == [10, 10]


@contextlib.contextmanager
def counting_compilations():
    """Yields how often each program has been lowered for the same arguments. Compiling follows every lowering."""
    counts, log = collections.Counter(), logging.getLogger("jax._src.interpreters.pxla")
    handler = logging.Handler()
    handler.emit = lambda record: counts.update(re.findall(r"Compiling (\S+)", record.getMessage()))
    level = log.level
    log.addHandler(handler), log.setLevel(logging.DEBUG)
    try:
        yield counts
    finally:
        log.removeHandler(handler), log.setLevel(level)


@pytest.mark.parametrize(
    ("name", "settings", "memory"),
    [
        ("impala", {"num_envs": 2}, None),
        ("r2d2", {"pacing": "free"}, 10**9),
        pytest.param("impala", {"pacing": "free"}, None, marks=SLOW),
        pytest.param("r2d2", {}, None, marks=SLOW),
        pytest.param("impala", {"devices": 1}, None, marks=SLOW),
        pytest.param("r2d2", {"devices": 1}, 10**9, marks=SLOW),
    ],
)
def test_nothing_compiles_twice_and_nothing_crosses_unasked(name, settings, memory, monkeypatch, without_reuse):
    give_memory(monkeypatch, memory)
    settings = SMALL | {"num_envs": 8, "devices": 2, "env_kwargs": ATARI, "steps": 10**6, "report_every": 32} | settings
    with counting_compilations() as counts, oribi.Trainer(AGENTS[name], "Pong-v5", network=PIXELS, **settings) as run:
        jax.config.update("jax_transfer_guard", "disallow")  # for every thread
        try:
            next(report for report in run if report["step"] > 300)
            early = counts.copy()
            last = next(report for report in run if report["step"] > 900)
        finally:
            jax.config.update("jax_transfer_guard", "allow")
    assert last["updates"] > 20 and counts == early
    assert counts["jit(_fun)"] == 1  # as pmap names the update
    acting_devices = set(run._experiment.layout.placement.actors)
    assert 1 <= counts["jit(act_in_training)"] + counts["jit(_act_into_buffer)"] <= len(acting_devices)


@pytest.mark.parametrize(("backend", "acting"), [("envpool", "jit(unroll)"), ("gymnasium", "jit(act_in_training)")])
def test_nothing_compiles_twice_on_one_device(backend, acting, without_reuse):
    with counting_compilations() as counts:
        train(AGENTS["impala"], "CartPole-v1", 200, backend=backend, devices=1)
    assert counts[acting] == counts["jit(_fun)"] == 1


def test_observations_and_parameters_stay_on_a_device_that_both_acts_and_learns():
    built = experiment(AGENTS["impala"], Sampler, PIXELS, env_kwargs=IMAGES, devices=2)
    learner, collector = built.loop.learner, built.loop.collector
    snapshot = learner.snapshot(built.loop.scheduler.hparams)
    with contextlib.closing(collector):
        collector.start(snapshot, first_step=0)
        unrolls = collector.collect(give_up=bool)
    batches = []
    for unroll in unrolls:
        built.loop.batch_source.feed(unroll, True, batches.append)
    (batch,) = batches
    acted = [unroll.trajectory.steps.observation.arrays[0] for unroll in unrolls]
    learned = learner._devices.shard(batch.trajectory).steps.observation.addressable_shards
    assert [x.unsafe_buffer_pointer() for x in acted] == [shard.data.unsafe_buffer_pointer() for shard in learned]
    second = jax.devices()[1]
    for own, whole in zip(*map(jax.tree.leaves, (replica(snapshot.params, second), snapshot.params)), strict=True):
        assert own.unsafe_buffer_pointer() == whole.addressable_shards[1].data.unsafe_buffer_pointer()


def test_the_next_batch_is_made_while_the_last_update_runs():
    with oribi.Trainer(AGENTS["impala"], Sampler, network=small_network(), **SMALL, steps=200, report_every=200) as run:
        learner, in_flight = run._loop.learner, []
        learn = learner.learn
        learner.learn = lambda batch, hparams: in_flight.append(bool(learner._in_flight)) or learn(batch, hparams)
        list(run)
    assert len(in_flight) > 5 and all(in_flight[1:])


def test_envs_that_step_asynchronously_give_the_unrolls_of_envs_that_step_together():
    network = small_network(convolutions=[(2, 5, 5)], memory="gru")
    settings = {"env_kwargs": ATARI | {"max_episode_steps": 70}, "num_envs": 8, "actors": 1, "pacing": "free"}
    built = experiment(AGENTS["impala"].replace(unroll_length=16, batch_size=2), "Breakout-v5", network, **settings)
    collector, snapshot = (
        built.loop.collector,
        built.loop.learner.snapshot(built.loop.scheduler.hparams),
    )
    by_env, unroll_network = collections.defaultdict(list), jax.jit(built.model.unroll)
    with contextlib.closing(collector):
        collector.start(snapshot, first_step=0)
        while min(len(by_env[env]) for env in range(8)) < 6:
            (unroll,) = collector.collect(give_up=bool)
            collector.publish(snapshot)
            steps = unroll.trajectory.steps
            steps = steps._replace(observation=np.concatenate(steps.observation.arrays, 2)[0])
            policy = unroll_network(snapshot.params, steps, unroll.trajectory.memory)[0][:-1].policy
            assert_allclose(policy.log_prob(steps.previous_action[1:]), unroll.trajectory.extras["log_prob"], atol=1e-6)
            for row, env in enumerate(unroll.envs):
                by_env[env].append(jax.tree.map(lambda x, row=row: x[:-1, row], steps))
    whole = [jax.tree.map(lambda *parts: np.concatenate(parts), *by_env[env][:6]) for env in range(8)]
    steps = jax.tree.map(lambda *envs: np.stack(envs, 1), *whole)
    with contextlib.closing(built.source.open(env_seeds(range(8), *host_stream(0, Stream.ENVS, 0, 0)), 1)) as envs:
        together = [envs.reset(), *(envs.step(action[:, 0].astype(int)) for action in steps.previous_action[1:])]
    for name in ("observation", "reward", "first", "terminated", "truncated", "game_over"):
        assert_array_equal(getattr(steps, name), [getattr(step, name) for step in together])
    assert built.layout.steps_asynchronously and (steps.terminated & ~steps.game_over).any() and steps.truncated.any()


def test_a_share_that_would_not_fit_is_taken_in_chunks(monkeypatch):
    built = experiment(AGENTS["impala"], "Pong-v5", oribi.Network(torso="deep"), initialize=False)
    dummy, sizes = built.loop.learner._dummy_batch, []
    for memory in (10**11, 10**8, 10**6):
        give_memory(monkeypatch, memory)
        sizes.append(choose_chunking(built.layout.placement.platform, built.model).size(dummy))
    assert sizes[0] == 4 > sizes[1] >= sizes[2] == 1


@pytest.mark.parametrize("name", EVERY_AGENT)
def test_every_agents_update_lowers_for_cuda(name):
    network, kwargs = task_for(name)
    built = experiment(
        EVERY_AGENT[name],
        Sampler,
        network.replace(compute_dtype="bfloat16"),
        initialize=False,
        env_kwargs=kwargs,
        devices=2,
    )
    learner = built.loop.learner
    shapes = learner._devices.replicated_shapes(learner.state_shapes)
    batch = learner._dummy(shapes)
    arguments = learner._arguments(shapes, batch, built.loop.scheduler.hparams)
    program = jax.export.export(jax.jit(learner._learn), platforms=["cuda"])(*arguments).mlir_module()
    assert "stablehlo.convolution" in program and "all_reduce" in program and "callback" not in program
