"""Two processes of two simulated devices each, on the loopback address."""

import contextlib
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from jax_envs import WALK
from oribi.experiments.storage.checkpoints import Checkpoints
from oribi.experiments.storage.run_folder import read_reports
from oribi.runtime.hosts import Hosts
from support import (
    AGENTS,
    RECURRENT,
    collect_batch,
    experiment,
    flat,
    learner_state,
    raw_gradient,
    train,
    wait_until,
    with_plain_descent,
)
from toy_envs import Sampler

TRAINING_HOST = """
import sys, numpy as np, oribi, support
from oribi.experiments import cli
from oribi.runtime import hosts

def close_and_keep(trainer, kind, *_):
    trainer.close()
    if kind is None or issubclass(kind, SystemExit):
        keep(trainer)

def keep(trainer):
    np.savez(f"host{trainer._hosts.rank}", params=support.flat(trainer.policy.params), steps=trainer.steps)

oribi.Trainer.__exit__ = close_and_keep
hosts._SECONDS_AFTER_A_SIGNAL = 4
cli.main()
"""
LEARNING_HOST = """
import pickle, sys, numpy as np, support, toy_envs
from oribi.runtime import trajectories

*_, coordinator, _, _, _, rank = sys.argv
agent, batch, weights = pickle.load(open("batch", "rb"))
hosts = {"coordinator": coordinator, "num_hosts": 2, "rank": int(rank)}
built = support.experiment(support.with_plain_descent(agent), toy_envs.Sampler, support.RECURRENT, devices=2, **hosts)
half = np.split(np.arange(batch.num_unrolls), 2)[int(rank)]
gradient = support.raw_gradient(built, trajectories.take(batch, half), weights[half])
np.savez(f"host{rank}", gradient=gradient, state=support.flat(support.learner_state(built)))
"""
ACCELERATED_HOST = """
import sys, jax, numpy as np, oribi, jax_envs, support, toy_envs

jax.default_backend = lambda: "gpu"
*_, coordinator, _, _, _, rank = sys.argv
hosts = {"coordinator": coordinator, "num_hosts": 2, "rank": int(rank), "devices": 2, "compilation_cache": False}
pixels = support.small_network(convolutions=[(2, 5, 5)])
on_pixels = support.train("impala", toy_envs.Sampler, 100, pixels, env_kwargs=toy_envs.IMAGES, **hosts)
settings = support.SMALL | hosts | {"network": support.small_network(), "steps": 300, "out": "run"}
settings["info_keys"] = ["place"]
with oribi.Trainer(support.AGENTS["impala"], jax_envs.WALK, **settings) as stopped:
    next(report for report in stopped if report["step"] > 100)
stopped._hosts.sum(1)  # Rank 0 has saved by now.
resumed = oribi.train(support.AGENTS["impala"], jax_envs.WALK, **settings)
weights = {"params": support.flat(on_pixels.policy.params), "compiled": support.flat(resumed.policy.params)}
np.savez(f"host{rank}", steps=on_pixels.steps, **weights)
"""
RUN = Path("run")


