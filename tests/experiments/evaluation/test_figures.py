"""Each figure of an evaluation is what its name says, on envs whose answer is known."""

import functools
import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import oribi
from oribi.envs.envpool import PoolSource
from oribi.experiments import cli
from oribi.experiments import evaluation as evaluate
from oribi.experiments.storage.loading import open_policy
from oribi.experiments.storage.run_folder import RunFolder
from oribi.runtime.policy import trained_model_of
from support import AGENTS, experiment, train
from toy_envs import Counter

BOX = spaces.Box(-1, 1, (1,))


class Fixed(gym.Env):
    """Pays `pay` at each of `length` steps. The copies whose index is a multiple of `winning` report a win."""

    observation_space, action_space = BOX, spaces.Discrete(3)

    def __init__(self, index=0, pay=1.0, length=2, winning=None):
        self.pay, self.length, self.wins = pay, length, bool(winning) and index % winning == 0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return [0], {}

    def step(self, action):
        self.time += 1
        return [0], self.pay, self.time == self.length, False, {"is_success": True, "won": 1} if self.wins else {}


class Game:
    """A parallel game. Each player is in it for its spans of time, and is paid its own number at every step."""

    def __init__(self, spans, fails_at=None):
        self.possible_agents, self.spans, self.fails_at = list(range(len(spans))), spans, fails_at

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return Fixed.action_space

    def show(self):
        self.agents = [agent for agent, own in enumerate(self.spans) if any(a <= self.time < b for a, b in own)]
        return {agent: [0] for agent in self.possible_agents}

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.show(), {}

    def step(self, actions):
        self.time += 1
        if self.time == self.fails_at and not Path("failed").exists():
            Path("failed").touch()
            raise RuntimeError("once")
        shown = self.show()
        return shown, {agent: agent for agent in actions}, {a: a not in self.agents for a in actions}, {}, {}


def untrained(env, agent=AGENTS["impala"], **settings):
    return oribi.Policy(experiment(agent, env, **settings).trained_model())


@pytest.fixture(scope="module")
def policy():
    return untrained(Fixed)


@pytest.mark.parametrize(
    ("spans", "settings", "returns", "capped"),
    [
        ([[(0, 1)]] * 4, {"episodes": 1}, [0, 1, 2, 3], 0),
        ([[(0, 1)]] * 4, {"episodes": 6}, [0, 1, 2, 3] * 2, 0),
        ([[(0, 1)]] * 3, {"episodes": 24}, [0, 1, 2] * 8, 0),
        ([[(0, 2)], [(2, 5)]], {"episodes": 2}, [0, 3], 0),  # One joins as the other leaves.
        ([[(0, 9)], [(0, 2), (4, 7)]], {"episodes": 3}, [0, 2, 3], 0),  # One comes back.
        ([[(0, 2)], [(0, 99)], [(3, 99)]], {"episodes": 3, "max_steps": 5}, [0, 5, 4], 2),
    ],
)
def test_all_players_of_whole_games_count(policy, spans, settings, returns, capped):
    evaluation = oribi.evaluate(policy, functools.partial(Game, spans), **settings)
    assert (evaluation.returns, evaluation.capped) == (returns, capped)


def test_a_game_that_breaks_counts_for_none_of_its_players(policy):
    evaluation = oribi.evaluate(policy, functools.partial(Game, [[(0, 4)], [(0, 1)]], fails_at=3), 2)
    assert Path("failed").exists() and evaluation.lengths == [4, 1]


def test_tasks_count_alike_however_many_episodes_their_games_have(policy):
    evaluation = oribi.evaluate(policy, [functools.partial(Game, [[(0, 1)]] * count) for count in (2, 5)], 2)
    assert (len(evaluation.returns), evaluation.mean) == (7, (0.5 + 2) / 2)


def test_an_episode_without_a_key_counts_as_zero_but_a_key_that_never_came_has_no_values(policy, caplog):
    keys = ["is_success", "won", "wonn"]
    some = oribi.evaluate(policy, [functools.partial(Fixed, winning=4), Fixed], 4, info_keys=keys)
    assert some.info == {"is_success": [1] + [0] * 7, "won": [1] + [0] * 7, "wonn": []}
    assert [task.info["won"] for task in some.tasks.values()] == [[1, 0, 0, 0], [0] * 4]
    assert "'wonn', but no step's info had that key" in caplog.text
    assert oribi.evaluate(policy, Fixed, 2, info_keys=keys).info == {"is_success": [0, 0], "won": [], "wonn": []}


def test_training_reports_an_evaluation_without_wins_as_zero():
    kwargs = {"winning": 100}  # Only an env of training wins.
    run = train("impala", Fixed, 32, env_kwargs=kwargs, info_keys=["won"], evaluate_every=32, evaluation_episodes=2)
    assert (run.metrics[-1]["evaluation_return"], run.metrics[-1]["evaluation_info/won"]) == (2, 0)


def test_a_failed_evaluation_gives_no_figure_and_the_best_checkpoint_is_among_the_others(caplog):
    pays = iter([5.0, None, 3.0, 4.0])

    class Moody(Fixed):
        def __init__(self, index):
            super().__init__(pay=100.0, length=1)
            self.is_evaluated = index >= 4

        def step(self, action):
            self.pay = next(pays) if self.is_evaluated else self.pay
            return super().step(action)

    run = train("impala", Moody, 32, evaluate_every=8, evaluation_episodes=1, out="run", keep_checkpoints=1)
    scores = {report["step"]: report["evaluation_return"] for report in run.metrics if "evaluation_return" in report}
    assert scores == {8: 5, 24: 3, 32: 4} and "evaluation at step 16 failed" in caplog.text
    assert open_policy(RunFolder("run"), "best", Path("run"))[1] == 8


