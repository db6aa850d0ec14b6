import dataclasses
import os
import signal
import threading
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oribi
from oribi.envs.spaces.describe import describe_spaces
from oribi.experiments.settings.run import RunSettings
from oribi.runtime.hardware.hosts import Cluster, find_cluster
from oribi.runtime.monitoring.episodes import Episodes
from oribi.steps import Trajectory
from support import AGENTS, SMALL, experiment, flat, small_network, train
from toy_envs import UNIT, Counter, Masked, Sampler


@pytest.mark.parametrize(("num_envs", "batch_size", "actors"), [(1, 5, 1), (7, 3, 2), (5, 25, 3)])
def test_every_step_is_trained_on_once_whatever_the_batch_size(num_envs, batch_size, actors):
    agent = AGENTS["impala"].replace(batch_size=batch_size)
    run = train(agent, Counter, 333, num_envs=num_envs, actors=actors)
    assert run.steps == run.metrics[-1]["step"] == run.policy.params["normalizer"]["0"]["count"] == 333
    assert (run.metrics[-1]["episode_return"], run.metrics[-1]["episode_length"]) == (3, 3)


@pytest.mark.parametrize("lag", [0, 2])
def test_actors_lag_by_what_was_asked_and_ratios_show_it(lag):
    report = train(
        AGENTS["impala"].replace(learning_rate=0.01), Sampler, 200, small_network(normalize_observations=False), lag=lag
    ).metrics[5]
    assert report["policy_lag"] == lag
    assert (report["importance_ratio_deviation"] < 1e-6) == (lag == 0)


def test_with_free_pacing_no_actor_waits_for_another():
    released = threading.Event()

    def make(index):
        env = Counter()
        if index == 0:
            env.step = lambda action: released.wait(60) and Counter.step(env, action)
        return env

    settings = SMALL | {"num_envs": 2, "actors": 2, "pacing": "free", "steps": 200}
    with oribi.Trainer(AGENTS["a3c"], make, network=small_network(), **settings) as trainer:
        last = list(trainer)[-1]
        released.set()
    assert last["step"] == 200 and last["seconds"] < 60


@pytest.mark.parametrize("pacing", ["fixed", "free"])
def test_an_error_in_an_actor_ends_the_run_with_that_error(pacing):
    with pytest.raises(oribi.OribiError, match="the simulator broke"):
        train("impala", Counter, 10**9, actors=2, pacing=pacing, max_restarts=0, env_kwargs={"at": 9, "how": "raises"})
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("oribi")]


def poisoned(when):
    class Poisoned(oribi.Impala):
        def loss(self, model, params, state, batch, context):
            loss = super().loss(model, params, state, batch, context)
            return dataclasses.replace(loss, per_step=loss.per_step * jnp.where(when(context.steps), jnp.nan, 1))

    return Poisoned(unroll_length=4, batch_size=4)


def test_a_signal_that_is_handled_late_still_ends_the_wait_for_a_stuck_actor():
    collector, received = experiment(AGENTS["impala"], Counter).components.collector, []  # No actor is started.
    rescue = threading.Timer(5, collector._outboxes[0].put, [(None, "an unroll at last")])
    previous = signal.signal(signal.SIGALRM, lambda *_: received.append(time.sleep(0.2)))  # as on a busy machine
    try:
        rescue.start()
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        assert collector.collect(give_up=lambda: bool(received)) == []
    finally:
        rescue.cancel()
        signal.signal(signal.SIGALRM, previous)


def test_an_update_that_is_not_finite_is_skipped_and_counted():
    run = train(poisoned(lambda steps: steps == 32), Counter, 160, env_kwargs={"limit": 1000}, devices=2)
    assert run.metrics[-1]["skipped_updates"] == 1
    assert np.isfinite(flat(run.policy.params)).all()


def test_a_run_that_stays_not_finite_stops_with_its_last_good_state_saved():
    with pytest.raises(oribi.OribiError, match="in a row were not finite"):
        train(poisoned(lambda steps: steps > 50), Counter, 10_000, out="run")
    assert np.isfinite(flat(oribi.load("run").params)).all()


def test_three_lives_of_ten_points_are_one_game_of_thirty():
    steps = describe_spaces(UNIT, UNIT, {}).blank_step(6, 1)
    steps.first[1::2], steps.terminated[1::2], steps.reward[1::2], steps.game_over[5] = False, True, 10, True
    episodes = Episodes(1)
    for part in (slice(0, 4), slice(3, 6)):
        episodes.add(np.array([0]), Trajectory(jax.tree.map(lambda x, part=part: x[part], steps), {}, None))
    assert list(episodes.recent) == [(30, 3)]


def test_default_workers_follow_the_cores_that_the_process_may_use(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5, 6}, raising=False)
    assert [
        experiment(AGENTS["impala"], env, workers=None).layout.workers for env in (Counter, "Ant-v4", "CartPole-v1")
    ] == [
        2,
        2,
        1,
    ]


def test_without_jit_a_users_module_sees_real_numbers():
    seen = []

    class Watched(nn.Module):
        @nn.compact
        def __call__(self, observation):
            if not isinstance(observation["count"], jax.core.Tracer):
                seen.append(float(observation["count"][0, 0]))
            return observation["count"]

    network = oribi.Network(torso=Watched(), normalize_observations=False, separate_value=False)
    assert train("impala", Counter, 12, network, jit=False).metrics[-1]["updates"] == 1
    assert {1.0, 2.0, 3.0} <= set(seen)


def test_a_policy_names_what_is_wrong_with_a_call():
    policy = train("impala", Masked, 20, small_network(memory="gru"), env_kwargs={"where": "info"}).policy
    with pytest.raises(oribi.OribiError, match="Pass action_mask"):
        policy.act({"state": 0})
    with pytest.raises(oribi.OribiError, match=r"observation is a int.*\['state'\]"):
        policy.act(0, action_mask=[1, 1, 1, 1])
    assert policy.act({"state": [1, 1]}, action_mask=[[0, 1, 0, 0], [0, 0, 0, 1]]).tolist() == [1, 3]
    with pytest.raises(oribi.OribiError, match=r"remembers 2.*reset\(\)"):
        policy.act({"state": 1}, action_mask=[0, 1, 0, 0])


SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_JOB_ID": "1230042", "SLURM_STEP_NUM_NODES": "4"}


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-05,09]", "gpu03"), ("a1,b[2-4]", "a1"), ("r[1,2]n[7-8]", "r1n7")]
)
def test_a_cluster_is_read_from_slurm(nodes, first):
    assert find_cluster(RunSettings(), SRUN | {"SLURM_STEP_NODELIST": nodes}) == Cluster(f"{first}:20042", 4, 3)


def test_flags_win_over_slurm_and_must_be_complete():
    assert find_cluster(RunSettings(), {"SLURM_NTASKS": "8"}) is None
    assert find_cluster(RunSettings(num_hosts=1), SRUN) is None
    assert find_cluster(RunSettings(coordinator="127.0.0.1:9", num_hosts=2, rank=1), SRUN) == Cluster(
        "127.0.0.1:9", 2, 1
    )
    with pytest.raises(oribi.OribiError, match="all three"):
        find_cluster(RunSettings(num_hosts=2), {})
