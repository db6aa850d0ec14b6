"""Finding, joining and losing hosts, which are threads or processes of two simulated devices on 127.0.0.1."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from jax_envs import WALK
from oribi.experiments.config import RunSettings
from oribi.experiments.storage.checkpoints import Checkpoints
from oribi.experiments.storage.run_folder import read_reports
from oribi.runtime.hosts import Cluster, Hosts, Lifelines, find_cluster
from support import (
    AGENTS,
    RECURRENT,
    ROOT,
    collect_batch,
    experiment,
    flat,
    learner_state,
    raw_gradient,
    train,
    wait_until,
    with_plain_descent,
)
from toy_envs import Counter, Sampler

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
import pickle, sys, jax, numpy as np, oribi, jax_envs, support, toy_envs
from oribi.runtime import trajectories

*_, coordinator, _, _, _, rank = sys.argv
agent, batch, weights = pickle.load(open("batch", "rb"))
hosts = {"coordinator": coordinator, "num_hosts": 2, "rank": int(rank)}
built = support.experiment(support.with_plain_descent(agent), toy_envs.Sampler, support.RECURRENT, devices=2, **hosts)
half = np.split(np.arange(batch.num_unrolls), 2)[int(rank)]
gradient = support.raw_gradient(built, trajectories.take(batch, half), weights[half])
np.savez(f"batch{rank}", gradient=gradient, state=support.flat(support.learner_state(built)))

jax.default_backend = lambda: "gpu"
hosts |= {"devices": 2, "compilation_cache": False}
settings = support.SMALL | hosts | {"network": support.small_network(), "steps": 300, "out": "run"}
settings["info_keys"] = ["place"]
with oribi.Trainer(support.AGENTS["impala"], jax_envs.WALK, **settings) as stopped:
    next(report for report in stopped if report["step"] > 100)
stopped._hosts.sum(1)  # Rank 0 has saved by now.
resumed = oribi.train(support.AGENTS["impala"], jax_envs.WALK, **settings)
np.savez(f"host{rank}", steps=resumed.steps, params=support.flat(resumed.policy.params))
"""
PIXEL_HOST = """
import sys, jax, numpy as np, support, toy_envs

jax.default_backend = lambda: "gpu"
*_, coordinator, _, _, _, rank = sys.argv
hosts = {"coordinator": coordinator, "num_hosts": 2, "rank": int(rank), "devices": 2, "compilation_cache": False}
pixels = support.small_network(convolutions=[(2, 5, 5)])
run = support.train("impala", toy_envs.Sampler, 100, pixels, env_kwargs=toy_envs.IMAGES, **hosts)
np.savez(f"host{rank}", steps=run.steps, params=support.flat(run.policy.params))
"""
RUN = Path("run")


@contextlib.contextmanager
def two_hosts(program, argv=""):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    argv = f"{argv} --coordinator 127.0.0.1:{port} --num-hosts 2 --rank".split()
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])}
    del variables["JAX_COMPILATION_CACHE_DIR"]  # Under jax 0.12, CPU hosts hang with one.
    hosts = [subprocess.Popen([sys.executable, "-c", program, *argv, rank], env=variables) for rank in "01"]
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


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """The folder in which two hosts have run LEARNING_HOST, and what one device computes from the same."""
    folder = tmp_path_factory.mktemp("hosts")
    agent = AGENTS["ppo"].replace(batch_size=8, epochs=1, value_weight=2e-4)  # Plain descent needs a light value loss.
    alone = experiment(with_plain_descent(agent), Sampler, RECURRENT)
    batch, weights = collect_batch(alone, 8), np.linspace(1, 9, 8)
    assert batch.valid[:, :4].sum() != batch.valid[:, 4:].sum()
    (folder / "batch").write_bytes(cloudpickle.dumps((agent, batch, weights)))
    with contextlib.chdir(folder), two_hosts(LEARNING_HOST) as hosts:
        gradient, compiled = raw_gradient(alone, batch, weights), train("impala", WALK, 300, info_keys=["place"])
        assert [host.wait(300) for host in hosts] == [0, 0]
    return SimpleNamespace(folder=folder, gradient=gradient, state=flat(learner_state(alone)), compiled=compiled)


