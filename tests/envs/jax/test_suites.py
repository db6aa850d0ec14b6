"""The JAX suites' envs, subclasses and wrappers step as they were written, and keep their final observations."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import CartPole
from gymnax.wrappers.purerl import FlattenObservationWrapper, GymnaxWrapper, LogWrapper
from jax_batches import play
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from jax_envs import NewGymnax, OldGymnax, Params
from oribi.envs.jax.suites import SUITES
from oribi.envs.lookup import find_env


@pytest.mark.parametrize("kind", [OldGymnax, NewGymnax])
@pytest.mark.parametrize(("fatal_step", "terminates"), [(2, True), (4, True), (9, False)])
def test_both_of_gymnaxs_interfaces_tell_a_time_limit_from_an_end(kind, fatal_step, terminates):
    as_pair, as_kwargs = (
        play((kind(), Params(fatal_step=fatal_step)), 5),
        play(kind(), 5, kwargs={"fatal_step": fatal_step}),
    )
    for steps, _ in (as_pair, as_kwargs):
        last = min(fatal_step, 4)
        assert (steps.terminated[last, 0], steps.truncated[last, 0]) == (terminates, not terminates)
        assert steps.observation[last, 0, 0] == last / 4 and steps.first[last + 1, 0]


@pytest.mark.parametrize(
    ("suite", "env_id", "kwargs"),
    [
        ("gymnax", "Breakout-MinAtar", {"max_steps_in_episode": 3}),
        ("gymnax", "Pendulum-v1", {"max_steps_in_episode": 3}),
        pytest.param("jumanji", "Snake-v1", {"time_limit": 3}, marks=pytest.mark.thorough),
        pytest.param("xminigrid", "MiniGrid-Empty-5x5", {"max_steps": 3}, marks=pytest.mark.thorough),
        pytest.param("craftax", "Craftax-Classic-Symbolic-v1", {"max_timesteps": 3}, marks=pytest.mark.thorough),
        pytest.param("brax", "reacher", {"episode_length": 3}, marks=pytest.mark.thorough),
    ],
)
def test_each_suites_envs_stop_at_their_limit(suite, env_id, kwargs):
    pytest.importorskip(suite)
    with jax.numpy_rank_promotion("allow"):
        steps, _ = play(env_id, 5, kwargs=kwargs, backend=suite)
    assert steps.game_over[3].all() and steps.first[4].all() and steps.truncated[3].all() == (suite != "jumanji")
    with pytest.raises(oribi.OribiError, match=f"Did you mean '{env_id}'"):
        play(env_id + "x", 0, backend=suite)


BRIEF = {"max_steps_in_episode": 3}


@pytest.fixture(autouse=True)
def _suites_promote_ranks():
    with jax.numpy_rank_promotion("allow"):
        yield


class Counter(CartPole):
    """It shows the share of the time limit that has passed, and ends at the step that `gravity` names."""

    def reset_env(self, key, params):
        return jnp.zeros(4), super().reset_env(key, params)[1]

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        ended = state.time == params.gravity
        if not hasattr(self, "is_truncated"):
            ended |= state.time >= params.max_steps_in_episode
        return jnp.full(4, state.time / params.max_steps_in_episode), state, 1.0, ended, {}


def shaped(result):
    """Doubles observations, and charges 10 for an episode's end."""
    observation, state, reward, *flags, info = result
    return 2 * observation, state, reward - 10 * (flags[0] | flags[-1]), *flags, info


class Subclass(Counter):
    def step(self, *arguments):
        return shaped(super().step(*arguments))


class Wrapper(GymnaxWrapper):
    def step(self, *arguments):
        return shaped(self._env.step(*arguments))


class Derived(Wrapper, CartPole):
    """A wrapper that has a `step_env` of its own, which its `step` does not use."""

    def __init__(self):
        Wrapper.__init__(self, Counter())

    def reset(self, *arguments):
        return self._env.reset(*arguments)


