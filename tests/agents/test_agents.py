"""What is particular to each algorithm, and the interface that they share."""

import dataclasses
import inspect
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from oribi.agents import Context, Loss
from oribi.agents.agent import make_batch
from oribi.experiments.resolve import idle_settings
from oribi.settings import given_values
from oribi.types import Trajectory
from support import (
    AGENTS,
    collect_batch,
    experiment,
    flat,
    learner_state,
    raw_gradient,
    small_network,
    train,
    with_plain_descent,
)
from toy_envs import Corridor, Masked, Sampler

CONTEXT = Context(jnp.zeros(()), jnp.zeros(()), jax.random.key(0))


def loss_inputs(agent, env=Sampler, network=None, **settings):
    built = experiment(agent, env, network, **settings)
    state = learner_state(built)
    batch = make_batch(built.config.agent, jax.tree.map(jnp.asarray, collect_batch(built, 4)))
    return built.config.agent, built.model, state["params"], state["agent"], batch


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.thorough
def test_an_agent_that_is_copied_into_a_users_file_learns_the_same_bits(name):
    """So the runtime gives the built-in agents nothing that a user's cannot have."""
    built = experiment(AGENTS[name], Sampler)
    idle = idle_settings(built.config, built.model.spec)
    built_in, network = (type(x)(**{key: value for key, value in x if key not in idle}) for x in built.config[:2])
    Path("copied.py").write_text(inspect.getsource(inspect.getmodule(built_in)))
    copied = runpy.run_path("copied.py")[type(built_in).__name__](**given_values(built_in))
    assert not isinstance(copied, type(built_in))
    assert_array_equal(*(flat(train(agent, Sampler, 100, network).policy.params) for agent in (copied, built_in)))


def test_burn_in_shapes_the_loss_but_passes_no_gradient():
    agent, model, params, state, batch = loss_inputs(
        AGENTS["r2d2"].replace(burn_in=4), network=small_network(memory="lstm"), env_kwargs={"lengths": [50]}
    )

    @jax.jit
    @jax.value_and_grad
    def loss(observation):
        changed = dataclasses.replace(batch, steps=batch.steps._replace(observation=observation))
        return agent.loss(model, params, state, changed, CONTEXT).per_step.sum()

    value, gradient = loss(batch.steps.observation)
    assert not gradient[:4].any()
    assert gradient[4:-1].all()
    assert loss(batch.steps.observation.at[:4].add(3.0))[0] != value


def test_first_priorities_come_from_the_actors_own_values():
    agent, model, params, state, batch = loss_inputs(AGENTS["r2d2"].replace(unroll_length=6))
    learned = agent.loss(model, params, state, batch[:-1], CONTEXT).priorities
    unseen = dataclasses.replace(batch, steps=batch.steps._replace(observation=None))
    assert_allclose(agent.first_priorities(unseen), learned, rtol=1e-4)


def test_the_target_network_is_copied_once_a_period():
    agent = oribi.R2D2(target_period=3)
    targets = [agent.next_state({"target": 0}, 1, {}, jnp.array(updates))["target"] for updates in range(1, 7)]
    assert targets == [0, 0, 1, 0, 0, 1]


def test_epsilon_follows_the_ladder_or_the_schedule():
    context = dataclasses.replace(CONTEXT, steps=5_000.0, env_position=np.linspace(0, 1, 8))
    assert_allclose(oribi.R2D2()._epsilon(context), 0.4 ** np.arange(1, 9))
    schedule = oribi.R2D2(epsilon_end=0.1, epsilon_steps=10_000)
    assert schedule._epsilon(context) == pytest.approx(0.55)
    assert schedule._epsilon(dataclasses.replace(context, steps=1e6)) == pytest.approx(0.1)


def test_the_limiter_fixes_trained_steps_for_each_new_step():
    agent = AGENTS["r2d2"].replace(replay_ratio=2.5)
    run = train(agent, Sampler, 2000, env_kwargs={"lengths": [1000]})
    assert run.metrics[-1]["updates"] * 4 * 4 == pytest.approx(2.5 * 2000, rel=0.03)


