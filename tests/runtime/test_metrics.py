"""Each figure that the runtime reports, against envs whose answers are known."""

import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import oribi
from oribi.runtime import metrics
from oribi.runtime.hosts import Hosts
from oribi.runtime.learner import count_skipped_in_a_row
from oribi.runtime.metrics import FIRST_APPLIED, SKIPPED, UPDATES, Metrics, mean_metrics, reported_name, sum_updates
from support import AGENTS, SMALL, small_network, train

KEYS = ["second_step", "score", "is_success"]
LINE = spaces.Box(0, 9, (1,))


def info_at(time):
    """Episodes last five steps, and pay 2 for each."""
    return {"second_step": time == 2, "score": 7.0 * (time == 5), "is_success": time >= 4}


class FiveSteps(gym.Env):
    observation_space, action_space = LINE, spaces.Discrete(2)

    def __init__(self, pause=0.0):
        self.pause = pause

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        time.sleep(self.pause)
        self.time += 1
        return np.float32([self.time]), 2.0, self.time == 5, False, info_at(self.time)


FIVE_STEPS = oribi.JaxEnv(
    lambda key: (0, jnp.zeros(1), info_at(0)),
    lambda key, time, action: (time + 1, jnp.ones(1) + time, 2.0, time == 4, info_at(time + 1)),
    LINE,
    spaces.Discrete(2),
)


@pytest.mark.parametrize("env", [FiveSteps, FIVE_STEPS], ids=["actors", "compiled"])
def test_counts_and_means_are_right_on_both_loops_and_across_a_resume(env):
    agent = AGENTS["impala"].replace(unroll_length=6)  # A round is one episode of each of four envs, and its reset.
    settings = SMALL | {"steps": 108, "report_every": 20, "lag": 1, "info_keys": KEYS, "network": small_network()}
    for until in (60, 108):
        with oribi.Trainer(agent, env, out="run", **settings) as trainer:
            next(report for report in trainer if report["step"] >= until)
    *whole_rounds, last = trainer.metrics
    for rounds, report in enumerate(whole_rounds, 1):
        wanted = {"step": 20 * rounds, "episodes": 4 * rounds, "updates": rounds, "env_restarts": 0}
        wanted |= {"episode_return": 10, "episode_length": 5, "info/second_step": 0.2, "info/score": 7}
        wanted |= {"info/is_success": 1, "policy_lag": rounds > 1 and (rounds != 4 or env is FIVE_STEPS)}
        assert {name: report[name] for name in wanted} == pytest.approx({k: float(v) for k, v in wanted.items()})
        assert 0 <= report["learner_wait"] <= 1 and 0 <= report.get("actor_wait", 0) <= 1
    assert (last["step"], last["episodes"], last["info/second_step"]) == (108, 20, 0.5)  # Two steps of each count.
    assert "info/score" not in last and "info/is_success" not in last
    steps, seconds, rates = np.array([[r["step"], r["seconds"], r["steps_per_second"]] for r in trainer.metrics]).T
    np.testing.assert_allclose(np.diff(steps, prepend=0) / np.diff(seconds, prepend=0), rates)
    logged = np.loadtxt(Path("run/episodes/host-0.csv"), delimiter=",", skiprows=1).tolist()
    assert logged == [[step, 5, 10, 0, index] for step in range(20, 101, 20) for index in range(4)]


@pytest.mark.parametrize("pacing", ["fixed", "free"])
def test_no_report_is_faster_than_the_env_though_actors_work_ahead(pacing):
    run = train("impala", FiveSteps, 60, env_kwargs={"pause": 0.002}, lag=2, pacing=pacing)
    assert max(report["steps_per_second"] for report in run.metrics) <= 1 / 0.002
    assert run.metrics[-1]["seconds"] >= 60 * 0.002


def test_seconds_leave_out_pauses_and_are_at_least_those_of_the_slowest_actor(monkeypatch):
    clock = SimpleNamespace(now=50.0)
    monkeypatch.setattr(metrics, "time", SimpleNamespace(monotonic=lambda: clock.now))
    run, reports = metrics.Progress(100), []
    for seconds, by_actor in [(4, [{0: 1, 1: 1}] * 2), (1, [{0: 3, 1: 1}, {0: 2, 1: 3}])]:
        run.start()
        clock.now += seconds
        for acting_seconds in by_actor:
            run.advance(10, acting_seconds)
        reports.append(tuple(run.take_metrics(Hosts()).values()))
        run.pause()
        clock.now += 3600
    assert reports == [(20, 4, 5), (40, 9, 4)]


@pytest.mark.thorough
@pytest.mark.parametrize("env", [FiveSteps, FIVE_STEPS], ids=["actors", "compiled"])
def test_the_size_of_replay_is_the_capacity_in_use(env):
    run = train(AGENTS["r2d2"].replace(burn_in=2), env, 60, small_network(memory="gru"), report_every=1)
    sizes = [report["replay_size"] for report in run.metrics]
    # Each of four envs begins with two steps of padding, and adds a period of two in each round.
    assert sizes == [4 * (2 + 2 * rounds) for rounds in range(1, len(sizes) + 1)]


def test_an_agents_metric_does_not_replace_one_that_the_learner_computes():
    assert [reported_name(name) for name in ("value_rms", "own")] == ["agent/value_rms", "own"]


def test_the_sums_of_a_batch_leave_out_skipped_and_empty_updates_and_count_the_skips_since_the_last_applied():
    def sums(transitions, finite):
        means = Metrics(("loss",), np.where(finite, [1.0, 2, 3, 4, 5], np.nan)[:, None])
        return jax.jit(sum_updates)(means, np.float32(transitions), np.array(finite, bool)).fetch()

    mixed, none_applied = sums([9, 1, 3, 9, 0], [0, 1, 1, 0, 1]), sums([9, 9, 0, 9, 0], [0, 0, 1, 0, 1])
    assert mean_metrics(mixed) == {"loss": (2 + 3 * 3) / 4} and mean_metrics(none_applied) == {}
    assert (mixed[UPDATES], mixed[SKIPPED], mixed[FIRST_APPLIED]) == (5, 2, 0)
    assert [count_skipped_in_a_row(7, each) for each in (mixed, none_applied)] == [1, 10]