@pytest.fixture(autouse=True)
def without_a_compilation_cache(monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")  # Under jax 0.12, CPU hosts hang with one.


@contextlib.contextmanager
def two_hosts(program, words=""):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = f"{words} --coordinator 127.0.0.1:{port} --num-hosts 2 --rank".split()
    hosts = [subprocess.Popen([sys.executable, "-c", program, *words, rank]) for rank in "01"]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.wait()


def training(agent, steps):
    return two_hosts(
        TRAINING_HOST,
        f"train {agent} --env toy_envs:Sampler --out run --steps {steps} --num-envs 4 --batch-size 6 --unroll-length 4 "
        "--dense 8 --no-separate-value --workers 0 --devices 2 --checkpoint-seconds 0.3 --report-every 100 --quiet",
    )


def agreed_steps():
    first, second = (np.load(f"host{rank}.npz") for rank in "01")
    assert_array_equal(first["params"], second["params"])
    assert first["steps"] == second["steps"]
    return int(first["steps"])


def saved_step():
    return max(Checkpoints(RUN).steps(), default=0)


def wait_for_a_checkpoint_after(step, hosts):
    wait_until(lambda: saved_step() > step or hosts[0].poll() is not None)


def kill_after_a_checkpoint(hosts, victim):
    wait_for_a_checkpoint_after(saved_step(), hosts)
    hosts[victim].kill()
    return hosts[1 - victim].wait(120)


def assert_one_clean_log(end):
    reports = read_reports(RUN)
    assert (np.diff([report["step"] for report in reports]) > 0).all()
    assert reports[-1]["step"] == agreed_steps() == saved_step() == end
    assert reports[-1]["episodes"] == pytest.approx(end / 4, rel=0.25)  # Episodes last 4 steps on average.


def test_two_hosts_learn_from_a_batch_as_one_device_does():
    agent = AGENTS["ppo"].replace(batch_size=8, epochs=1, value_weight=2e-4)  # Plain descent needs a light value loss.
    alone = experiment(with_plain_descent(agent), Sampler, RECURRENT)
    batch, weights = collect_batch(alone, 8), np.linspace(1, 9, 8)
    Path("batch").write_bytes(cloudpickle.dumps((agent, batch, weights)))
    with two_hosts(LEARNING_HOST) as hosts:
        gradient = raw_gradient(alone, batch, weights)
        assert [host.wait(120) for host in hosts] == [0, 0]
    assert abs(gradient).max() > 0.01 and batch.valid[:, :4].sum() != batch.valid[:, 4:].sum()
    for rank in "01":
        assert_allclose(np.load(f"host{rank}.npz")["gradient"], gradient, atol=1e-5)
        assert_allclose(np.load(f"host{rank}.npz")["state"], flat(learner_state(alone)), rtol=1e-4, atol=1e-5)


def test_two_hosts_with_accelerators_agree_and_their_compiled_loop_is_one_devices():
    with two_hosts(ACCELERATED_HOST) as hosts:
        alone = train("impala", WALK, 300, info_keys=["place"])
        assert [host.wait(240) for host in hosts] == [0, 0]
    assert agreed_steps() == 100
    for name in ("step", "episodes", "episode_return", "episode_length", "info/place", "updates", "policy_lag"):
        two, one = ([report.get(name, 0) for report in reports] for reports in (read_reports(RUN), alone.metrics))
        assert_allclose(two, one, atol=1e-3, err_msg=name)
    assert_allclose(np.load("host1.npz")["compiled"], flat(alone.policy.params), atol=1e-4)


def test_a_host_that_is_stuck_ends_the_wait_after_a_timeout():
    released = threading.Event()
    with pytest.raises(oribi.OribiError, match=r"silent for 0.2 s \(host_timeout\)"):
        Hosts(count=2, timeout=0.2).together(released.wait)
    released.set()


@pytest.mark.thorough
def test_with_rank_0_stuck_a_signal_saves_on_rank_1_and_after_a_kill_too_the_run_ends_on_its_last_step():
    with training("impala", 10**7) as hosts:
        wait_for_a_checkpoint_after(0, hosts)
        hosts[0].send_signal(signal.SIGSTOP)
        hosts[1].send_signal(signal.SIGTERM)
        assert hosts[1].wait(60) == 75
    saved = np.load("host1.npz")
    assert saved_step() == saved["steps"]
    assert_array_equal(flat(oribi.load(RUN).params), saved["params"])
    with training("impala", 10**7) as hosts:
        assert kill_after_a_checkpoint(hosts, victim=0) != 0
    end = saved_step() + 501
    with training("impala", end) as hosts:
        assert [host.wait(120) for host in hosts] == [0, 0]
    assert_one_clean_log(end)


def test_after_rank_1_is_killed_the_hosts_resume_with_their_replays_and_a_signal_to_one_saves_both():
    agent = "r2d2 --replay-min-size 40 --replay-capacity 20000"
    with training(agent, 10**7) as hosts:
        wait_for_a_checkpoint_after(300, hosts)
        assert kill_after_a_checkpoint(hosts, victim=1) == 1
    saved = saved_step()
    with training(agent, 10**7) as hosts:
        wait_for_a_checkpoint_after(saved, hosts)
        hosts[1].send_signal(signal.SIGTERM)
        assert [host.wait(120) for host in hosts] == [75, 75]
    assert_one_clean_log(agreed_steps())
    assert next(report for report in read_reports(RUN) if report["step"] > saved)["replay_size"] > 300
