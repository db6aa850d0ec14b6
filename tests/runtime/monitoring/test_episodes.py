"""Scores of whole games."""

import jax
import numpy as np

from oribi.envs.spaces import describe_spaces
from oribi.runtime.episodes import EpisodeTracker
from oribi.types import Trajectory
from toy_envs import UNIT


def test_three_lives_of_ten_points_are_one_game_of_thirty():
    steps = describe_spaces(UNIT, UNIT, {}).dummy_step(6, 1)
    steps.first[1::2], steps.terminated[1::2], steps.reward[1::2], steps.game_over[5] = False, True, 10, True
    episodes = EpisodeTracker(1)
    for part in (slice(0, 4), slice(3, 6)):
        episodes.add(np.array([0]), Trajectory(jax.tree.map(lambda x, part=part: x[part], steps), {}, None))
    assert list(episodes.recent) == [(30, 3)]