def test_a3c_takes_its_gradient_at_the_stale_parameters_and_applies_it_to_the_current():
    built = experiment(
        with_plain_descent(AGENTS["a3c"].replace(normalize_advantages=False, normalize_rewards=False)), Sampler
    )
    learner, batch = built.components.learner, collect_batch(built, 2)
    stale = learner.snapshot(built.components.scheduler.hparams).params
    first = raw_gradient(built, batch, acting_params=stale)
    assert_allclose(raw_gradient(built, batch, acting_params=stale), first, atol=1e-5)
    current = learner.snapshot(built.components.scheduler.hparams).params
    assert not np.allclose(raw_gradient(built, batch, acting_params=current), first, atol=1e-2)


def test_a3c_is_on_policy_however_stale_its_workers_are():
    class Audited(oribi.A3C):
        def loss(self, model, params, state, batch, context):
            loss = super().loss(model, params, state, batch, context)
            log_probs = model.unroll(params, batch.steps, batch.memory)[0][:-1].policy.log_prob(batch.actions)
            return dataclasses.replace(loss, metrics={"gap": jnp.abs(log_probs - batch.extras["log_prob"])})

    run = train(
        Audited(unroll_length=4, batch_size=2, learning_rate=0.03), Sampler, 400, num_envs=6, actors=2, pacing="free"
    )
    assert max(report["policy_lag"] for report in run.metrics) >= 2
    assert max(report.get("gap", 0) for report in run.metrics) < 1e-5


def test_a3c_without_staleness_is_a2c_which_is_on_policy_impala():
    same = {"unroll_length": 4, "batch_size": 4, "learning_rate": 1e-3, "optimizer": "adam"}
    agents = oribi.A3C(**same), oribi.Impala(**same, epochs=1, minibatches=1)
    network = small_network(activation="tanh", normalize_layers=False)
    a2c, impala = (train(agent, Sampler, 200, network, lag=0, actors=1) for agent in agents)
    assert_allclose(flat(a2c.policy.params), flat(impala.policy.params), atol=1e-4)


def test_ppo_makes_every_pass_and_corrects_stale_data():
    run = train(AGENTS["ppo"].replace(epochs=3), Sampler, 160, env_kwargs={"lengths": [1000]})
    assert run.metrics[-1]["updates"] == 10 * 3 * 2
    agent, model, params, state, batch = loss_inputs(AGENTS["ppo"])
    stale = dataclasses.replace(batch, extras={"log_prob": batch.extras["log_prob"] + 50})
    assert abs(agent.prepare(model, params, state, batch)["advantages"]).max() > 0.1
    assert abs(agent.prepare(model, params, state, stale)["advantages"]).max() < 1e-6


def test_on_stale_data_ppos_baseline_adds_nothing_to_the_expected_gradient():
    """Both actions of a stale actor are in the batch, and their gradients are weighted by how often it takes them."""
    built = experiment(AGENTS["ppo"].replace(entropy_weight=0, value_weight=0), Corridor)
    agent, model, params = built.config.agent, built.model, learner_state(built)["params"]
    steps, actor = model.spec.dummy_step(2, 2), np.array([[0.9, 0.5]], np.float32)
    steps.first[1], steps.previous_action[1, 1] = False, 1
    stale = {"log_prob": np.log(actor)}  # Both are at least the learner's 0.5, so neither ratio is capped.
    batch = make_batch(agent, Trajectory(steps, stale, model.initial_memory(2)))

    @jax.jit
    @jax.grad
    def gradient(params, shift):
        state = {"advantage": shift, "advantage_square": shift**2 + 1}
        extras = stale | jax.lax.stop_gradient(agent.prepare(model, params, state, batch))
        losses = agent.loss(model, params, state, dataclasses.replace(batch, extras=extras), CONTEXT).per_step
        return (actor * losses).sum()

    assert_allclose(flat(gradient(params, 5.0)), flat(gradient(params, 0.0)), atol=1e-5)


@pytest.mark.parametrize(("reduction", "scale"), [("mean", 1), ("sum_over_time", 5), ("sum", 5 * 3)])
def test_a_summed_loss_is_summed_over_one_minibatch(reduction, scale):
    agent = oribi.PPO(unroll_length=5, batch_size=12, minibatches=4, loss_reduction=reduction, max_gradient_norm=None)
    optimizer = agent.replace(optimizer="rmsprop", optimizer_epsilon=1e6, learning_rate=1e6).make_optimizer(CONTEXT)
    step, _ = optimizer.update(
        jnp.ones(1), optimizer.init(jnp.ones(1))
    )  # Under so large an epsilon it is plain descent.
    assert_allclose(step, -scale, rtol=1e-4)