def test_the_default_cap_does_not_cut_episodes_as_long_as_those_of_training(policy, monkeypatch):
    class LowCap(evaluate.EvaluationSettings):
        max_steps: int = 5

    monkeypatch.setattr(evaluate, "EvaluationSettings", LowCap)
    knowing, long = oribi.Policy(trained_model_of(policy)._replace(longest_episode=8)), {"length": 8}
    assert oribi.evaluate(policy, Fixed, 1, env_kwargs=long).lengths == [5]
    assert oribi.evaluate(knowing, Fixed, 1, env_kwargs=long).lengths == [8]
    assert oribi.evaluate(knowing, Fixed, 1, env_kwargs=long, max_steps=3).lengths == [3]


def test_a_loaded_policy_knows_how_long_the_episodes_of_training_were():
    run = train("impala", Fixed, 64, out="run", env_kwargs={"length": 7})
    assert trained_model_of(oribi.load("run")).longest_episode == trained_model_of(run.policy).longest_episode == 7


class OnlyLast(Fixed):
    def action_masks(self):
        return [0, 0, 1]

    def step(self, action):
        return [0], float(action), True, False, {}


def test_a_policy_chooses_within_a_mask_that_it_was_trained_without(policy, caplog):
    assert oribi.evaluate(policy, OnlyLast, 10).returns == [2] * 10
    assert "at random" not in caplog.text
    with pytest.raises(oribi.OribiError, match="gave an action mask and now gives none"):
        oribi.evaluate(untrained(OnlyLast), Fixed)


def test_action_bounds_that_the_policy_cannot_reach_are_refused():
    def valve(low):
        return type("Valve", (Fixed,), {"action_space": spaces.Box(low, low + 1, (1,))})

    with pytest.raises(oribi.OribiError, match=r"was float32 \(1,\) in \[0, 1\] and is now .* \[5, 6\]"):
        oribi.evaluate(untrained(valve(0)), valve(5))


class ByTask(oribi.Impala):
    def act(self, prediction, context):
        return prediction.task[:, None], super().act(prediction, context)[1]


class Echo(Fixed):
    def step(self, action):
        return [0], float(action), True, False, {}


def test_a_policy_is_told_the_task_that_it_knows_an_env_as():
    tasks = [functools.partial(Echo, pay=pay) for pay in range(3)]
    policy = untrained(tasks, ByTask(unroll_length=4, batch_size=3), num_envs=3)
    assert oribi.evaluate(policy, [functools.partial(Echo, pay=pay) for pay in (2, 0, 1)], 1).returns == [2, 0, 1]
    assert oribi.evaluate(policy, tasks[1], 1).returns == [1]
    with pytest.raises(oribi.OribiError, match="acts by its task, and was not trained on"):
        oribi.evaluate(policy, Fixed, 1)


@pytest.mark.parametrize(
    "training",
    [{"num_envs": 1, "workers": 0}, pytest.param({"num_envs": 2, "workers": 2}, marks=pytest.mark.thorough)],
)
def test_envs_that_were_alone_in_their_processes_are_so_afterwards_too(training):
    class Engine(Counter):
        def __init__(self, limit=2, render_mode=None):
            super().__init__(limit=limit)
            assert os.environ.get("ENGINE") != str(os.getpid()), "A process can hold only one."
            os.environ["ENGINE"] = str(os.getpid())

        def render(self):
            return np.zeros((8, 8, 3), np.uint8)

        def close(self):
            del os.environ["ENGINE"]

    policy = untrained(Engine, **training)
    for settings in ({}, {"workers": 0}, {"env_kwargs": {"limit": 2}}, {"video": "film.gif"}):
        assert oribi.evaluate(policy, Engine, 5, **settings).returns == [2] * 5
    assert oribi.evaluate(policy, lambda: Engine(3), 5).returns == [3] * 5
    oribi.export(policy, "policy.stablehlo", Engine)


@pytest.mark.thorough
def test_every_wave_on_atari_plays_full_games(monkeypatch):
    monkeypatch.setattr(PoolSource, "most_evaluation_envs", 3)
    kwargs = {"img_height": 24, "img_width": 24}
    evaluation = oribi.evaluate(untrained("Breakout-v5", env_kwargs=kwargs), "Breakout-v5", 9)
    assert min(evaluation.lengths) > 100  # Each of the five lives lasts at least 22 steps.


def test_a_folders_results_are_on_each_runs_own_env_and_none_is_lost(capsys):
    train("impala", "toy_envs:Counter", 20, out="runs/a")
    assert cli.run(["eval", "runs", "--episodes", "3", "--env", "toy_envs:Counter"]) == 0
    assert cli.run(["eval", "runs", "--env", "toy_envs:Cue"]) == 1
    assert "trained on toy_envs:Counter" in capsys.readouterr().err
    assert cli.run(["eval", "runs", "--episodes", "2", "--checkpoint", "20"]) == 0
    assert "evaluation.earlier.json" in capsys.readouterr().err
    now, earlier = (json.loads(Path(f"runs/a/evaluation{part}.json").read_text()) for part in ("", ".earlier"))
    assert (now["checkpoint"], len(earlier["returns"])) == (20, 3)
    assert now["last_report"][0] == 20
    assert oribi.report("runs", metric="stored_evaluation")["scores"]
