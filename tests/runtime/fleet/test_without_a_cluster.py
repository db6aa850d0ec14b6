"""The parts of a fleet that need no Ray process."""

import importlib
import importlib.util
import sys
import threading
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oribi
from oribi.envs.spaces.describe import describe_spaces
from oribi.runtime.fleet import connection
from oribi.runtime.fleet.node.packing import pack, unpack
from oribi.runtime.fleet.node.user_code import gather_sources, make_importable
from oribi.runtime.fleet.node.versions import VersionCheck, installed_versions
from oribi.runtime.fleet.room import count_places
from oribi.steps import Trajectory
from support import AGENTS, experiment
from toy_envs import Counter

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed.")


@pytest.mark.parametrize("shape", [(4, 20, 20), (4, 20, 20, 3), (12, 20, 20)])
def test_each_frame_crosses_once_and_every_stack_comes_back(shape):
    spec = describe_spaces(gym.spaces.Box(0, 255, shape, np.uint8), gym.spaces.Discrete(2), {}, frames=4)
    random, length, envs = np.random.default_rng(0), 6, 3
    film = random.integers(256, size=(length + 3, envs, np.prod(shape) // 4), dtype=np.uint8)
    stacks = np.stack([film[time : time + 4].swapaxes(0, 1) for time in range(length)])
    stacks[-1, 1] = random.integers(256, size=stacks.shape[2:])  # a new episode
    steps = spec.blank_step(length, envs)._replace(observation=stacks.reshape(length, envs, *shape))
    trajectory = Trajectory(steps, {"value": random.normal(size=(length - 1, envs))}, None)
    packed = pack(trajectory, spec)
    assert len(packed.frames) == envs * (length + 3) + 3
    jax.tree.map(assert_array_equal, unpack(packed, spec), trajectory)


def test_a_users_modules_are_used_in_place_if_the_node_has_them_and_else_copied(monkeypatch, tmp_path):
    Path("project/game/levels").mkdir(parents=True)
    for name in ("game/__init__.py", "game/levels/imported_later.py", "unrelated.py"):
        Path("project", name).write_text("NUMBER = 1")
    monkeypatch.syspath_prepend(tmp_path / "project")
    importlib.import_module("game")
    gathered = gather_sources()
    del sys.modules["game"]
    sources = {str(tmp_path / "project"): gathered[str(tmp_path / "project")]}
    assert set(*sources.values()) == {"game/__init__.py", "game/levels/imported_later.py"}
    assert not [name for files in gathered.values() for name in files if name.startswith(("numpy", "oribi", "json"))]

    make_importable(sources, tmp_path / "scratch")
    assert not Path("scratch").exists()
    Path("project/game/levels/imported_later.py").write_text("NUMBER = 2")
    make_importable(sources, tmp_path / "scratch")
    assert importlib.import_module("game.levels.imported_later").NUMBER == 1
    for name in ("game", "game.levels", "game.levels.imported_later"):
        del sys.modules[name]


def test_a_version_that_differs_is_named_once_and_another_oribi_is_refused(caplog):
    check, here = VersionCheck(), installed_versions()
    for node, versions in [("a", here), ("b", here | {"jax": "0.1"}), ("c", here | {"jax": "0.1"})]:
        check.compare(node, versions)
    assert len(caplog.messages) == 1 and f"b has jax 0.1 (the learner has {jax.__version__})" in caplog.text
    with pytest.raises(oribi.OribiError, match=r"d has oribi 0\.0\.1"):
        check.compare("d", here | {"oribi": "0.0.1"})


def test_an_actor_needs_all_its_resources_on_one_node():
    nodes = [{"CPU": 3, "GPU": 1}, {"CPU": 7}]
    needs = [{"CPU": 2}, {"CPU": 0.1}, {"CPU": 1, "GPU": 0.5}, {"CPU": 8}, {"CPU": 0}]
    assert [count_places(nodes, resources) for resources in needs] == [4, 100, 2, 0, np.inf]


@needs_ray
@pytest.mark.parametrize("address", [None, "local", "", "127.0.0.1", "ray://127.0.0.1:10001", "auto"])
def test_an_address_that_could_start_a_cluster_is_refused(address, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(oribi.OribiError, match=r"(never|neither) starts"):
        connection.check_address(address)


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(oribi.OribiError, match=r"oribi\[ray\]"):
        connection.check_address("auto")


@needs_ray
@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Counter, {"remote_actors": 5}, "remote_actors=5 is more than the 4 env"),
        (Counter, {"remote_resources": {"CPU": -1}}, "remote_resources"),
        (Counter, {"env_kwargs": {"once_in": threading.Lock()}}, "cannot be sent over the cluster"),
        (gym.vector.SyncVectorEnv([Counter] * 4), {"remote_actors": 1}, "is made already"),
    ],
)
def test_what_cannot_run_on_a_cluster_is_refused_before_connecting(env, settings, message):
    with pytest.raises(oribi.OribiError, match=message):
        experiment(AGENTS["impala"], env, **{"remote_actors": 2, "ray_address": "127.0.0.1:9"} | settings)
