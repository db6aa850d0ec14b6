"""A user's loss that mixes unrolls, or cuts off a statistic that a setting needs, is refused at the start."""

import runpy

import jax
import jax.numpy as jnp
import pytest
from gymnasium import spaces

import oribi
from custom_agents import Everything, subclass
from oribi.agents import ActorCritic, Loss, Replay, losses
from oribi.envs.spaces import describe_spaces
from oribi.networks.built_model import BuiltModel
from oribi.networks.model import spaces_of
from oribi.runtime import checks
from support import ROOT, experiment, small_network
from toy_envs import UNIT, Sampler

thorough = pytest.mark.thorough


def model_for(agent, action=spaces.Discrete(3)):  # noqa: B008
    spec, network = describe_spaces(UNIT, action, {}), small_network()
    return BuiltModel(network, spec, agent.outputs(), agent.network_needs(spaces_of(spec), network), agent.own_parts)


def check(*agents):
    return checks.check_users_loss(agents, model_for(agents[0]), given=agents[0].model_fields_set)


def standardized(x):
    return (x - x.mean()) / (x.std() + 1e-8)


def plain(per_step, **methods):
    """An agent with no network in its loss, which compiles quickly."""
    return subclass(oribi.Agent, loss=lambda self, _, *arguments: per_step(*arguments[-2:]), **methods)(unroll_length=3)


def prioritized(*_):
    return Replay(capacity=100, min_size=0, period=1, ratio=1, burn_in=2, priority_exponent=1)


def last_three(batch, context):
    return Loss(batch.rewards[-3:])