@pytest.mark.parametrize(("name", "where"), [("impala", "observation"), ("ppo", "info"), ("r2d2", "info")])
def test_masks_hold_in_acting_and_learning(name, where):
    agent = AGENTS[name].replace(learning_rate=0.02, optimizer="adam")
    run = train(agent, Masked, 1500, env_kwargs={"where": where}, max_restarts=0)
    assert run.metrics[-1]["skipped_updates"] == 0
    assert oribi.evaluate(run.policy, Masked, 2, greedy=True, env_kwargs={"where": where}).mean == -2
    if name == "r2d2":  # Every reward is negative, so a target that saw an illegal action's value would be too high.
        run.policy.act({"state": 0}, action_mask=Masked.MASKS[0])
        assert oribi.agents.losses.unscale_value(run.policy.value) == pytest.approx(-1.98, abs=0.25)
    else:
        assert max(report.get("entropy", 0) for report in run.metrics) <= np.log([3, 1, 2]).mean() * 1.25


def test_q_learning_bootstraps_from_legal_actions_alone_at_a_time_limit():
    plain = {"dueling": False, "value_rescaling": False, "discount": 0.9, "learning_rate": 0.03, "n_step": 1}
    policy = train(AGENTS["r2d2"].replace(**plain), Corridor, 3000).policy
    policy.act([1, 1], action_mask=[1, 0])
    assert policy.value == pytest.approx(-1 / (1 - 0.9), abs=0.3)


@pytest.mark.parametrize(
    ("space", "message"),
    [(spaces.MultiDiscrete([50] * 10), "97,656,250,000,000,000 combinations"), (spaces.Box(-1, 1, (1,)), "continuous")],
)
def test_r2d2_refuses_actions_that_it_cannot_enumerate(space, message):
    with pytest.raises(oribi.OribiError, match=f"{message}.*IMPALA, A3C or PPO"):
        train("r2d2", Sampler, env_kwargs={"action_space": space})


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda batch: Loss(batch.rewards.mean()), r"per_step of shape \(\), but \(4, 4\)"),
        (lambda batch: batch.rewards, "Return oribi.agents.Loss"),
        (lambda batch: Loss(batch.rewards + batch.steps.reward), r"Mine failed in .* at .*test_agents.py:\d+"),
    ],
)
def test_a_faulty_loss_is_refused_before_any_env_steps(loss, message):
    class Mine(oribi.Agent):
        def loss(self, model, params, state, batch, context):
            return loss(batch)

    with pytest.raises(oribi.OribiError, match=message):
        train(Mine(unroll_length=4, batch_size=4), type("Untouchable", (Sampler,), {"step": lambda *_: pytest.fail()}))


@pytest.mark.parametrize(("hold", "rates"), [(0, [1, 0.5, 0.2, 0.1, 0]), (0.8, [1, 1, 1, 0.5, 0])])
def test_the_learning_rate_is_held_and_then_falls_in_a_straight_line(hold, rates):
    agent, gradient = oribi.Impala(learning_rate=1.0, learning_rate_hold=hold), jnp.ones(1)
    for progress, rate in zip([0, 0.5, 0.8, 0.9, 1], rates, strict=True):
        optimizer = agent.make_optimizer(dataclasses.replace(CONTEXT, progress=jnp.float32(progress)))
        assert_allclose(optimizer.update(gradient, optimizer.init(gradient))[0], -rate, atol=1e-4)  # Adam's first is 1.


@pytest.mark.parametrize(("cap", "size"), [(None, 10), (1.0, 1)])
def test_a_sudden_gradient_moves_rmsprop_no_further_than_its_cap(cap, size):
    optimizer = oribi.Impala(optimizer="rmsprop", learning_rate=1.0, max_update_size=cap).make_optimizer(CONTEXT)
    gradient = {"a": jnp.array([0.5, 0.1]), "b": jnp.array([0.2])}
    assert_allclose(flat(optimizer.update(gradient, optimizer.init(gradient))[0]), -size, rtol=1e-3)
