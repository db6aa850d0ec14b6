"""`oribi bench` keeps what it has when it is stopped, notices a wrong gradient, and names the bottleneck."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

import oribi
from oribi.experiments import cli
from oribi.experiments.bench import checks, verdict
from oribi.runtime.learning import gradient
from support import ORIBI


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


def test_devices_that_do_not_sum_their_gradients_fail_the_check(monkeypatch, shared_code):
    shared_code.stop_sharing(monkeypatch)
    assert checks._compare_gradients(oribi.PPO, devices=2)["passed"]
    monkeypatch.setattr(gradient, "sum_over_devices", lambda tree: tree)
    assert not checks._compare_gradients(oribi.PPO, devices=2)["passed"]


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
    conclusion = verdict.conclude(findings)
    assert (conclusion["bottleneck"], conclusion["flags"]) == (bottleneck, "--num-envs 2")


@pytest.mark.thorough
def test_the_whole_benchmark_passes(capsys):
    assert cli.run(["bench", "--seconds=0.2", "--json=found.json"]) == 0
    found = json.loads(Path("found.json").read_text())
    assert found["complete"] and found["hardware"]["versions"]["jax"] and found["flags"] in capsys.readouterr().out
    assert [each["kind"] for each in found["findings"]] == ["gradient"] * 5 + ["learning", "atari", "jax", "jax"]