@pytest.mark.parametrize("make", [Subclass, Derived, lambda: LogWrapper(Wrapper(FlattenObservationWrapper(Counter())))])
@pytest.mark.parametrize("fatal_step", [2, 3, 9])
def test_gymnax_runs_the_users_step_and_keeps_the_final_observation(make, fatal_step):
    steps, _ = play(make(), 4, seeds=[0], kwargs=BRIEF | {"gravity": fatal_step})
    last = min(fatal_step, 3)
    assert_allclose(steps.observation[: last + 2, 0, 0], [*(2 * np.arange(last + 1) / 3), 0], rtol=1e-6)
    assert steps.reward[: last + 2, 0].tolist() == [0, *[1] * (last - 1), -9, 0]
    assert (steps.terminated[last, 0], steps.truncated[last, 0]) == (fatal_step <= 3, fatal_step > 3)


def test_gymnax_runs_the_users_reset():
    class Late(Counter):
        def reset(self, key, params=None):
            observation, state = super().reset(key, params)
            return observation - 1, state.replace(time=2)

    steps, _ = play(Late(), 3, seeds=[0], kwargs=BRIEF)
    assert steps.observation[:, 0, 0].tolist() == [-1, 1, -1, 1] and steps.truncated[1::2].all()


def test_a_step_that_bypasses_step_env_is_refused():
    class Apart(Counter):
        def step(self, key, state, action, params=None):
            return jnp.zeros(4), state, 1.0, False, {}

    with pytest.raises(oribi.OribiError, match="Put the transition into step_env"):
        play(Apart(), 0)


def test_a_time_limit_that_the_env_does_not_use_ends_nothing():
    class Unlimited(OldGymnax):
        def step_env(self, key, time, action, params):
            return super().step_env(key, time, action, Params(max_steps_in_episode=100))

    assert not play(Unlimited(), 6, seeds=[0])[0].game_over.any()


@pytest.mark.thorough
def test_craftax_runs_the_users_step():
    module = pytest.importorskip("craftax.craftax_classic.envs.craftax_symbolic_env")

    class Costly(module.CraftaxClassicSymbolicEnv):
        def step(self, *arguments):
            observation, state, reward, *rest = super().step(*arguments)
            return observation, state, reward - 5, *rest

    steps, _ = play(Costly(), 3, seeds=[0], kwargs={"max_timesteps": 2})
    assert steps.reward[:, 0].tolist() == [0, -5, -5, 0] and steps.truncated[:, 0].tolist() == [0, 0, 1, 0]
    assert (steps.observation[2] != steps.observation[1]).mean() < 0.02  # It still shows the same world.


@pytest.fixture
def brax():
    """Brax's envs, with one that adds its system's `speed` to its observation on each step, and pays as much."""
    envs = pytest.importorskip("brax.envs")

    class Slide(envs.Env):
        observation_size, action_size, backend, sys = 1, 1, "none", {"speed": 1.0}

        def reset(self, rng):
            return envs.State(None, jnp.zeros(1), jnp.zeros(()), jnp.zeros(()))

        def step(self, state, action):
            return state.replace(obs=state.obs + self.sys["speed"], reward=jnp.float32(self.sys["speed"]))

    class Doubled(envs.Wrapper):
        def step(self, state, action):
            state = self.env.step(state, action)
            return state.replace(reward=2 * state.reward)

    envs.register_environment("slide", Slide)
    yield envs, Doubled
    del envs._envs["slide"]


@pytest.mark.thorough
@pytest.mark.parametrize("repeat", [1, 2])
def test_brax_repeats_actions_and_keeps_the_users_wrapper(brax, repeat):
    envs, doubled = brax
    options = {"episode_length": 2 * repeat, "action_repeat": repeat}
    for (steps, _), pay in (
        (play("slide", 3, [0], options, "brax"), 1),
        (play(envs.create("slide", batch_size=3, **options), 3, [0]), 1),
        (play(doubled(envs.create("slide", **options)), 3, [0]), 2),
    ):
        assert steps.observation.ravel().tolist() == [0, repeat, 2 * repeat, 0]
        assert steps.reward.ravel().tolist() == [0, pay * repeat, pay * repeat, 0]
        assert steps.truncated.ravel().tolist() == [0, 0, 1, 0] and not steps.terminated.any()