MIXING = {
    "standardising": ("loss", plain(lambda batch, _: Loss(standardized(batch.rewards)))),
    "counting valid steps": ("loss", plain(lambda batch, _: Loss(batch.rewards / batch.valid.sum()))),
    "a neighbour": ("loss", plain(lambda batch, _: Loss(batch.rewards + 1e-3 * jnp.roll(batch.rewards, 1, 1)))),
    "after a warm-up": (
        "loss",
        plain(lambda batch, context: Loss(jnp.where(context.steps > 1e6, standardized(batch.rewards), 0))),
    ),
    "priorities": (
        "loss",
        plain(
            lambda batch, _: Loss(batch.rewards[2:], priorities=jax.nn.softmax(batch.rewards[-1])), replay=prioritized
        ),
    ),
    "prepared": ("prepare", plain(last_three, prepare=lambda *given: {"a": standardized(given[-1].rewards)})),
    "first": (
        "first_priorities",
        plain(last_three, replay=prioritized, first_priorities=lambda *given: jax.nn.softmax(given[-1].rewards[0])),
    ),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_method_that_mixes_unrolls_is_named(name):
    method, agent = MIXING[name]
    with pytest.raises(oribi.OribiError, match=rf"Mine\.{method} gives one unroll other results"):
        check(agent)


def test_a_term_is_checked_though_a_schedule_or_the_first_run_gives_it_no_weight():
    class Weighted(oribi.Agent):
        weight: float = 0.0

        def loss(self, model, params, state, batch, context):
            return Loss(self.weight * standardized(batch.rewards))

    for agents in ([Weighted(weight=[(0, 0), (100, 1)])], [Weighted(), Weighted(weight=-1)]):
        with pytest.raises(oribi.OribiError, match="gives one unroll other results"):
            check(*agents)


def test_noise_statistics_over_time_and_a_scalar_metric_pass_and_the_check_prints_nothing():
    def loss(batch, context):
        jax.debug.callback(seen.append, batch.rewards)
        noise = (
            jax.random.normal(context.key, batch.valid.shape) + jax.vmap(jax.random.normal)(context.unroll_keys)[None]
        )
        return Loss(noise * batch.rewards / batch.rewards.std(0, keepdims=True), {"spread": batch.rewards.std()})

    seen = []
    check(plain(loss))
    assert not seen


class Ported(ActorCritic):
    """Standardises advantages over the batch, or else as the refusal advises."""

    advised: bool

    def loss(self, model, params, state, batch, context):
        prediction, _ = model.unroll(params, batch.steps, batch.memory)
        policy, values = prediction[:-1].policy, prediction.value
        targets, advantages = losses.gae(values, batch.rewards, batch.discounts, valid=batch.valid)
        arrays = policy.log_prob(batch.actions), batch.extras["log_prob"], policy.entropy(), values[:-1], targets
        if not self.advised:
            return Loss(losses.ppo_loss(*arrays, standardized(advantages)).total)
        return self.summarize(losses.ppo_loss(*arrays, advantages, **self.loss_options(state)), values[:-1])


def test_the_advice_for_standardised_advantages_works():
    with pytest.raises(oribi.OribiError, match=r"loss_options\(state\).*summarize"):
        check(Ported(advised=False))
    check(Ported(advised=True))


def without_metrics(self, parent, *arguments):
    return Loss(parent.loss(*arguments).per_step)


def with_its_metrics(self, parent, *arguments):
    loss = parent.loss(*arguments)
    return Loss(loss.per_step, loss.metrics | {"mine": 1.0})


def keeping_the_first(self, parent, first, *_):
    return first


RAW, ASKED_FOR = {"normalize_advantages": False}, {"normalize_advantages": True}
CUT_OFF = [
    (oribi.A3C, {"loss": without_metrics}, ASKED_FOR, RAW),
    pytest.param(oribi.PPO, {"next_state": keeping_the_first}, ASKED_FOR, RAW, marks=thorough),
    (oribi.Impala, {"loss": lambda *given: Loss(given[-2].rewards)}, {"lean_steps": 9}, {"lean_steps": None}),
    pytest.param(
        oribi.Impala, {"next_state": keeping_the_first}, RAW | {"lean_steps": 9}, {"lean_steps": None}, marks=thorough
    ),
    pytest.param(oribi.Impala, {"next_params": keeping_the_first}, {"popart": True}, {"popart": False}, marks=thorough),
]


@pytest.mark.parametrize(("parent", "methods", "settings", "remedy"), CUT_OFF)
def test_a_setting_that_a_subclass_cuts_off_is_refused_until_it_is_switched_off(parent, methods, settings, remedy):
    agent, ((name, value),) = subclass(parent, **methods)(**settings), remedy.items()
    with pytest.raises(oribi.OribiError, match=f"set {name}={value}"):
        check(agent)
    check(agent.replace(**remedy))


def test_a_loss_that_drops_the_moments_trains_without_them_unless_they_are_asked_for(caplog):
    dropping = subclass(oribi.A3C, loss=without_metrics)
    assert check(dropping()) == RAW and "trains without normalize_advantages" in caplog.text

    class Asking(dropping):
        normalize_advantages: bool = True

    with pytest.raises(oribi.OribiError, match="normalize_advantages would have no effect"):
        check(Asking())


@thorough
def test_a_new_loss_with_its_parents_metrics_passes_under_every_variant():
    check(subclass(oribi.Impala, loss=with_its_metrics)(popart=True, lean_steps=9, replay_fraction=0.5))


def test_a_built_in_loss_is_not_checked_at_the_start(monkeypatch):
    checked = []
    monkeypatch.setattr(checks, "check_loss", lambda agent, model: checked.append(agent))
    own_loss, own_act = (subclass(oribi.PPO, **{name: keeping_the_first})() for name in ("loss", "act"))
    for agent in (oribi.Impala(), oribi.A3C(), oribi.PPO(), oribi.R2D2(), oribi.SAC(), own_act, own_loss):
        checks.check_users_loss([agent], None)
    assert checked == [own_loss]


@pytest.mark.parametrize(
    "agent",
    [
        oribi.Impala(popart=True, lean_steps=9, replay_fraction=0.5, clip=0.2),
        oribi.PPO(),
        oribi.R2D2(burn_in=2),
        oribi.SAC(critic_dense=(8,)),
        pytest.param(oribi.A3C(), marks=thorough),
        pytest.param(oribi.R2D2(quantiles=3), marks=thorough),
        pytest.param(Everything(), marks=thorough),
        pytest.param("rnd", marks=thorough),
    ],
    ids=lambda agent: type(agent).__name__,
)
def test_the_built_in_agents_and_the_examples_pass(agent):
    agent = runpy.run_path(f"{ROOT}/examples/rnd.py")["RND"]() if agent == "rnd" else agent
    model = model_for(agent, UNIT) if isinstance(agent, oribi.SAC) else model_for(agent)
    assert not checks.check_loss(agent.replace(unroll_length=3), model)


def test_a_run_whose_loss_drops_the_moments_records_that_it_trains_without_them():
    built = experiment(subclass(oribi.A3C, loss=without_metrics)(unroll_length=3), Sampler, initialize=False)
    assert built.record.agent["normalize_advantages"] is False
