"""Runs on a Ray cluster of four CPUs. conftest.py says how these tests are run, and why they take no fixtures."""

import contextlib
import itertools
import logging
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oribi
from local_ray import actor_processes, further_node
from oribi.experiments.storage.run_folder import read_reports
from oribi.runtime.episodes import EpisodeTracker
from oribi.runtime.fleet.connection import connected_ray
from support import AGENTS, ORIBI, SMALL, command, flat, small_network, train, wait_until
from toy_envs import UNIT, Counter, Sampler

pytestmark = pytest.mark.usefixtures("cluster")
REMOTE = {"remote_actors": 2, "ray_address": "auto"}
ARGV = "--env toy_envs:Counter --num-envs 4 --batch-size 4 --unroll-length 4 --dense 8 --report-every 100"
OWN_MODULE = """
import flax.linen as nn

class Torso(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(x.reshape(len(x), -1))
"""


class Levels(Counter):
    """Its episodes last 50 steps, and end by their time limit alone."""

    level = 0

    def __init__(self, index=0):
        super().__init__(limit=50, index=index)

    def set_level(self, level):
        self.level = level

    def raise_level(self, by):
        self.level += by

    def get_level(self):
        return self.level


class OwnR2D2(oribi.R2D2):
    pass


def stacked_frames(index):
    return gym.wrappers.FrameStackObservation(Sampler(gym.spaces.Box(0, 255, (20, 20), np.uint8, seed=index)), 3)


def trainer(env=Levels, **settings):
    endless = {"steps": 10**9, "report_every": 1}
    return oribi.Trainer(AGENTS["impala"], env, network=small_network(), **SMALL | REMOTE | endless | settings)


def train_until(running, condition):
    return next(report for report in running if condition(report))


def is_whole_after(restarts, actors=2):
    return lambda report: report["fleet/restarts"] >= restarts and report["fleet/actors"] == actors


def count_nodes():
    return sum(node["Alive"] for node in connected_ray().nodes())


def assert_no_actor_is_left():
    wait_until(lambda: not actor_processes(), 30)


@contextlib.contextmanager
def warnings():
    heard, handler = [], logging.Handler()
    handler.emit = lambda record: heard.append(record.getMessage())
    logging.getLogger("oribi").addHandler(handler)
    try:
        yield heard
    finally:
        logging.getLogger("oribi").removeHandler(handler)


def test_a_users_code_gives_the_same_bits_on_a_fleet_which_then_outlives_an_actor():
    Path("library").mkdir()
    Path("library/own_torso.py").write_text(OWN_MODULE)
    with mock.patch.object(sys, "path", [*sys.path, "library"]):
        from own_torso import Torso
    agent = OwnR2D2(unroll_length=4, batch_size=4, replay_capacity=400, replay_min_size=16, n_step=1)
    settings = SMALL | {"network": oribi.Network(torso=Torso()), "steps": 10**9, "report_every": 100}
    with oribi.Trainer(agent, stacked_frames, actors=2, **settings) as local:
        train_until(local, lambda report: report["step"] >= 200)
    with oribi.Trainer(agent, stacked_frames, **REMOTE, **settings) as remote:
        report = train_until(remote, lambda report: report["step"] >= 200)
        assert report["updates"] > 5
        assert_array_equal(flat(remote.policy.params), flat(local.policy.params))
        actor_processes()[0].kill()
        assert train_until(remote, is_whole_after(1))["fleet/restarts"] == 1
    assert_no_actor_is_left()


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["impala", "a3c", "ppo", "sac"])
def test_every_agent_gives_the_bits_of_as_many_local_actors(name):
    sac = oribi.SAC(critic_dense=(4,), unroll_length=4, batch_size=4, replay_ratio=4, replay_min_size=16)
    agent, env, settings = {
        "impala": (AGENTS["impala"].replace(entropy_weight=[(0, 1.0), (200, 0.0)]), "CartPole-v1", {"lag": 2}),
        "a3c": (AGENTS["a3c"], [Sampler, lambda: Sampler(lengths=[3])], {"workers": 1}),
        "ppo": (AGENTS["ppo"], Sampler, {"num_envs": 5, "network": small_network(memory="lstm")}),
        "sac": (sac, Sampler, {"env_kwargs": {"action_space": UNIT}}),
    }[name]
    local, remote = (train(agent, env, 300, **settings | where) for where in ({"actors": 2}, REMOTE))
    assert_array_equal(flat(remote.policy.params), flat(local.policy.params))
    assert [report["policy_lag"] for report in remote.metrics] == [report["policy_lag"] for report in local.metrics]


