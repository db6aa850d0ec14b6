"""Evaluation is unbiased, capped and repeatable."""

import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

import oribi
from support import flat, train
from toy_envs import Counter, Sampler


def test_evaluating_during_training_changes_nothing_that_is_learned():
    plain, evaluated = train("impala", Sampler), train("impala", Sampler, evaluate_every=30, evaluation_episodes=2)
    assert_array_equal(flat(evaluated.policy.params), flat(plain.policy.params))


@pytest.fixture(scope="module")
def counter_policy():
    return train("impala", Counter, 20).policy


def test_evaluation_does_not_favour_short_episodes(counter_policy):
    result = oribi.evaluate(counter_policy, lambda index: Counter(limit=[1, 9][index % 2]), episodes=20)
    assert (result.mean, sorted(result.returns), result.capped) == (5, [1] * 10 + [9] * 10, 0)
    assert result.lengths == result.returns


def test_evaluation_stops_at_a_cap_and_says_so(counter_policy, caplog):
    result = oribi.evaluate(counter_policy, Counter, 13, env_kwargs={"limit": None}, max_steps=25)
    assert (result.returns, result.capped) == ([25] * 13, 13)
    assert "13 of 13 episodes were stopped at the cap" in caplog.text


def test_evaluation_repeats_with_its_seed_and_keeps_actions_in_a_narrower_space():
    policy = train("impala", Sampler, 20, env_kwargs={"action_space": spaces.Box(-5, 5, (1,))}).policy
    narrow = {"action_space": spaces.Box(-0.1, 0.1, (1,))}
    first, again, other = (oribi.evaluate(policy, Sampler, 5, seed=seed, env_kwargs=narrow) for seed in (0, 0, 1))
    assert first == again != other
    with pytest.raises(oribi.OribiError, match=r"action was float32 \(1,\).* and is now 3 choices"):
        oribi.evaluate(policy, Sampler, env_kwargs={})