@pytest.mark.thorough
def test_brax_draws_a_randomised_system_for_each_episode(brax):
    envs, doubled = brax
    speeds = {"speed": jnp.array([1.0, 3.0])}, {"speed": 0}
    with pytest.raises(oribi.OribiError, match="Put it around the single env"):
        play(doubled(envs.training.wrap(envs.get_environment("slide"), 2, randomization_fn=lambda _: speeds)), 0)
    steps, _ = play(envs.training.wrap(doubled(envs.get_environment("slide")), 2, 1, lambda _: speeds), 2, range(20))
    assert set(steps.reward[1]) == {2, 6} and (steps.reward[1] == steps.reward[2]).all()


@pytest.mark.thorough
def test_jumanji_is_not_reset_by_its_own_wrappers():
    jumanji, wrappers = pytest.importorskip("jumanji"), pytest.importorskip("jumanji.wrappers")
    env = jumanji.make("Snake-v1", num_rows=4, num_cols=4, time_limit=2)
    bare, wrapped = (play(each, 3, [0])[0] for each in (env, wrappers.VmapAutoResetWrapper(env)))
    jax.tree.map(assert_array_equal, bare, wrapped)
    with pytest.raises(oribi.OribiError, match="Leave that wrapper out"):
        play(type("Own", (wrappers.AutoResetWrapper,), {})(env), 0)
    assert play("TSP-v1", 1, [0], backend="jumanji")[0].observation["position"].tolist() == [[0], [0]]


@pytest.mark.thorough
def test_xminigrid_is_not_reset_by_its_own_wrappers():
    xminigrid, wrappers = pytest.importorskip("xminigrid"), pytest.importorskip("xminigrid.wrappers")
    env, params = xminigrid.make("MiniGrid-Empty-5x5", max_steps=1)
    steps, _ = play((wrappers.DirectionObservationWrapper(wrappers.GymAutoResetWrapper(env)), params), 1, [0])
    assert steps.truncated[1, 0] and (steps.observation["img"][1] != steps.observation["img"][0]).any()


@pytest.mark.thorough
def test_xland_is_refused_until_it_has_a_goal_and_downloads_nothing(monkeypatch, tmp_path):
    benchmarks = pytest.importorskip("xminigrid.benchmarks")
    monkeypatch.setattr(benchmarks, "DATA_PATH", str(tmp_path))
    monkeypatch.setattr(benchmarks, "_download_from_hf", None)

    def source(kwargs):
        return find_env("XLand-MiniGrid-R1-9x9", kwargs, "xminigrid")

    with pytest.raises(oribi.OribiError, match="never gives a reward") as refusal:
        source({}).examine(in_process=True)
    named, spelled = (json.loads(text.replace("'", '"')) for text in re.findall(r"=({.*?})[.,] ", str(refusal.value)))
    envs, random = source(spelled).open(dict(enumerate(range(32))), 0), np.random.default_rng(0)
    envs.reset()
    assert sum(envs.step(random.integers(4, size=32)).reward.sum() for _ in range(200)) > 0

    with pytest.raises(oribi.OribiError, match="Download it once"):
        source(named).examine(in_process=True)
    parts = {"goals": [[1, 3, 1, 0, 0]], "rules": [[[0] * 7]], "init_tiles": [[[3, 1]]], "num_rules": [0]}
    benchmarks.save_bz2_pickle({key: np.uint8(part) for key, part in parts.items()}, tmp_path / "trivial_21k")
    assert source(named).examine(in_process=True)[1].choices == (6,)
    with pytest.raises(oribi.OribiError, match="a number from 0 to 0"):
        source(named | {"ruleset": 1}).examine(in_process=True)


@pytest.mark.thorough
@pytest.mark.parametrize(("suite", "env_id"), [("xminigrid", "MiniGrid-Empty-5x5"), ("jumanji", "Snake-v1")])
def test_on_an_accelerator_a_cheap_reset_is_computed_on_every_step(suite, env_id, monkeypatch):
    pytest.importorskip(suite)
    make = SUITES[suite].make
    assert make(env_id, {}).costly_reset
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert not make(env_id, {}).costly_reset
