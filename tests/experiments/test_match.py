"""Matches and their ratings."""

import contextlib
import itertools
import json
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest

import oribi
from oribi.experiments import cli
from oribi.experiments.match import Pairing, _ratings, elo
from scripted_game import Scripted
from support import experiment, small_network


def test_ratings_are_those_that_give_the_expected_points():
    true = np.array([300.0, 50.0, -100.0, -250.0])
    expected = 1 / (1 + 10 ** ((true[None] - true[:, None]) / 400)) * (1 - np.eye(4))
    np.testing.assert_allclose(elo(100 * expected), true, atol=1e-6)


def test_an_interval_covers_the_true_rating_as_often_as_it_says():
    rng, true = np.random.default_rng(0), 200 * np.log10(0.7 / 0.3)
    covered = 0
    for wins, draws, losses in rng.multinomial(100, [0.6, 0.2, 0.2], 40):
        _, low, high = _ratings(["a", "b"], [Pairing("a", "b", {0: (wins, draws, losses)}, [], [])])["a"]
        covered += low <= true <= high
    assert 35 <= covered <= 40


def test_a_match_deals_seats_evenly_and_gives_the_first_entrys_returns():
    policy = oribi.Policy(experiment(oribi.PPO(), Scripted).trained_model())
    result = oribi.match(["random", policy], Scripted, episodes=14, workers=0)
    assert result.pairings[0].by_seat == {0: (0, 0, 7), 1: (7, 0, 0)}
    assert result.returns == [22225, 11112] * 7 and result.pairings[0].returns == [11112, 22225] * 7
    for entries in ([policy], ["random", "random"], "random"):
        with pytest.raises(oribi.OribiError, match="entries"):
            oribi.match(entries, Scripted)


def test_the_video_of_a_match_is_of_its_first_pair():
    shades = itertools.count(0, 10)

    class Filmed(Scripted):
        def render(self):
            return np.full((4, 4, 3), next(shades), np.uint8)

    trained = experiment(oribi.PPO(), Scripted).trained_model()
    oribi.match([oribi.Policy(trained), oribi.Policy(trained), "random"], Filmed, episodes=2, workers=0, video="a.gif")
    filmed = [frame[0, 0, 0] for frame in imageio.mimread("a.gif")]
    assert filmed == list(range(0, next(shades), 10)) and len(filmed) > 1


def test_an_evaluation_names_the_opponents_of_a_game_whichever_keys_it_keeps():
    policy = oribi.Policy(experiment(oribi.PPO(), Scripted).trained_model())
    assert oribi.evaluate(policy, Scripted, 2, workers=0, info_keys=["seat"]).opponents == ["random"]
    against_two = oribi.evaluate(policy, Scripted, 2, workers=0, opponents=["self", policy])
    assert against_two.opponents == ["self", "policy_1"]


@pytest.mark.thorough
def test_the_command_rates_a_trained_run_above_its_start_and_random_play(capsys):
    settings = {"backend": "pgx", "out": "run", "quiet": True, "keep_checkpoints": 9, "evaluate_every": None}
    for steps in (1, 100_000):
        oribi.train(oribi.PPO(), "tic_tac_toe", steps=steps, network=small_network(dense=(64,)), **settings)
    assert cli.run(["match", "run", "run@1", "random", "--json"]) == 0
    ratings = json.loads(capsys.readouterr().out)["ratings"]
    assert ratings["run"][1] > max(ratings["run@1"][2], ratings["random"][2])


def test_the_help_of_a_match_has_its_own_default_and_no_flag_that_it_refuses(capsys):
    with contextlib.suppress(SystemExit):
        cli.run(["match", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "Games for each pair of entries. Default: 200." in shown
    assert "--opponents" not in shown and "--info-keys" not in shown


@pytest.mark.thorough
def test_eval_names_its_opponents_and_stores_no_result_against_chosen_ones(capsys):
    settings = {"backend": "pgx", "out": "runs/a", "quiet": True, "evaluate_every": None}
    oribi.train(oribi.PPO(), "tic_tac_toe", steps=1, opponents=["past"], network=small_network(), **settings)
    for flags, opponent in (([], "random"), (["--info-keys", "seat"], "random"), (["--opponents", "runs/a"], "runs/a")):
        assert cli.run(["eval", "runs/a", *flags]) == 0
        assert capsys.readouterr().out.startswith(f"tic_tac_toe against {opponent}: mean return")
    assert cli.run(["eval", "runs", "--opponents", "runs/a"]) == 2
    assert "opponents applies to a single run" in capsys.readouterr().err
    assert not Path("runs/a/evaluation.json").exists()