def test_two_hosts_learn_from_a_batch_as_one_device_does(learned):
    assert abs(learned.gradient).max() > 0.01
    for rank in "01":
        theirs = np.load(learned.folder / f"batch{rank}.npz")
        assert_allclose(theirs["gradient"], learned.gradient, atol=1e-5)
        assert_allclose(theirs["state"], learned.state, rtol=1e-4, atol=1e-5)


def test_two_hosts_with_accelerators_agree_and_their_compiled_loop_is_one_devices(learned, monkeypatch):
    monkeypatch.chdir(learned.folder)
    alone = learned.compiled
    assert agreed_steps() == 300
    for name in ("step", "episodes", "episode_return", "episode_length", "info/place", "updates", "policy_lag"):
        two, one = ([report.get(name, 0) for report in reports] for reports in (read_reports(RUN), alone.metrics))
        assert_allclose(two, one, atol=1e-3, err_msg=name)
    assert_allclose(np.load("host1.npz")["params"], flat(alone.policy.params), atol=1e-4)


@pytest.mark.thorough
def test_two_hosts_that_act_on_their_accelerators_agree():
    with two_hosts(PIXEL_HOST) as hosts:
        assert [host.wait(240) for host in hosts] == [0, 0]
    assert agreed_steps() == 100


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


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def set_up_host(port, rank, **settings):
    experiment(AGENTS["impala"], Counter, coordinator=f"127.0.0.1:{port}", num_hosts=2, rank=rank, **settings)


def meet(port, *counts_and_ranks):
    with ThreadPoolExecutor(len(counts_and_ranks)) as threads:
        return [threads.submit(Lifelines, Cluster(f"127.0.0.1:{port}", *each), 60) for each in counts_and_ranks]


@pytest.mark.parametrize(("rank", "message"), [(0, r"the ranks \[1\] have not come"), (1, "rank 0 has not come")])
def test_a_host_that_does_not_come_is_named(port, rank, message):
    with pytest.raises(oribi.OribiError, match=f"Cannot join the hosts at 127.0.0.1:{port}: {message}"):
        set_up_host(port, rank, host_timeout=0.1)
    assert not jax.distributed.is_initialized()


def test_a_port_in_use_or_out_of_range_is_refused(port):
    with socket.create_server(("127.0.0.1", port)), pytest.raises(oribi.OribiError, match="a free port"):
        set_up_host(port, rank=0)
    with pytest.raises(oribi.OribiError, match="must be host:port"):
        set_up_host(70000, rank=0)


def test_hosts_that_disagree_on_their_number_both_stop(port):
    leader, other = meet(port, (2, 0), (3, 1))
    assert "came as rank 1 of 3" in str(leader.exception()) and "rank 0 has given up" in str(other.exception())


def test_hosts_that_have_met_leave_the_port_free_and_notice_an_end(port):
    last, second, leader = (host.result() for host in meet(port, (3, 2), (3, 1), (3, 0)))
    socket.create_server(("127.0.0.1", port)).close()
    assert not (leader.any_cut() or second.any_cut() or last.any_cut())
    last._lines[0].close()
    wait_until(leader.any_cut)


def test_a_connection_that_is_no_host_does_not_count_as_one(port):
    def check_health():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with ThreadPoolExecutor(1) as thread:
        leader = thread.submit(meet, port, (2, 0))
        wait_until(check_health)
        (other,) = meet(port, (2, 1))
    assert not (leader.result()[0].result().any_cut() or other.result().any_cut())


def test_a_number_of_hosts_other_than_jaxs_own_is_refused(port, monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    with pytest.raises(oribi.OribiError, match=r"num_hosts=2, but JAX in this process is connected to 1 host"):
        set_up_host(port, rank=0)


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


TWO_ON_A_NODE = SRUN | {"SLURM_STEP_NODELIST": "a,b", "SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": "1"}


@pytest.mark.parametrize(
    ("variables", "own"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [2, 3]),
        ({"CUDA_VISIBLE_DEVICES": "4,5"}, [1]),
        ({"CUDA_VISIBLE_DEVICES": "0"}, None),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "2"}, None),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=2"}, None),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_PER_TASK": "2", "SLURM_GPU_BIND": "none"}, [2, 3]),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3", "JAX_LOCAL_DEVICE_IDS": "1"}, None),
    ],
)
def test_tasks_share_out_the_gpus_that_all_of_them_see(variables, own):
    assert find_cluster(RunSettings(), TWO_ON_A_NODE | variables).local_device_ids == own
