"""Pacing, lag, errors and devices of the actors."""

import signal
import threading
import time

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oribi
from oribi.runtime import trajectories
from support import AGENTS, SMALL, experiment, flat, small_network, train
from toy_envs import IMAGES, Counter, Sampler


@pytest.mark.parametrize("lag", [0, 2])
def test_actors_lag_by_what_was_asked_and_ratios_show_it(lag):
    report = train(
        AGENTS["impala"].replace(learning_rate=0.01), Sampler, 200, small_network(normalize_observations=False), lag=lag
    ).metrics[5]
    assert report["policy_lag"] == lag
    assert (report["importance_ratio_deviation"] < 1e-6) == (lag == 0)


def test_with_free_pacing_no_actor_waits_for_another():
    released, timed_out = threading.Event(), []

    def make(index):
        env = Counter()
        if index == 1:  # The copy that is examined before training has the index 0.
            env.step = lambda action: Counter.step(env, action) if released.wait(60) else timed_out.append(1)
        return env

    settings = SMALL | {"num_envs": 2, "actors": 2, "pacing": "free", "steps": 200}
    with oribi.Trainer(AGENTS["a3c"], make, network=small_network(), **settings) as trainer:
        last = list(trainer)[-1]
        assert last["step"] == 200 and not timed_out
        released.set()


@pytest.mark.parametrize("pacing", ["fixed", "free"])
def test_an_error_in_an_actor_ends_the_run_with_that_error(pacing):
    others = set(threading.enumerate())  # Tests of stuck envs leave theirs behind.
    with pytest.raises(oribi.OribiError, match="the simulator broke"):
        train("impala", Counter, 10**9, actors=2, pacing=pacing, max_restarts=0, env_kwargs={"at": 9, "how": "raises"})
    assert not [thread for thread in set(threading.enumerate()) - others if thread.name.startswith("oribi")]


def test_a_signal_that_is_handled_late_still_ends_the_wait_for_a_stuck_actor():
    collector, received = experiment(AGENTS["impala"], Counter).loop.collector, []  # No actor is started.
    rescue = threading.Timer(5, collector._outboxes[0].put, [(None, "an unroll at last")])
    previous = signal.signal(signal.SIGALRM, lambda *_: received.append(time.sleep(0.2)))  # as on a busy machine
    try:
        rescue.start()
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        assert collector.collect(give_up=lambda: bool(received)) == []
    finally:
        rescue.cancel()
        signal.signal(signal.SIGALRM, previous)


def test_actors_on_devices_of_their_own_give_the_same_run(monkeypatch, accelerator):
    def params(**settings):
        agent = AGENTS["ppo"].replace(batch_size=6)
        network = small_network(convolutions=[(2, 5, 5)])
        return flat(
            train(agent, Sampler, 200, network, env_kwargs=IMAGES, actors=2, devices=2, **settings).policy.params
        )

    shared, joined, join = params(), [], trajectories.join
    monkeypatch.setattr(trajectories, "join", lambda parts: joined.extend(parts) or join(parts))
    assert_array_equal(params(actor_devices=2), shared)
    blocks = [block for part in joined for block in part.steps.observation.arrays]
    assert {block.device for block in blocks} == set(jax.devices()[2:]) and blocks[0].dtype == np.uint8
