"""Each frame of a stack is stored and sent once, and every stack comes back whole."""

import contextlib
import threading

import gymnasium as gym
import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from oribi.envs.spaces import describe_spaces
from oribi.runtime.act import Unroll
from oribi.runtime.machine import Platform
from oribi.runtime.replay.frames import pack, unpack
from oribi.types import Trajectory
from support import AGENTS, collect, experiment, small_network
from toy_envs import Sampler


@pytest.mark.parametrize("shape", [(4, 20, 20), (4, 20, 20, 3), (12, 20, 20)])
def test_each_frame_crosses_once_and_every_stack_comes_back(shape):
    spec = describe_spaces(gym.spaces.Box(0, 255, shape, np.uint8), gym.spaces.Discrete(2), {}, frames=4)
    random, length, envs = np.random.default_rng(0), 6, 3
    film = random.integers(256, size=(length + 3, envs, np.prod(shape) // 4), dtype=np.uint8)
    stacks = np.stack([film[time : time + 4].swapaxes(0, 1) for time in range(length)])
    stacks[-1, 1] = random.integers(256, size=stacks.shape[2:])  # a new episode
    steps = spec.dummy_step(length, envs)._replace(observation=stacks.reshape(length, envs, *shape))
    trajectory = Trajectory(steps, {"value": random.normal(size=(length - 1, envs))}, None)
    packed = pack(trajectory, spec)
    assert len(packed.steps.observation.frames) == envs * (length + 3) + 3
    jax.tree.map(assert_array_equal, unpack(packed, spec), trajectory)


def stacked_frames(length):
    frames = gym.spaces.Box(0, 255, (20, 20), np.uint8)
    return lambda index: gym.wrappers.FrameStackObservation(Sampler(frames, lengths=[length]), 4)


class Checkpoint:
    def __init__(self, arrays):
        self.arrays = arrays

    def read_host_arrays(self, kind, into):
        jax.tree.map(np.copyto, into, self.arrays)
        return True


@pytest.mark.parametrize(("memory", "devices", "length"), [(None, 3, 1), (10**9, 2, 30)])
def test_replayed_stacks_are_put_together_on_the_devices_and_saved(memory, devices, length, monkeypatch, accelerator):
    def set_up():
        network = small_network(convolutions=[(2, 5, 5)])
        return experiment(AGENTS["r2d2"], stacked_frames(length), network, devices=devices, actors=1)

    def spy(ids):
        threads.add(threading.current_thread().name)
        expected.append(source.buffer.get_state()["frames.frames"].reshape(-1, 20, 20)[frame_rows(ids)])
        return frame_rows(ids)

    monkeypatch.setattr(Platform, "device_memory", memory)
    built, expected, given, threads = set_up(), [], [], set()
    source, frame_rows = built.loop.batch_source, built.loop.batch_source.buffer.frame_rows
    source.buffer.frame_rows = spy
    snapshot = built.loop.learner.snapshot(built.loop.scheduler.hparams)
    with contextlib.closing(source):
        source.start((0,))
        for trajectory in collect(built, 40):
            source.feed(Unroll(np.arange(4), trajectory, snapshot, None), source.ready, given.append)
        saved = source.get_state().replay()
    assert source._stacker.on_devices == bool(memory) and threads == {"oribi-replay"} and len(given) > 10
    for batch, stacks in zip(given, expected[:-1], strict=True):
        observed = np.concatenate([block[0] for block in map(np.asarray, batch.trajectory.steps.observation.arrays)], 1)
        assert_array_equal(observed[:, :4], stacks)
        assert stacks.any() and not batch.trajectory.valid[:, 4:].any()
    with contextlib.closing(set_up().loop.batch_source) as resumed:
        resumed.set_state(Checkpoint(saved))
        np.testing.assert_equal(resumed.get_state().replay(), saved)
