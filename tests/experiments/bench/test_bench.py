"""`oribi bench` keeps what it has when it is stopped, notices a wrong gradient, and names the bottleneck."""

import json
import signal
import subprocess
import types
from pathlib import Path

import jax
import pytest

import oribi
from oribi.experiments import cli, setup
from oribi.experiments.bench import command, probes
from oribi.runtime import gradient, hosts
from support import ORIBI


@pytest.mark.thorough
def test_a_stopped_benchmark_has_printed_and_written_what_it_found():
    with subprocess.Popen([*ORIBI, "bench", "--devices=2", "--json=found.json"], stdout=subprocess.PIPE) as bench:
        assert b"2 x cpu (simulated" in bench.stdout.readline()
        bench.send_signal(signal.SIGINT)
    found = json.loads(Path("found.json").read_text())
    assert (bench.returncode, found["complete"]) == (130, False)


def test_it_ends_at_its_time_limit_and_says_what_is_missing(capsys):
    assert cli.run(["bench", "--time-limit=0.05", "--json=found.json"]) == 0
    assert capsys.readouterr().out.count("ran out of time") == 3
    assert cli.run(["bench", "--json=no/such/folder.json"]) == 2


def test_the_default_time_limit_grows_with_the_devices_that_are_found_and_the_seconds(monkeypatch):
    def deadlines(devices, seconds=5, time_limit=None):
        allowed = []

        def run_group(group, argv, seconds_left):
            allowed.append(seconds_left)
            return [{"kind": "hardware", "devices": devices}] if group == "checks" else []

        monkeypatch.setattr(command, "_run_group", run_group)
        list(command._collect(command.BenchSettings(seconds=seconds, time_limit=time_limit)))
        return allowed

    monkeypatch.setattr(command, "time", types.SimpleNamespace(monotonic=lambda: 0))
    assert deadlines(1)[-1] < 8 * 60 and deadlines(8)[-1] < 13 * 60
    assert deadlines(8, time_limit=100)[-1] == pytest.approx(100)
    for devices, runs, seconds in [(1, 2, 5), (8, 5, 5), (8, 5, 60)]:
        checked, measured, _ = deadlines(devices, seconds)
        assert (measured - checked) / runs > 60 + 5 * 1.25 * seconds  # a minute to compile, and five measurements


def test_every_check_uses_all_devices_and_has_the_cpu_to_compare_with(monkeypatch):
    updates = {}
    monkeypatch.setitem(jax.config._value_holders, "jax_platforms", types.SimpleNamespace(value="cuda"))
    monkeypatch.setattr(jax.config, "update", updates.__setitem__)
    monkeypatch.setattr(probes, "find_platform", lambda: types.SimpleNamespace(devices=range(8)))
    _, *others = probes.check_probes(1, None)
    assert updates == {"jax_platforms": "cuda,cpu"} and all(8 in measure.args for _, measure in others)
    assert {subject.get("dtype") for subject, _ in others} == {"float32", "bfloat16", None}


def test_under_srun_each_task_measures_its_own_node(monkeypatch):
    class Alone(Exception):
        pass

    def join_hosts(settings, signal):
        assert hosts.find_cluster(settings, {"SLURM_STEP_NUM_TASKS": "2"}) is None
        raise Alone

    monkeypatch.setattr(setup, "join_hosts", join_hosts)
    for group in (probes.check_probes, probes.atari_probes, probes.jax_env_probes):
        for subject, measure in group(1, 1):
            if subject["kind"] != "hardware":
                with pytest.raises(Alone):
                    measure()


def test_devices_that_do_not_sum_their_gradients_fail_the_check(monkeypatch, without_reuse):
    assert probes._compare_gradients(oribi.PPO, devices=2)["passed"]
    monkeypatch.setattr(gradient, "sum_over_devices", lambda tree: tree)
    assert not probes._compare_gradients(oribi.PPO, devices=2)["passed"]


@pytest.mark.parametrize(
    ("envs", "acting", "learning", "whole", "bottleneck"),
    [(10, 9, 50, 9, "envs"), (50, 9, 50, 8, "acting"), (50, 40, 9, 9, "learning"), (50, 40, 40, 20, "sharing")],
)
def test_the_bottleneck_is_that_of_the_fewest_devices_that_are_nearly_the_fastest(
    envs, acting, learning, whole, bottleneck
):
    rates = {"envs": envs, "acting": acting, "learning": learning}
    findings = [
        {"agent": "Impala", "flags": {"num_envs": devices}, "frames_per_second": rates | {"whole": whole * speed}}
        for devices, speed in ((1, 0.5), (2, 1), (4, 1.05))
    ]
    conclusion = command._conclude(findings)
    assert (conclusion["bottleneck"], conclusion["flags"]) == (bottleneck, "--num-envs 2")


@pytest.mark.thorough
def test_the_whole_benchmark_passes(capsys):
    assert cli.run(["bench", "--seconds=0.2", "--json=found.json"]) == 0
    found = json.loads(Path("found.json").read_text())
    assert found["complete"] and found["hardware"]["versions"]["jax"] and found["flags"] in capsys.readouterr().out
    assert [each["kind"] for each in found["findings"]] == ["gradient"] * 6 + ["learning", "atari", "jax", "jax"]
