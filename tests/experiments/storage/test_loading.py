"""Opening a stored policy."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import oribi
from custom_modules import Head, Torso
from stored_runs import HOME
from support import flat, train
from toy_envs import Sampler


def test_a_policy_loads_in_a_process_that_can_neither_unpickle_nor_start_a_program():
    shutil.copytree(HOME / "1/own_modules", "run")
    policy = oribi.load("run")
    policy.act([1.0])
    script = (
        "import pickle, subprocess, jax, oribi; oribi.load; import orbax.checkpoint;"
        "pickle.loads = pickle.load = subprocess.Popen = None;"
        "p = oribi.load('run'); p.act([1.0]); print(jax.device_count(), p.value, p.memory['age'])"
    )
    devices, value, age = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert (int(devices), float(value), int(age)) == (1, pytest.approx(float(policy.value), rel=1e-5), 101)


def test_a_module_that_cannot_be_rebuilt_is_asked_for_and_only_flax_classes_are_called():
    class Unimportable(Sampler):
        """Loading needs no env."""

    head = {"head": lambda outputs: Head(outputs, squeeze=True)}  # The head is stored, and not this function.
    network = oribi.Network(torso=Torso(activation=lambda x: x * 2))
    trained = train("impala", Unimportable, 20, network.replace(**head), devices=4, out="run").policy
    with pytest.raises(oribi.OribiError, match=r"torso cannot be rebuilt.*network=oribi.Network\(torso="):
        oribi.load("run")
    assert_array_equal(flat(oribi.load("run", network=network).params), flat(trained.params))

    settings = json.loads(Path("run/settings.json").read_text())
    settings["network"]["torso"] = {"module": "toy_envs:Path", "fields": {}}
    Path("run/settings.json").write_text(json.dumps(settings))
    with pytest.raises(oribi.OribiError, match="not a Flax module class"):
        oribi.load("run")
