"""The returns of episodes, and the means of `info`."""

import jax
import numpy as np
import pytest

from oribi.envs.batched import EnvEvents
from oribi.envs.spaces import describe_spaces
from oribi.runtime.episodes import EnvMonitor, EpisodeTracker, FinishedEpisodes
from oribi.runtime.hosts import Hosts
from oribi.types import Trajectory
from toy_envs import UNIT


def test_three_lives_of_ten_points_are_one_full_game_of_thirty():
    steps = describe_spaces(UNIT, UNIT, {}).dummy_step(6, 1)
    steps.first[1::2], steps.terminated[1::2], steps.reward[1::2], steps.game_over[5] = False, True, 10, True
    episodes = EpisodeTracker(1)
    for part in (slice(0, 4), slice(3, 6)):
        episodes.add(np.array([0]), Trajectory(jax.tree.map(lambda x, part=part: x[part], steps), {}, None))
    assert list(episodes.recent) == [(30, 3)]


def read_unroll(monitor, ends, **infos):
    """One env's steps. `ends` has a 1 where an episode ends, and each info has None where it is absent."""
    steps, events = describe_spaces(UNIT, UNIT, {}).dummy_step(len(ends) + 1, 1), EnvEvents()
    steps.first[:], steps.game_over[1:, 0] = False, ends
    for key, values in infos.items():
        times = [time for time, value in enumerate(values) if value is not None]
        events.add_info(key, times, [values[time] for time in times])
    monitor.read_info(np.array([0]), Trajectory(steps, {}, None), events, begins_anew=False)
    return {name[5:]: mean for name, mean in monitor.take_metrics(Hosts()).items() if name.startswith("info/")}


def test_an_outcome_that_only_won_episodes_give_is_their_share_and_a_key_keeps_its_meaning():
    keys, _ = ("won", "is_success", "speed", "never"), None
    monitor = EnvMonitor(keys, 0)
    given = {"won": [_, 1, _, _, _, _], "is_success": [1, _, _, _, _, 1], "speed": [3, _, _, _, 5, _]}
    assert read_unroll(monitor, [0, 1, 1, 1, 1, 0], **given) == {"won": 0.25, "is_success": 0.25, "speed": 4}
    assert read_unroll(monitor, [1, 1]) == {"won": 0, "is_success": 0.5}
    resumed = EnvMonitor(keys, 0)
    resumed.set_state(monitor.get_state())
    assert read_unroll(resumed, [0, 1], speed=[0, 6]) == {"won": 0, "is_success": 0, "speed": 3}


def end_episodes(episodes, run_step, returns, tasks=0):
    count = len(returns)
    episodes.record(
        FinishedEpisodes(np.full(count, run_step), np.arange(count), np.full(count, tasks), returns, np.ones(count))
    )


@pytest.mark.parametrize("envs", [1, 64, 300])
def test_the_mean_return_favours_no_env_however_many_episodes_end_at_once(envs):
    episodes = EpisodeTracker(envs)
    for run_step in range(150):
        for actors_envs in np.array_split(np.arange(envs, dtype=float), 2):
            end_episodes(episodes, run_step, actors_envs + 1000 * (run_step < 50))
    resumed = EpisodeTracker(envs)
    resumed.set_state(episodes.get_state())
    wanted = {"episodes": 150 * envs, "episode_return": (envs - 1) / 2, "episode_length": 1}
    assert episodes.take_metrics(Hosts()) == resumed.take_metrics(Hosts()) == wanted
    assert len(episodes.recent) == {1: 100, 64: 128, 300: 300}[envs]


def test_hosts_resume_with_the_mean_return_of_all_and_not_that_of_rank_0():
    class WithAnother(Hosts):
        def gather(self, **own):
            theirs = [30, 10, 10] if len(own) == 3 else [10]  # ten episodes of one step, with a return of 3
            return {name: np.array([own[name], other]) for name, other in zip(own, theirs, strict=True)}

    episodes, resumed = EpisodeTracker(10), EpisodeTracker(10)
    end_episodes(episodes, 1, np.ones(10))
    wanted = {"episodes": 20, "episode_return": 2, "episode_length": 1}
    assert episodes.take_metrics(WithAnother(2)) == wanted
    resumed.set_state(episodes.get_state())
    assert resumed.take_metrics(Hosts()) == wanted