@pytest.mark.thorough
@pytest.mark.parametrize("pacing", ["fixed", "free"])
def test_a_dead_or_hung_actors_episodes_are_cut_and_its_replacement_gets_the_calls(pacing):
    with (
        mock.patch.object(EpisodeTracker, "add", autospec=True, side_effect=EpisodeTracker.add) as added,
        warnings() as heard,
        trainer(pacing=pacing, remote_timeout=3) as running,
    ):
        running.call_envs("raise_level", 3)
        running.call_envs("raise_level", 4)
        for restarts, number in enumerate([signal.SIGKILL, signal.SIGSTOP], 1):
            list(itertools.islice(running, 5))
            min(actor_processes(), key=lambda process: process.create_time()).send_signal(number)
            episodes = train_until(running, is_whole_after(restarts))["episodes"]
            assert running.call_envs("get_level") == [7] * 4
            train_until(running, lambda report, episodes=episodes: report["episodes"] > episodes + 20)
        with pytest.raises(oribi.OribiError, match="set_lvl"):
            running.call_envs("set_lvl")
        next(iter(running))
    assert {report["episode_return"] for report in running.metrics if report["episodes"]} == {50}
    assert not any(call.args[2].steps.terminated.any() for call in added.call_args_list)
    assert len(heard) == 2 and "died" in heard[0] and "no answer for 3 s (remote_timeout)" in heard[1]
    assert_no_actor_is_left()


@pytest.mark.thorough
def test_with_free_pacing_actors_join_late_and_outlive_their_node():
    with warnings() as heard, trainer(pacing="free", remote_resources={"CPU": 3}) as running:
        assert train_until(running, lambda report: report["step"] > 100)["fleet/actors"] == 1
        assert "a place for 1 of the run's 2 remote actors, at CPU=3 each" in heard[0]
        running.call_envs("set_level", 7)
        assert sorted(running.call_envs("get_level"), key=bool) == [None, None, 7, 7]
        with further_node(cpus=3) as crash:
            train_until(running, is_whole_after(0))
            assert running.call_envs("get_level") == [7] * 4
            crash()
            train_until(running, is_whole_after(1, actors=1))
            wait_until(lambda: count_nodes() == 1)
        with further_node(cpus=3):
            train_until(running, is_whole_after(1))
        wait_until(lambda: count_nodes() == 1)
    assert_no_actor_is_left()


@pytest.mark.thorough
@pytest.mark.parametrize("pacing", ["fixed", "free"])
def test_a_cluster_that_is_too_small_says_so_at_once_and_then_ends_the_run(pacing):
    resources, places = ({"CPU": 3}, 1) if pacing == "fixed" else ({"licence": 1}, 0)
    with warnings() as heard, trainer(pacing=pacing, remote_resources=resources, remote_timeout=1) as running:
        assert f"a place for {places} of the run's 2" in heard[0]
        with pytest.raises(oribi.OribiError, match="Add nodes, or lower remote_actors"):
            list(running)
    assert_no_actor_is_left()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("how", "restarts", "message"),
    [
        ("raises", 0, r"(?s)Remote actor 0 on .*the simulator broke"),
        ("exits", 1, "lost 2 time.s. with no unroll in between, which is more than max_restarts=1"),
    ],
)
def test_a_fault_that_no_new_actor_cures_ends_the_run(how, restarts, message):
    with pytest.raises(oribi.OribiError, match=message):
        train(
            "impala", Counter, env_kwargs={"at": 3, "how": how}, max_restarts=restarts, **REMOTE | {"remote_actors": 1}
        )
    assert_no_actor_is_left()


@pytest.mark.thorough
def test_a_run_leaves_its_process_as_it_was_and_closes_its_envs():
    def process():
        threads = [thread.name for thread in threading.enumerate() if "oribi" in thread.name]
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        return (
            list(sys.path),
            dict(os.environ),
            sys.excepthook,
            resource.getrlimit(resource.RLIMIT_NOFILE),
            handlers,
            threads,
        )

    before, heard = process(), []
    previous = signal.signal(signal.SIGTERM, lambda *_: heard.append("SIGTERM"))
    train("impala", Counter, env_kwargs={"trace": os.getcwd()}, **REMOTE)
    signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, previous)
    assert process() == before and heard and not sys.modules["ray"].is_initialized()
    made, closed = ({file.name.partition("-")[2] for file in Path().glob(f"{event}-*")} for event in ("made", "closed"))
    assert len(made) == 5 and closed == made  # One showed its spaces.


