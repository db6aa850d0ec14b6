"""Each reported metric is what its name says, by definitions that are written out here in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import oribi
from oribi.agents import Loss
from oribi.runtime.learn import LearnerState, WholeBatch
from support import collect_batch, experiment, learner_state
from toy_envs import Sampler

STILL = {"learning_rate": 0.0, "normalize_rewards": False, "discount": 0.9, "unroll_length": 6, "batch_size": 5}
NETWORK = oribi.Network(dense=(8,), separate_value=False, normalize_observations=False, memory="none")
ONE_PASS = {"epochs": 1, "minibatches": 1, "trace_decay": 1.0, "value_weight": 0.5, "entropy_weight": 0.1}


def report(built, *batches, weights=1.0, steps=0):
    learner, hparams = built.loop.learner, built.loop.scheduler.hparams._replace(steps=np.float32(steps))
    for batch in batches:
        learner.learn(WholeBatch(batch, weights), hparams)
    return learner.take_metrics(built.layout.hosts)


def assert_reports(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=2e-4, abs=1e-6)


def predict(built, batch):
    return jax.jit(built.model.unroll)(learner_state(built)["params"], batch.steps, batch.memory)[0]


def of_the_action(x, batch):
    return np.take_along_axis(x, batch.steps.previous_action[1:].astype(int), -1)[..., 0]


def from_a_stale_actor(batch, logits):
    """The batch as if other logits had chosen its actions, and the log probabilities under those."""
    stale = (logits + np.random.default_rng(0).normal(0, 1, logits.shape)).astype(np.float32)
    extras = {"log_prob": of_the_action(log_softmax(stale, -1), batch), "outputs": stale}
    return batch._replace(extras={name: extras[name] for name in batch.extras}), log_softmax(stale, -1)


def vtrace(values, batch, ratios, trained):
    """Targets and advantages with both caps and lambda at 1, at which the advantage is the target less the value."""
    discounts, targets = 0.9 * ~batch.steps.terminated[1:], np.array(values, np.float64)
    for t in reversed(range(len(ratios))):
        advantage = np.minimum(1, ratios[t]) * (batch.steps.reward[t + 1] + discounts[t] * targets[t + 1] - values[t])
        targets[t] += np.where(trained[t], advantage, 0)
    return targets[:-1], targets[:-1] - values[:-1]


@pytest.mark.parametrize(
    "variant", ["laser with popart", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("laser", "plain"))]
)
def test_impalas_metrics_on_stale_data_with_resets_and_padding(variant):
    laser, popart = "laser" in variant, "popart" in variant
    variants = {"popart": popart} | ({"replay_fraction": 0.6, "trust_region": 0.05} if laser else {})
    agent = oribi.Impala(**STILL, **ONE_PASS, **variants, clip=0.2, normalize_advantages=True)
    built = experiment(agent, Sampler, NETWORK, devices=2)
    batch, mean, deviation = collect_batch(built, 5), 0.0, 1.0
    prediction = predict(built, batch)
    values, policy = np.asarray(prediction.value), log_softmax(prediction.outputs[:-1], -1)
    if popart:  # Its value's layer starts at zero, so each value is the task's mean.
        state, mean, deviation = learner_state(built), 2.0, 4.0
        moments = {"updates": 1000.0, "mean": mean, "deviation": deviation}
        state["params"]["parts"]["task_moments"] = {name: np.float32([x]) for name, x in moments.items()}
        built.loop.learner._adopt(LearnerState(**state))
        values = np.full(values.shape, mean)
    batch, actor = from_a_stale_actor(batch, policy)
    implied = log_softmax(np.minimum(policy, actor), -1)
    valid = batch.valid
    trained = valid & ((np.exp(policy) * (policy - implied)).sum(-1) < (0.05 if laser else np.inf))
    assert not valid.all() and (0.2 < trained.sum() / valid.sum() < 0.8 or not laser)

    ratios = np.exp(of_the_action(policy - actor, batch))
    targets, errors = vtrace(values, batch, ratios, trained)
    advantages, entropy = errors / deviation, -(np.exp(policy) * policy).sum(-1)
    removed = np.where(advantages > 0, ratios > 1.2, ratios < 0.8) & trained
    policy_loss, value_loss = -of_the_action(policy, batch) * advantages * ~removed, 0.5 * advantages**2
    over_trained = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
    over_trained |= {"advantage": advantages, "advantage_square": advantages**2}
    over_trained |= {"loss": policy_loss + 0.5 * value_loss - 0.1 * entropy}
    over_valid = {"importance_ratio": ratios, "importance_ratio_deviation": abs(ratios - 1)}
    over_valid |= {"kl": ratios - 1 - np.log(ratios), "rho_clip_fraction": ratios > 1}
    over_valid |= {"clip_fraction": abs(ratios - 1) > 0.2, "clip_removed_fraction": removed}
    expected = {name: x[trained].mean() for name, x in over_trained.items()}
    expected |= {name: x[valid].mean() for name, x in (over_valid | ({"trusted": trained} if laser else {})).items()}
    expected["reward_rms"] = np.sqrt((batch.steps.reward[1:][valid] ** 2).mean())
    expected["value_rms"] = np.sqrt((targets[trained] ** 2).mean())
    expected["explained_variance"] = 1 - errors[trained].var() / targets[trained].var()
    assert 0 < expected["clip_removed_fraction"] < expected["clip_fraction"]
    assert_reports(report(built, batch), expected)

    state = learner_state(built)
    assert_reports(state["agent"], {name: expected[name] for name in ("advantage", "advantage_square")})
    if popart:
        moved = 0.99 * mean + 0.01 * targets[trained].mean()
        assert state["params"]["parts"]["task_moments"]["mean"] == pytest.approx([moved], rel=1e-5)
    if laser:  # With no trusted step there is no loss to report, and the moments stay.
        far = batch._replace(extras=batch.extras | {"outputs": np.broadcast_to(np.float32([99, 0, 0]), actor.shape)})
        found = report(built, far)
        assert found["trusted"] == 0 and not found.keys() & {*over_trained, "value_rms", "explained_variance"}
        assert learner_state(built)["agent"] == state["agent"]


def test_ppos_metrics_are_means_over_the_steps_of_all_epochs_and_unequal_minibatches():
    agent = oribi.PPO(**STILL, **ONE_PASS | {"epochs": 3, "minibatches": 2}, normalize_advantages=False)
    built = experiment(agent, Sampler, NETWORK)
    batch = collect_batch(built, 5)
    prediction = predict(built, batch)
    policy, valid = log_softmax(prediction.outputs[:-1], -1), batch.valid
    batch, actor = from_a_stale_actor(batch, policy)
    ratios = np.exp(of_the_action(policy - actor, batch))
    targets, advantages = (x[valid] for x in vtrace(np.asarray(prediction.value), batch, ratios, valid))
    expected = {"policy_loss": -advantages.mean(), "value_loss": 0.5 * (advantages**2).mean(), "updates": 6}
    expected |= {"kl": (ratios - 1 - np.log(ratios))[valid].mean(), "importance_ratio": 1, "clip_fraction": 0}
    assert_reports(report(built, batch), expected | {"explained_variance": 1 - advantages.var() / targets.var()})


def test_r2d2s_metrics_leave_out_the_burn_in_and_only_its_loss_has_importance_weights():
    agent = oribi.R2D2(**STILL, burn_in=2, n_step=1, value_rescaling=True, replay_capacity=400)
    built = experiment(agent, Sampler, NETWORK)
    batch, weights = collect_batch(built, 5), np.float32([4, 2, 1, 1, 3])
    q, grid = np.asarray(predict(built, batch).q_values), np.linspace(-50, 50, 200_001)
    rescaled = np.sign(grid) * (np.sqrt(abs(grid) + 1) - 1) + 1e-3 * grid
    returns = batch.steps.reward[1:] + 0.9 * ~batch.steps.terminated[1:] * np.interp(q[1:].max(-1), rescaled, grid)
    taken, trained = of_the_action(q[:-1], batch), batch.valid & (np.arange(8) >= 2)[:, None]
    errors = np.interp(returns, grid, rescaled) - taken
    means = {"q_value": taken, "td_error": abs(errors), "loss": 0.5 * errors**2 * weights[None] / 4}
    squares = {"reward_rms": batch.steps.reward[1:] ** 2, "value_rms": returns**2}
    expected = {name: x[trained].mean() for name, x in means.items()}
    expected |= {name: np.sqrt(x[trained].mean()) for name, x in squares.items()}
    assert_reports(report(built, batch, weights=weights), expected)


def test_while_the_policy_leans_its_loss_is_the_divergence_from_the_lean():
    built = experiment(oribi.Impala(**STILL, **ONE_PASS, lean_steps=100), Sampler, NETWORK)
    batch = collect_batch(built, 5)
    barren = batch._replace(steps=batch.steps._replace(reward=0 * batch.steps.reward))
    policy, favouring = log_softmax(predict(built, batch).outputs[:-1], -1), log_softmax([0.0, 3.0, 0.0])
    divergence = (np.exp(favouring) * (favouring - policy)).sum(-1)[batch.valid].mean()
    found = report(built, barren, steps=250)
    assert_reports(found, {"policy_loss": divergence, "loss": divergence + 0.5 * found["value_loss"], "rewarded": 0})
    assert report(built, batch, steps=250)["rewarded"] == 1
    found = report(built, barren, steps=250)
    assert_reports(found, {"loss": found["policy_loss"] + 0.5 * found["value_loss"] - 0.1 * found["entropy"]})


class Echo(oribi.Agent):
    """Its loss is the reward, and its private metrics have names that the learner might want too."""

    def loss(self, model, params, state, batch, context):
        metrics = dict.fromkeys(state, 7.0)
        return Loss(batch.rewards, metrics, values=0.5 * batch.rewards, targets=batch.rewards)

    def initial_state(self, params):
        return dict.fromkeys(("_count", "_finite", "_target", "_error", "_reward_square"), jnp.zeros(()))

    def next_state(self, state, params, metrics, updates):
        return {name: metrics[name] for name in state}


def test_a_skipped_update_counts_toward_no_mean_and_constant_targets_explain_no_variance():
    built = experiment(Echo(**STILL), Sampler, NETWORK)
    batch = collect_batch(built, 5)

    def paying(rewards):
        return batch._replace(steps=batch.steps._replace(reward=np.float32(rewards + 0 * batch.steps.reward)))

    found = report(built, batch, paying(np.nan), paying(3))
    rewards = np.concatenate([batch.steps.reward[1:][batch.valid], np.full(batch.valid.sum(), 3)])
    assert_reports(found, {"loss": rewards.mean(), "explained_variance": 0.75, "updates": 3, "skipped_updates": 1})
    assert set(map(float, learner_state(built)["agent"].values())) == {7}
    assert not any("explained_variance" in report(built, paying(reward)) for reward in (0.1, 0.3, 0.7, 123.456))
