"""JAX envs keep the step convention, and what would fail in compiled code is refused by name."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from jax.extend.random import threefry_2x32
from jax_batches import play
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from jax_envs import LINE, WALK, NewGymnax, OldGymnax, Params, walk
from oribi.envs.jax.checks import quick_key, threefry


def test_an_episode_ends_with_its_final_observation_and_the_next_step_is_a_fresh_start():
    steps, envs = play(WALK, 60, info_keys=("place",))
    place, time, start = np.moveaxis(steps.observation, -1, 0)
    assert_array_equal(steps.first[1:], steps.game_over[:-1])
    assert_array_equal(steps.first, time == 0)
    assert_array_equal(steps.terminated, abs(place) > 1.5)
    assert_array_equal(steps.truncated, (time == 7) & ~steps.terminated)
    assert_array_equal(steps.reward, place)
    assert steps.terminated.any() and steps.truncated.any() and len(set(start[steps.first])) == steps.first.sum()
    assert_allclose(envs.take_events().info["place"], place[~steps.first])


def test_an_env_goes_the_same_way_whichever_others_it_is_batched_with_and_however_it_is_reset():
    together, alone = play(WALK, 30)[0], play(walk(costly_reset=True), 30, seeds=[3, 1, 0])[0]
    for ours, theirs in zip(jax.tree.leaves(together), jax.tree.leaves(alone), strict=True):
        assert_allclose(ours[:, [3, 1, 0]], theirs, atol=1e-6)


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


def test_parts_masks_and_keys_of_any_form_pass():
    def show(key):
        return {
            "die": jax.random.randint(key, (), 1, 7),
            "pair": (jnp.ones((2, 1)), True),
            "action_mask": jnp.arange(2),
        }

    def step(key, state, action):
        return jax.random.fold_in(state, 1), show(state), action["turn"] + action["push"].sum(), False

    parts = {"die": spaces.Discrete(6, start=1), "pair": spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.Discrete(2)])}
    observed = spaces.Dict(parts | {"action_mask": spaces.MultiBinary(2)})
    acted = spaces.Dict({"turn": spaces.Discrete(2, start=5), "push": spaces.Box(1, 3, (2,))})
    steps, _ = play(oribi.JaxEnv(lambda key: (jax.random.wrap_key_data(key), show(key)), step, observed, acted), 20)
    assert set(steps.observation["die"].ravel()) == set(range(6)) and (steps.reward[1:] == 6 + 4).all()


def test_quick_keys_use_threefry_and_give_independent_draws():
    key, counters = np.array([3, 2**31 + 5], np.uint32), np.arange(8, dtype=np.uint32)
    assert_array_equal(
        np.ravel(threefry(jnp.array(key), *jnp.split(counters, 2), rounds=20)), threefry_2x32(key, counters)
    )

    @jax.jit
    def draws(key):
        relatives = [key, *jax.random.split(key), jax.random.fold_in(key, 0), jax.random.fold_in(key, 1)]
        return jnp.stack([jax.random.normal(each, (10_000,)) for each in relatives])

    assert_allclose(np.cov(np.vstack([draws(quick_key(key)), draws(quick_key(key + 1))])), np.eye(10), atol=0.05)


def changing(change):
    def step(key, state, action):
        result = WALK.step(key, state, action)
        return change(*result[:4])

    return dataclasses.replace(WALK, step=step)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (changing(lambda s, o, r, t: (s, o, r, bool(t))), "step does not trace(?s:.*)bool\\(t\\)"),
        (changing(lambda s, o, r, t: (s | {"start": jnp.zeros(2)}, o, r, t)), r"state\['start'\] from float32 \(\) to"),
        (
            changing(lambda s, o, r, t: (s | {"start": jnp.int32(1)}, o, r, t)),
            r"state\['start'\] from float32 \(\) to int",
        ),
        (changing(lambda s, o, r, t: (s | {"more": r}, o, r, t)), r"adds state\['more'\]"),
        (changing(lambda s, o, r, t: (s, o[:2], r, t)), r"step gives observation of shape \(2,\), but its space says"),
        (changing(lambda s, o, r, t: (s, o, o, t)), "the reward with 3 entries"),
        (changing(lambda s, o, r, t: (s, o, r, t, t)), "set info\\['truncated'\\]"),
        (changing(lambda s, o, r, t: (s, o, r)), "must return \\(state, observation, reward, terminated\\)"),
        (changing(lambda s, o, r, t: (s, o, r, t, {"action_mask": o})), "from both reset and step"),
        (dataclasses.replace(WALK, observation_space=spaces.Dict({"a": LINE})), "does not have the parts of its space"),
        (dataclasses.replace(WALK, observation_space=spaces.MultiBinary(3)), "observation as float32"),
    ],
)
def test_what_would_fail_in_compiled_code_is_refused_by_name(env, words):
    with pytest.raises(oribi.OribiError, match=words):
        oribi.train(oribi.Impala(), env, quiet=True)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"actors": 2}, "actors=2 has no meaning"),
        ({"workers": 2}, "workers=2 has no meaning"),
        ({"pacing": "free"}, "pacing='free' has no meaning"),
        ({"wrappers": ["gymnasium.wrappers:FlattenObservation"]}, "wrappers are Python code"),
        ({"env_kwargs": {"size": 1}}, "takes no env_kwargs"),
        ({"info_keys": ["plaec"]}, "Did you mean 'place'"),
        ({"devices": 3, "num_envs": 32}, r"choose devices from \[1, 2, 4"),
    ],
)
def test_a_setting_that_has_no_meaning_here_is_refused(settings, words):
    with pytest.raises(oribi.OribiError, match=words):
        oribi.train(oribi.Impala(batch_size=32), WALK, steps=100, quiet=True, **settings)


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
