import contextlib

import envpool
import numpy as np
import pytest

import oribi
from batches import opened, play
from oribi.envs.actions import ActionDecoder
from oribi.envs.lookup import find_env
from oribi.envs.spaces import describe_spaces
from oribi.envs.vector.pool_view import PoolView


def test_vizdooms_buttons_are_a_choice_unless_a_stored_policy_has_floats():
    source = find_env("D1Basic-v1", {})
    assert source.examine(in_process=True)[1].choices == (6,)
    declared = envpool.make_spec("D1Basic-v1")
    old = describe_spaces(declared.gymnasium_observation_space, declared.gymnasium_action_space, {})
    assert source.for_policy(old).examine(in_process=True)[1].continuous_size == 3


@pytest.mark.parametrize("env_id", ["Play2048-v1", "Game2048-v1"])
def test_every_move_that_a_mask_allows_changes_the_board(env_id):
    with opened(env_id) as envs:
        steps = play(envs, 60)
    boards = [step.observation["board"] if env_id == "Game2048-v1" else step.observation for step in steps]
    assert not all(step.action_mask.all() for step in steps)
    assert all((boards[time][0] != boards[time + 1][0]).any() for time in range(60))


def test_a_mask_over_combinations_makes_them_one_choice():
    with opened("Minesweeper-v0", count=1) as envs:
        assert envs.spec.choices == (100,)
        envs.reset()
        step = envs.step(np.array([37]))
    assert np.argwhere(step.observation["board"][0] >= 0).tolist() == [[3, 7]]


def test_a_count_of_steps_stays_in_its_space_at_the_time_limit():
    view = PoolView(envpool.make_gymnasium("Snake-v1"))
    view.reset()
    for time in range(4000):  # in a circle
        observation, _, terminated, truncated, _ = view.step([time % 4])
    assert terminated | truncated
    assert view.single_observation_space["step_count"].contains(observation["step_count"][0])


def test_a_player_who_is_walled_in_plays_on():
    with opened("Maze-v0", count=4) as envs:
        steps = play(envs, 700)
    assert any((step.first & ~step.observation["action_mask"].any(1)).any() for step in steps)


def test_a_reset_pays_nothing():
    with opened("CartpoleBalance-v1", count=1, max_episode_steps=2) as envs:
        envs.reset()
        steps = [envs.step(np.zeros((1, 1))) for _ in range(4)]
    assert [bool(step.reward[0]) for step in steps] == [True, True, False, True]


def test_mujocos_stand_in_for_no_limit_does_not_scale_actions():
    with contextlib.closing(find_env("LqrLqr21-v1", {}).open({0: 0}, 1)) as envs:
        assert ActionDecoder(envs.spec)(np.array([[0.5]], np.float32)).tolist() == [[0.5]]


@pytest.mark.parametrize(
    ("env_id", "kwargs", "message"),
    [
        ("Cig-v1", {}, "several players.*Deathmatch-v1"),
        ("VizdoomCustom-v1", {}, "cfg_path and wad_path"),
        ("D1Basic-v1", {"use_combined_action": False}, "Set use_combined_action=True"),
        ("Chess-v1", {}, "several players"),
    ],
)
def test_what_cannot_train_is_refused_with_advice(env_id, kwargs, message):
    with pytest.raises(oribi.OribiError, match=message):
        opened(env_id, count=1, **kwargs)
