"""SAC, quantiles and LASER, on small tasks whose right answers are known."""

import dataclasses

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from oribi.agents import Context
from oribi.agents.agent import make_batch
from oribi.runtime.act import Unroll
from support import AGENTS, collect, collect_batch, experiment, flat, learner_state, small_network, train
from toy_envs import UNIT, Sampler

SAC = oribi.SAC(critic_dense=(32,), unroll_length=4, batch_size=8, replay_min_size=50, replay_capacity=4000)


class Aim(gym.Env):
    """Shows a target, and on the next step pays 2 less the squared distance from it. Only the first action counts."""

    observation_space, action_space = UNIT, spaces.Box(0, 4, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.miss = self.np_random.choice([-1, 1]), None
        return [self.side, -1], {}

    def step(self, action):
        if self.miss is None:
            self.miss = action[0] - (2 + self.side)
            return [self.miss / 2, 1], 0.0, False, False, {}
        return [0, 0], 2 - self.miss**2, True, False, {}


def test_sac_finds_the_best_action_its_value_and_the_entropy_that_it_is_asked_for():
    agent = SAC.replace(learning_rate=0.01, discount=0.5, n_step=1, target_rate=0.1, replay_ratio=16)
    run = train(
        agent.replace(anneal_learning_rate=True, target_entropy=-0.3),
        Aim,
        1600,
        small_network(dense=(16,)),
        out="run",
        num_envs=16,
    )
    policy = oribi.load("run")
    assert_allclose(policy.act([[-1, -1], [1, -1]], greedy=True)[:, 0], [1, 3], atol=0.25)
    assert_allclose(policy.env_value, 1, atol=0.15)
    assert np.mean([report["entropy"] for report in run.metrics[-20:]]) == pytest.approx(-0.3, abs=0.2)


def test_sacs_policy_loss_trains_nothing_of_the_critics_and_their_loss_nothing_of_the_policy():
    network = oribi.Network(dense=(8,), memory="gru", memory_size=4)
    built = experiment(SAC, Sampler, network, env_kwargs={"action_space": UNIT})
    state, batch = learner_state(built), make_batch(SAC, collect_batch(built, 4))

    def term(params, policy_weight, value_weight):
        context = Context(0.0, 0.0, jax.random.key(0), unroll_keys=jax.random.split(jax.random.key(0), 4))
        metrics = SAC.loss(built.model, params, state["agent"], batch, context).metrics
        return (policy_weight * metrics["policy_loss"] + value_weight * metrics["value_loss"]).sum()

    differentiate = jax.jit(jax.grad(term))
    gradients = [differentiate(state["params"], *weights) for weights in np.eye(2)]
    reached = [{name for name, x in (g["weights"] | g["parts"]).items() if flat(x).any()} for g in gradients]
    assert reached == [{"policy"}, {"value", "critics"}]


class Gamble(gym.Env):
    """Action 0 pays 2.2 for sure. Action 1 pays 12 one time in four: more on average, but less once rescaled."""

    observation_space, action_space = UNIT, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return [1, 1], {}

    def step(self, action):
        return [1, 1], 12.0 * (self.np_random.random() < 0.25) if action else 2.2, True, False, {}


def test_quantiles_recover_a_two_valued_reward_and_actions_follow_their_unscaled_mean():
    settings = {"learning_rate": 0.02, "batch_size": 32, "replay_capacity": 8000, "replay_ratio": 12, "n_step": 1}
    agent = AGENTS["r2d2"].replace(quantiles=4, priority_exponent=0, epsilon_end=1.0, **settings)
    train(agent, Gamble, 1600, out="run", num_envs=32)
    policy = oribi.load("run")
    prediction, _ = policy.apply(policy.params, [1, 1])
    quantiles = oribi.agents.losses.unscale_value(prediction.wide_q_values)
    assert_allclose(quantiles, [[2.2] * 4, [0, 0, 0, 12]], atol=0.15)
    assert policy.act([1, 1], greedy=True) == 1 and prediction.q_values.argmax() == 0
    assert policy.env_value == pytest.approx(3, abs=0.15)


LASER = AGENTS["impala"].replace(batch_size=8, replay_fraction=0.75, replay_capacity=400)


def test_a_mixed_batch_has_each_fresh_unroll_once_and_replayed_ones_for_the_rest():
    built = experiment(LASER, Sampler)
    source, snapshot = built.components.batch_source, built.components.learner.snapshot(None)
    source.start((0,))
    seen = []
    for trajectory in collect(built, 5):
        was_ready = source.ready
        batches = list(source.batches(Unroll(np.arange(4), trajectory, snapshot, None), was_ready))
        tags = [batch.trajectory.extras["log_prob"].sum(0).tolist() for batch in batches]
        fresh = trajectory.extras["log_prob"].sum(0).tolist()
        if was_ready:
            assert [tag for batch in tags for tag in batch[6:]] == fresh
            assert {tag for batch in tags for tag in batch[:6]} <= set(seen)
        else:
            assert [tag for batch in tags for tag in batch[:2]] == fresh
            assert not any(batch.trajectory.valid[:, 2:].any() for batch in batches)
        seen += fresh
    assert was_ready


def test_a_step_outside_the_trust_region_counts_as_if_the_unroll_were_cut_there():
    built = experiment(LASER, Sampler, env_kwargs={"lengths": [20]})
    state, batch = learner_state(built), make_batch(LASER, collect_batch(built, 4))

    @jax.jit
    def loss(outputs, valid):
        changed = dataclasses.replace(batch, extras=batch.extras | {"outputs": outputs}, valid=valid)
        loss = LASER.loss(built.model, state["params"], state["agent"], changed, None)
        return loss.per_step, loss.metrics["trusted"]

    stale, cut = batch.extras["outputs"].copy(), batch.valid.copy()
    stale[2, 1], cut[2, 1] = [9, 0, 0], False
    per_step, trusted = loss(stale, batch.valid)
    assert_array_equal(trusted, cut)
    assert_allclose(per_step, loss(batch.extras["outputs"], cut)[0])
    assert (per_step != loss(batch.extras["outputs"], batch.valid)[0])[:3, 1].all()


def test_no_replay_is_plain_impala_and_a_whole_batch_of_it_is_refused():
    for zero in (0, 0.0, -0.0, "0", "0.00", "0e0", np.float32(0)):
        assert oribi.Impala(replay_fraction=zero).replay() is None
    with pytest.raises(oribi.OribiError, match="less than 1"):
        oribi.Impala(replay_fraction=1)
