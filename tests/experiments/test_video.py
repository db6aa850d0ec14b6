import os
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest

import oribi
from oribi.envs import envpool as pool_source
from oribi.envs.batched import EnvOptions
from oribi.envs.lookup import find_env
from support import AGENTS, experiment
from toy_envs import Counter


class Painted(Counter):
    """Its picture has odd sides, and is as bright as its count."""

    def __init__(self, index, render_mode=None):
        super().__init__(limit=4 + index)
        self.render_mode = render_mode

    def render(self):
        return np.full((15, 33, 3), 40 * self.count, np.uint8) if self.render_mode == "rgb_array" else None


class OldPainted(Counter):
    def render(self, mode="human"):
        return np.full((16, 16, 3), 40 * self.count, np.uint8) if mode == "rgb_array" else None


@pytest.fixture(scope="module")
def policy():
    return oribi.Policy(experiment(AGENTS["impala"], Counter).trained_model())


def brightness(path):
    with imageio.get_reader(path) as frames:
        return [frame[..., :3].mean() / 40 for frame in frames]


@pytest.mark.parametrize("name", ["new/film.gif", "film $x; é.MP4"])
def test_a_video_shows_every_moment_of_the_first_episode_and_changes_no_return(policy, name):
    assert oribi.evaluate(policy, Painted, 12, video=name) == oribi.evaluate(policy, Painted, 12)
    assert brightness(name) == pytest.approx([0, 1, 2, 3, 4], abs=0.1)


def test_a_long_episode_is_cut_with_a_warning_on_the_old_api_too(policy, caplog):
    assert oribi.evaluate(policy, OldPainted, 1, video="film.gif", video_frames=2).returns == [3]
    assert brightness("film.gif") == [0, 1]
    assert "stops at video_frames=2" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("old.gif", "cannot render"),
        ("old.mp4", "cannot render"),
        ("old.avi", ".gif or .mp4"),
        ("old.gif/x.gif", "write"),
    ],
)
def test_what_cannot_be_filmed_is_refused_and_an_older_video_is_kept(policy, name, message):
    Path("old.gif").write_text("kept")
    with pytest.raises(oribi.OribiError, match=message):
        oribi.evaluate(policy, Counter, video=name)
    assert os.listdir() == ["old.gif"] and Path("old.gif").read_text() == "kept"


@pytest.mark.parametrize(("env", "backend"), [("Pong-v5", "envpool"), ("MiniGrid-Empty-5x5-v0", "gymnasium")])
def test_registered_envs_render(env, backend):
    envs = find_env(env, {}, backend).open({0: 0, 1: 1}, 1, EnvOptions(render=True))
    envs.reset()
    picture = envs.render()
    envs.close()
    assert (picture.dtype, picture.shape[2:]) == (np.uint8, (3,)) and picture.std() > 0


def test_a_renderer_that_ends_its_process_is_an_error_in_ours(monkeypatch):
    monkeypatch.setattr(pool_source, "_RENDER_ONCE", "import os; os.write(2, b'no OpenGL'); os._exit(1)")
    with pytest.raises(oribi.OribiError, match="cannot render HalfCheetah-v4 here: no OpenGL"):
        find_env("HalfCheetah-v4", {}).open({0: 0}, 1, EnvOptions(render=True))
