import functools
import threading

import gymnasium as gym
import numpy as np
import pytest

from batches import opened, run_steps
from odd_envs import Plain
from oribi.envs.python.factories import own_copy


def test_ale_ids_give_stacked_frames():
    with opened("ALE/Pong-v5", count=1) as envs:
        assert run_steps(envs, 1)[-1].observation.shape == (1, 4, 84, 84)
        assert envs.spec.observation.frames == 4


def test_a_registered_id_gets_its_index():
    gym.register("Numbered-v0", Plain)
    with opened("Numbered-v0", count=3) as envs:
        assert envs.call("get", "index") == [0, 1, 2]


class Consuming(Plain):
    def __init__(self, config):
        super().__init__(pay=config["levels"].pop() + config["grid"].sum())
        config["grid"] += 1
        self.draw, self.lock = config["random"].random(), config["lock"]


@pytest.mark.parametrize("how", ["keywords", "config", "partial", "id"])
def test_each_copy_has_arguments_of_its_own(how):
    config = {"levels": [1, 2], "grid": np.zeros(2), "random": np.random.default_rng(0), "lock": threading.Lock()}
    if how == "id" and "Consuming-v0" not in gym.registry:
        gym.register("Consuming-v0", Consuming)
    env = {"partial": functools.partial(Consuming, config), "id": "Consuming-v0"}.get(how, Consuming)
    with opened(env, **{"keywords": config, "partial": {}}.get(how, {"config": config})) as envs:
        assert envs.call("get", "pay") == [2, 2]
        assert len(set(envs.call("get", "draw"))) == 2
        assert envs.call("get", "lock") == [config["lock"]] * 2
    assert (config["levels"], config["grid"].tolist()) == ([1, 2], [0, 0])
    assert config["random"].random() == np.random.default_rng(0).random()


def test_a_large_array_is_shared_but_cannot_be_written_and_an_object_that_occurs_twice_is_copied_once():
    data, levels = np.zeros(2**22), {1}
    copied = own_copy({"data": data, "levels": levels, "again": [levels]}, 0)
    assert np.shares_memory(copied["data"], data) and data.flags.writeable and not copied["data"].flags.writeable
    assert copied["levels"] is copied["again"][0] is not levels