@pytest.mark.thorough
def test_a_users_connection_is_used_and_each_version_is_put_once():
    import ray

    with ray.init("auto", logging_level="error"), mock.patch.object(ray, "put", side_effect=ray.put) as put:
        run = train(AGENTS["impala"].replace(learning_rate=0.1), Sampler, 200, remote_actors=2)
        assert ray.is_initialized()
        assert_no_actor_is_left()
        versions = [flat(call.args[0]).tobytes() for call in put.call_args_list[1:]]
        assert len(set(versions)) == len(versions) >= run.metrics[-1]["updates"] - 1
        with pytest.raises(oribi.OribiError, match="Leave out ray_address"):
            trainer(ray_address="127.0.0.1:9")
        port = os.environ["RAY_ADDRESS"].rpartition(":")[2]
        with trainer(remote_actors=1, ray_address=f"localhost:{port}") as running:
            running.call_envs("get_level")
            ray.shutdown()
            with pytest.raises(oribi.OribiError, match="connection to Ray was closed"):
                list(running)
    assert not ray.is_initialized()


@pytest.mark.thorough
def test_an_address_where_nothing_listens_is_refused():
    with pytest.raises(oribi.OribiError, match=r"No Ray cluster answers at 127\.0\.0\.1:9"):
        trainer(ray_address="127.0.0.1:9")


@pytest.mark.thorough
def test_no_actor_outlives_the_command_which_resumes_with_any_number():
    def steps():
        return [report["step"] for report in read_reports(Path("run"))] or [0]

    argv = f"train impala {ARGV} --out run --checkpoint-seconds 0".split()
    for number, code, actors in [(signal.SIGTERM, 75, "2"), (signal.SIGKILL, -9, "1")]:
        remote = ["--steps", "1e9", "--remote-actors", actors, "--ray-address", os.environ["RAY_ADDRESS"]]
        enough = steps()[-1] + 300
        with subprocess.Popen([*ORIBI, *argv, *remote, "--profile"], stderr=subprocess.PIPE, text=True) as run:
            wait_until(lambda enough=enough, run=run: steps()[-1] > enough or run.poll() is not None)
            run.send_signal(number)
            printed = run.stderr.read()
        assert run.returncode == code, printed
        assert code < 0 or all(text in printed for text in ("MB/s of unrolls in", "lag", "waiting for the learner"))
        assert_no_actor_is_left()
    end = steps()[-1] + 200
    assert command(*argv, "--steps", str(end), "--workers", "0").returncode == 0
    assert steps() == sorted(set(steps())) and steps()[-1] == end


@pytest.mark.thorough
def test_two_hosts_with_a_fleet_each_learn_as_they_do_with_threads():
    variables = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    for out, actors in {"local": "--actors 1", "remote": "--remote-actors 1 --ray-address auto"}.items():
        with socket.create_server(("127.0.0.1", 0)) as free:
            hosts = f"--coordinator 127.0.0.1:{free.getsockname()[1]} --num-hosts 2 --rank"
        argv = f"train impala {ARGV} --steps 400 --workers 0 --out {out} {actors} {hosts}".split()
        running = [subprocess.Popen([*ORIBI, *argv, rank], env=variables) for rank in "01"]
        assert [host.wait() for host in running] == [0, 0]
    assert_array_equal(flat(oribi.load("remote").params), flat(oribi.load("local").params))
    assert read_reports(Path("remote"))[-1]["fleet/actors"] == 2


@pytest.mark.thorough
def test_a_sweeps_runs_share_the_cluster():
    fleet = 'remote_actors = 1\nray_address = "auto"\nremote_resources = {CPU = 0.5}\n'
    Path("s.toml").write_text(
        f'agents = ["impala"]\nenvs = ["toy_envs:Counter"]\nseeds = [0, 1]\nsteps = 2000\n{fleet}'
    )
    swept = command("sweep", "s.toml", "--out", "runs")
    assert swept.returncode == 0, swept.stderr
    assert [read_reports(run)[-1]["fleet/actors"] for run in Path("runs").glob("*/*/seed*")] == [1, 1]
