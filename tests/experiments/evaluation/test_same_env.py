"""An evaluation meets the env of training, under its limits, with indices of its own."""

import functools
import json
import re
import shutil
from pathlib import Path

import pytest

import oribi
from odd_envs import Claiming, Fragile, Plain, Relay, Scaled
from oribi.experiments import cli
from support import AGENTS, SMALL, small_network, train

TIMES_TEN = [functools.partial(Scaled, factor=10)]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    out = tmp_path_factory.mktemp("same_env") / "run"
    return train("impala", Plain, 40, env_kwargs={"pay": 3}, wrappers=TIMES_TEN, out=out).policy, out


def test_the_env_of_training_gets_its_arguments_and_any_env_its_wrappers(stored, caplog):
    policy, _ = stored

    def mean(env, **settings):
        return oribi.evaluate(policy, env, 2, **settings).mean

    assert mean(Plain) == mean("odd_envs:Plain") == 5 * 3 * 10
    assert (mean(Plain, env_kwargs={}), mean(Plain, wrappers=[]), mean(functools.partial(Plain, pay=2))) == (
        50,
        15,
        100,
    )
    assert not caplog.text
    assert mean(lambda: Plain()) == 50
    assert "with env_kwargs for pay, which another env does not get" in caplog.text


def test_a_stored_run_is_evaluated_and_resumed_under_its_wrappers(stored, capsys):
    _, out = stored
    cli.run(["eval", str(out), "--episodes", "2", "--json"])
    assert json.loads(capsys.readouterr().out)["mean"] == 150
    for others in ([], [functools.partial(Scaled, factor=9)]):
        with pytest.raises(oribi.OribiError, match=r"wrappers: \['odd_envs:Scaled"):
            train("impala", Plain, 80, wrappers=others, out=out)
    assert train("impala", Plain, 40, wrappers=TIMES_TEN, out=out).steps == 40


@pytest.mark.parametrize(
    ("name", "reason"), [("builtins:print", "Python's own library"), ("gymnasium.envs:make", "neither code of")]
)
def test_a_stored_run_cannot_name_just_anything_as_a_wrapper(stored, name, reason, capsys):
    shutil.copytree(stored[1], "run")
    record = json.loads(Path("run/settings.json").read_text())
    record["env"]["wrappers"][0]["name"] = name
    Path("run/settings.json").write_text(json.dumps(record))
    assert cli.run(["eval", "run"]) == 2
    assert re.search(f"not applied on the run's word alone: .*{reason}", capsys.readouterr().err)


def test_evaluations_have_indices_of_their_own_keep_their_envs_and_give_a_success_rate():
    settings = SMALL | {"steps": 64, "evaluate_every": 32, "evaluation_episodes": 2, "info_keys": ["is_success"]}
    with oribi.Trainer(AGENTS["impala"], Claiming, network=small_network(), **settings) as trainer:
        evaluated = [report for report in trainer if "evaluation_return" in report]
        games = oribi.evaluate(trainer.policy, Claiming, 2, info_keys=["is_success"])
    assert [(report["evaluation_return"], report["evaluation_info/is_success"]) for report in evaluated] == [(5, 1)] * 2
    assert games.info == {"is_success": [1, 1]}
    assert Path("made").read_text().split() == list("001234567")  # The first is made only to read its spaces.
    assert not list(Path().glob("claim-*"))


def test_an_env_that_dies_in_an_evaluations_worker_is_restarted(stored, caplog):
    def fragile():
        return Fragile("exits")

    games = oribi.evaluate(stored[0], fragile, 1, workers=1, env_kwargs={}, wrappers=[])
    assert games.returns == [5]
    assert "exit code 3" in caplog.text


def test_each_player_who_appears_has_a_game(stored):
    absent = functools.partial(Relay, spans=((7, 8), (0, 4), (1, 3)))
    assert oribi.evaluate(stored[0], absent, 3, env_kwargs={}, wrappers=[]).lengths == [4, 2, 4, 2]
