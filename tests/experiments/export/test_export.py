"""The command, the check that comes before a file is kept, and what is refused."""

import functools
import logging
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import oribi
from exports import largest_difference, open_file, shaken_policy
from oribi.experiments import cli
from oribi.experiments.export.program import Onnx
from support import AGENTS, RECURRENT, ROOT, small_network, train
from toy_envs import Sampler


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "run"
    return folder, train("impala", Sampler, network=RECURRENT, out=folder).policy


def test_the_command_writes_a_file_that_plays_with_neither_jax_nor_oribi(stored, capsys):
    folder, policy = stored
    before = dict(os.environ), dict(jax.config.values), list(logging.root.handlers), jax.numpy.tanh
    assert cli.run(["export", str(folder), "new/policy.onnx"]) == 0
    assert (dict(os.environ), dict(jax.config.values), list(logging.root.handlers), jax.numpy.tanh) == before
    printed = capsys.readouterr().out
    assert "float32 [batch, 8]" in printed and "100 steps of toy_envs:Sampler" in printed
    names = {"observation", "first", "reward", "previous_action", "memory.0", "memory.1", "noise"}
    assert set(open_file("new/policy.onnx")[1]) == names
    assert largest_difference(policy, "new/policy.onnx", Sampler) <= 1e-5

    script = f"""
import runpy, sys, gymnasium
sys.modules.update(jax=None, oribi=None)
gymnasium.register("Sampler-v0", "toy_envs:Sampler", disable_env_checker=True)
runpy.run_path({str(ROOT / "examples/play_onnx.py")!r}, run_name="__main__")
"""
    command = [sys.executable, "-c", script, "new/policy.onnx", "Sampler-v0"]
    played = subprocess.check_output(command, text=True)
    assert [line.split()[0] for line in played.splitlines()] == ["return"] * 3


def test_stablehlo_matches_too_and_can_be_checked_without_an_env(stored):
    folder, policy = stored
    assert cli.run(["export", str(folder), "policy.stablehlo", "--greedy", "--no-env"]) == 0
    assert "noise" not in open_file("policy.stablehlo")[1]
    assert largest_difference(policy, "policy.stablehlo", Sampler) <= 1e-5


def test_a_file_that_acts_otherwise_is_not_kept(stored, monkeypatch):
    faults = [
        ("next_memory.1", 1e-3, "next_memory.1 differs"),
        ("value", np.nan, "value differs"),
        ("action", 1, "chose"),
    ]
    written = []

    def write_once(self, program, write=Onnx.write):
        written[:] = written or [write(self, program)]
        return written[0]

    def load_with_a_fault(self, contents, load=Onnx.load):
        run_file = load(self, contents)
        return lambda inputs: (found := run_file(inputs)) | {output: found[output] + error}

    monkeypatch.setattr(Onnx, "write", write_once)
    monkeypatch.setattr(Onnx, "load", load_with_a_fault)
    Path("policy.onnx").write_text("earlier")
    for output, error, cause in faults:  # noqa: B007
        with pytest.raises(oribi.OribiError, match=f"policy.onnx is not written: .*{cause}"):
            oribi.export(stored[1], "policy.onnx", None)
        assert os.listdir() == ["policy.onnx"] and Path("policy.onnx").read_text() == "earlier"


def test_bad_requests_are_refused_with_their_cause(stored, capsys, monkeypatch):
    Path("folder.onnx").mkdir()
    for argv, cause in [
        ([stored[0], "policy.pt"], "ends in .onnx or .stablehlo"),
        ([stored[0], "folder.onnx"], "Name a file"),
        (["nowhere", "policy.onnx"], "There is no run at"),
        ([stored[0], "policy.onnx", "--checkpoint", "7"], "no checkpoint of step 7"),
        ([stored[0], "policy.onnx", "--env", "toy_envs:Cue", "--no-env"], "not allowed with"),
        ([stored[0], "policy.onnx", "--env", "toy_envs:Cue"], "trained for other spaces"),
    ]:
        assert cli.run(["export", *map(str, argv)]) == 2
        assert cause in capsys.readouterr().err
    with pytest.raises(oribi.OribiError, match="export needs a policy"):
        oribi.export(stored[0], "policy.onnx", Sampler)
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(oribi.OribiError, match=r"needs jax2onnx.*\[onnx\]"):
        oribi.export(stored[1], "policy.onnx", Sampler)
    assert os.listdir() == ["folder.onnx"]


class Dithering(oribi.Impala):
    def act(self, prediction, context):
        action, extras = super().act(prediction, context)
        return action if context.greedy else action * jax.random.bernoulli(context.key), extras


@pytest.mark.thorough
def test_an_agents_own_random_numbers_are_refused_and_not_frozen():
    policy = shaken_policy(Dithering(), Sampler)
    with pytest.raises(oribi.OribiError, match=r"Dithering.act draws random numbers"):
        oribi.export(policy, "policy.stablehlo", Sampler)
    oribi.export(policy, "policy.stablehlo", Sampler, greedy=True)
    assert largest_difference(policy, "policy.stablehlo", Sampler) <= 1e-5


@pytest.mark.thorough
def test_a_network_in_bfloat16_is_exported_in_float32():
    policy = shaken_policy(AGENTS["ppo"], Sampler, small_network(compute_dtype="bfloat16"))
    oribi.export(policy, "policy.onnx", Sampler)
    assert largest_difference(shaken_policy(AGENTS["ppo"], Sampler), "policy.onnx", Sampler) <= 1e-5


@pytest.mark.thorough
def test_a_policy_of_several_tasks_takes_the_task():
    tasks = ["toy_envs:Sampler", functools.partial(Sampler, lengths=(5,))]
    policy = shaken_policy(AGENTS["impala"].replace(popart=True), tasks)
    oribi.export(policy, "policy.onnx", tasks, greedy=True)
    inputs = {"observation": np.ones((2, 2), np.float32), "task": np.int32([0, 1])}
    policy.act(inputs["observation"], task=inputs["task"])
    np.testing.assert_allclose(open_file("policy.onnx")[0](inputs)["value"], policy.value, atol=1e-5)
    assert policy.value[0] != policy.value[1]
