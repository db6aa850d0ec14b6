"""What would fail in compiled code is refused by name."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import oribi
from jax_envs import LINE, WALK
from oribi.envs.lookup import find_env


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


def test_an_envs_matrix_products_keep_full_precision():
    def step(key, state, action):
        state, observation, *rest = WALK.step(key, state, action)
        return state, observation @ jnp.eye(3), *rest

    stepper = find_env(dataclasses.replace(WALK, step=step), {}).stepper()
    start = jax.eval_shape(stepper.start, np.zeros((1, 2), np.uint32))
    assert "Precision.HIGHEST" in str(jax.make_jaxpr(stepper.step)(*start, np.zeros(1, np.int32)))
