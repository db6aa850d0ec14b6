"""Each figure that the runtime reports, against envs whose answers are known."""

import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import oribi
from oribi.envs.batched import EnvEvents
from oribi.envs.spaces import describe_spaces
from oribi.runtime import metrics as progress
from oribi.runtime.episodes import EnvMonitor, EpisodeTracker, FinishedEpisodes
from oribi.runtime.hosts import Hosts
from oribi.runtime.metrics import reported_name
from oribi.types import Trajectory
from support import AGENTS, SMALL, small_network, train
from toy_envs import UNIT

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
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    run, reports = progress.Progress(100), []
    for seconds, by_actor in [(4, [{0: 1, 1: 1}] * 2), (1, [{0: 3, 1: 1}, {0: 2, 1: 3}])]:
        run.start()
        clock.now += seconds
        for acting_seconds in by_actor:
            run.advance(10, acting_seconds)
        reports.append(tuple(run.take_metrics(Hosts()).values()))
        run.pause()
        clock.now += 3600
    assert reports == [(20, 4, 5), (40, 9, 4)]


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


def end_episodes(episodes, run_step, scores, tasks=0):
    count = len(scores)
    episodes.record(
        FinishedEpisodes(np.full(count, run_step), np.arange(count), np.full(count, tasks), scores, np.ones(count))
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


@pytest.mark.thorough
@pytest.mark.parametrize("env", [FiveSteps, FIVE_STEPS], ids=["actors", "compiled"])
def test_the_size_of_replay_is_the_capacity_in_use(env):
    run = train(AGENTS["r2d2"].replace(burn_in=2), env, 60, small_network(memory="gru"), report_every=1)
    sizes = [report["replay_size"] for report in run.metrics]
    # Each of four envs begins with two steps of padding, and adds a period of two in each round.
    assert sizes == [4 * (2 + 2 * rounds) for rounds in range(1, len(sizes) + 1)]


def test_an_agents_metric_does_not_replace_one_that_the_learner_computes():
    assert [reported_name(name) for name in ("value_rms", "own")] == ["agent/value_rms", "own"]
