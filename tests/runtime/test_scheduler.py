"""Schedules, and changes to a run as it trains."""

import contextlib
import dataclasses
import functools
import json
from pathlib import Path

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pydantic
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from jax_envs import WALK
from oribi.experiments import cli
from oribi.experiments.storage.run_folder import add_settings
from oribi.runtime.hyperparameters import with_values
from support import AGENTS, SMALL, experiment, flat, small_network, train
from toy_envs import UNIT, Sampler


def trainer(agent=AGENTS["impala"], env=Sampler, **settings):
    return oribi.Trainer(agent, env, network=small_network(), **SMALL | {"steps": 160, "report_every": 32} | settings)


@contextlib.contextmanager
def counting_compilations():
    events = []

    def note(event, *_, **__):
        events.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield events
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.mark.parametrize("form", [[(0, 0.5), (1e3, 0)], "0:0.5,1e3:0", "[[0, 0.5], [1000, 0]]", "0:0.5 1_000:0"])
def test_a_schedule_is_the_same_however_it_is_written(form):
    schedule = oribi.Impala(entropy_weight=form).entropy_weight
    assert schedule == ((0, 0.5), (1000, 0.0)) and [schedule.at(step) for step in (0, 250, 5000)] == [0.5, 0.375, 0]


@pytest.mark.parametrize(
    "settings",
    [
        *({"discount": form} for form in ([], [0.9, 0.8], [(0, 0.9), (9, 1.1)], [(9, 0.9), (9, 0.8)], "0:0.9:1")),
        *({"discount": [(step, 0.9)]} for step in (-1, 0.5, np.inf, True)),
        {"max_gradient_norm": [(0, 1), (9, None)]},
        {"batch_size": [(0, 4), (9, 8)]},
    ],
    ids=str,
)
def test_a_bad_schedule_is_refused_by_name(settings):
    with pytest.raises(oribi.OribiError, match=f"{next(iter(settings))}=.* is not valid"):
        oribi.Impala(**settings)


class Showing(oribi.Impala):
    knob: float = 1.0
    branch: float = 1.0

    def act(self, prediction, context):
        action, extras = super().act(prediction, context)
        return action, extras | {"knob": jnp.full(len(action), self.knob)}

    def loss(self, model, params, state, batch, context):
        loss = super().loss(model, params, state, batch, context)
        weight = 2.0 if self.branch > 0 else 1.0
        shown = {"in_loss": self.knob, "in_act": batch.extras["knob"]}
        return oribi.agents.Loss(weight * loss.per_step, loss.metrics | shown)


def test_actor_and_learner_follow_a_schedule_and_set_and_only_a_new_float_compiles():
    with trainer(Showing(unroll_length=4, batch_size=4, knob=[(0, 0), (160, 160)]), report_every=1, lag=0) as run:
        reports = iter(run)
        first = next(reports)
        with counting_compilations() as compilations:
            second = next(reports)
            run.set(knob=-3)
            next(reports)
        run.set(learning_rate=0)  # A user's class had it as a Python number so far.
        params, *_, last = run.policy.params, *reports
        assert_allclose([second["in_loss"], second["in_act"], first["setting/knob"]], first["step"], rtol=1e-6)
        assert_allclose([last["in_loss"], last["in_act"], last["setting/learning_rate"]], [-3, -3, 0], rtol=1e-6)
        assert not compilations
        assert_array_equal(flat(run.policy.params["weights"]), flat(params["weights"]))
        with counting_compilations() as compilations:
            jax.jit(lambda x: x + 1)(1)
        assert compilations
        for change, cause in [
            ({"branch": 0.0}, "needs it as a Python number"),
            ({"knob": 1, "batch_size": 8}, "only float settings"),
            ({"max_gradient_norm": None}, "on or off"),
            ({"discount": 2}, "less than or equal to 1"),
            ({"knobb": 1}, "Did you mean 'knob'"),
        ]:
            with pytest.raises(oribi.OribiError, match=cause):
                run.set(**change)
        assert run._loop.scheduler.agent.knob == -3


class Knobs(oribi.Agent):
    """Its loss has no network, so it compiles quickly."""

    knob: float = 1.0
    branch: float = 1.0

    def act(self, prediction, context):
        return prediction.policy.sample(context.key), {"knob": jnp.full(len(prediction.value), self.knob)}

    def learned_value(self, prediction, action):
        return jnp.full(len(action), self.knob)

    def loss(self, model, params, state, batch, context):
        shown = {"in_loss": self.knob, "in_act": batch.extras["knob"], "branch": 1.0 if self.branch else 0.0}
        return oribi.agents.Loss(0 * batch.rewards, shown)


def test_a_users_float_is_traced_once_it_is_set_in_the_compiled_loop_and_its_policy_and_after_a_resume():
    agent, settings = Knobs(unroll_length=4, batch_size=4), {"env": WALK, "out": "run", "report_every": 1}
    with trainer(agent, **settings) as run:
        assert next(iter(run))["in_loss"] == 1 and run._loop.scheduler.traced == ()
        with pytest.raises(oribi.OribiError, match=r"branch cannot change .* Python number"):
            run.set(knob=2, branch=0)
        assert run._loop.scheduler.traced == ()
        run.set(knob=3)
        changed, policy = next(iter(run)), run.policy
    with trainer(agent, **settings) as run:
        resumed = next(iter(run))
    assert [(each["in_loss"], each["in_act"], each["branch"]) for each in (changed, resumed)] == [(3, 1, 1), (3, 3, 1)]
    policy.act(np.zeros(3))
    assert policy.value == 3


def test_on_several_gpus_a_users_floats_are_traced_from_the_start_so_that_set_compiles_nothing(accelerator):
    def traced(devices):
        agent = Knobs(unroll_length=4, batch_size=4)
        return experiment(agent, Sampler, initialize=False, devices=devices).loop.scheduler.traced

    assert traced(1) == ()
    assert {"knob", "learning_rate"} <= set(several := traced(2)) and "branch" not in several


def test_a_schedule_is_refused_for_a_float_in_an_if_and_for_the_compiled_loops_share_of_replay():
    with pytest.raises(oribi.OribiError, match=r"branch cannot change .* Python number"):
        experiment(Knobs(branch=[(0, 1), (9, 0)]), Sampler, initialize=False)
    with pytest.raises(oribi.OribiError, match=r"replay_fraction cannot change .* sizes of its replay"):
        experiment(AGENTS["impala"].replace(replay_fraction=[(0, 0.5), (9, 0.75)]), WALK, initialize=False)


def test_a_level_schedule_learns_what_its_number_does_and_the_replays_settings_follow_one_too():
    agent = AGENTS["r2d2"].replace(anneal_learning_rate=False)
    level = agent.replace(learning_rate=[(0, 1e-3)], discount=[(0, 0.99), (50, 0.99)])
    assert_allclose(*(flat(train(each, Sampler).policy.params) for each in (agent, level)))
    stopping = train(agent.replace(replay_ratio=[(60, 4), (61, 1e-6)]), Sampler, 150).metrics
    assert len({report["updates"] for report in stopping if report["step"] > 80}) == 1 < stopping[-1]["updates"]


class Reading(oribi.Impala):
    """Each float is read in the place that it is named after."""

    in_loss: float = 1.0
    in_cached_property: float = 1.0
    in_evaluation: float = 1.0
    in_own_parts: float = 1.0
    in_network_needs: float = 1.0
    in_initial_state: float = 1.0
    in_validator: float = 1.0
    nowhere: float = 1.0
    derived: float = 0.0

    @pydantic.model_validator(mode="before")
    @classmethod
    def _derive(cls, settings):
        return {"derived": 2 * settings.get("in_validator", 1.0)} | settings

    @functools.cached_property
    def doubled(self):
        return 2 * self.in_cached_property

    def network_needs(self, spaces, network):
        return oribi.agents.Needs(further_outputs={"extra": round(self.in_network_needs)})

    def own_parts(self, model):
        return {"weight": self.in_own_parts}

    def initial_state(self, params):
        return super().initial_state(params) | {"start": jnp.float32(self.in_initial_state)}

    def next_state(self, state, params, metrics, updates):
        return super().next_state(state, params, metrics, updates) | {"start": state["start"]}

    def learned_value(self, prediction, action):
        return self.in_evaluation * prediction.value

    def loss(self, model, params, state, batch, context):
        loss = super().loss(model, params, state, batch, context)
        weight = self.in_loss * self.in_own_parts * self.doubled * self.derived
        return dataclasses.replace(loss, per_step=weight * loss.per_step)


def test_a_float_can_change_only_if_the_traced_step_alone_reads_it():
    agent = Reading(unroll_length=4, batch_size=4)
    scheduler = experiment(agent, Sampler, initialize=False).loop.scheduler
    scheduler.check_effect(["in_loss", "in_cached_property", "in_evaluation", "derived", "learning_rate", "discount"])
    for name, cause in {
        "in_own_parts": "own_parts reads it",
        "in_network_needs": "network_needs reads it",
        "in_initial_state": "initial_state reads it",
        "in_validator": "derives another value",
        "nowhere": "nothing in this run reads it",
        "trust_region": "nothing in this run reads it",
    }.items():
        with pytest.raises(oribi.OribiError, match=f"{name} cannot change .*{cause}"):
            scheduler.check_effect([name])
    assert agent.doubled == 2 and with_values(agent, {"in_cached_property": 5}).doubled == 10


SMALL_SAC = oribi.SAC(critic_dense=(4,), unroll_length=4, batch_size=4, replay_ratio=4, replay_capacity=400)


@pytest.mark.thorough
def test_a_first_value_is_neither_scheduled_nor_set_but_a_run_that_once_set_it_resumes():
    settings = {"env_kwargs": {"action_space": UNIT}, "out": "run"}
    with pytest.raises(oribi.OribiError, match="initial_temperature cannot change"):
        trainer(SMALL_SAC.replace(initial_temperature=[(0, 1), (9, 2)]), **settings)
    with trainer(SMALL_SAC, **settings) as run:
        next(iter(run))
        with pytest.raises(oribi.OribiError, match="initial_temperature cannot change"):
            run.set(learning_rate=0.5, initial_temperature=5)
        run.set(target_entropy=0, replay_ratio=2, target_rate=0.5)
    add_settings(Path("run"), 0, {"initial_temperature": 5})
    with trainer(SMALL_SAC, **settings) as run:
        assert "setting/learning_rate" not in list(run)[-1]


@pytest.mark.parametrize("value", [lambda progress: 0.1, {0: 0.1}, True])
def test_what_is_neither_a_number_nor_a_schedule_is_told_how_to_write_one(value):
    with pytest.raises(oribi.OribiError, match=r"a schedule is a list of \(step, value\) pairs"):
        oribi.PPO(learning_rate=value)


class Levels(Sampler):
    level = 0

    def set_level(self, level, *, bonus=0):
        self.level = level + bonus
        return self.level

    def step(self, action):
        return *super().step(action)[:4], {"level": self.level}


def test_changes_calls_and_logged_numbers_are_stored_and_survive_a_resume():
    def wrapped():
        return gym.wrappers.TimeLimit(Levels(), 99)

    settings = {"out": "run", "info_keys": ["level"], "actors": 2, "lag": 0}
    with trainer(env=wrapped, **settings) as run:
        run.log(early=1)
        first = next(iter(run))
        run.set(entropy_weight=0.5)
        assert run.call_envs("set_level", 1) == [1] * 4 and run.call_envs("set_level", np.int64(2), bonus=1) == [3] * 4
        run.log(score=jnp.float32(7), lost=np.nan)
        run.log(score=8)
        run.save()
        assert oribi.load("run", checkpoint=first["step"])
        for refused, cause in [({"step": 1}, "already have"), ({"entropy": 1}, "already"), ({"a": [1, 2]}, "single")]:
            with pytest.raises(oribi.OribiError, match=cause):
                run.log(**refused)
        with pytest.raises(oribi.OribiError, match="set_levle"):
            run.call_envs("set_levle")
    with trainer(env=wrapped, **settings) as run:
        later = list(run)
    assert {(report["setting/entropy_weight"], report["info/level"]) for report in later} == {(0.5, 3)}
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert lines == run.metrics and (lines[0]["early"], lines[0]["score"], "lost" in lines[0]) == (1, 8, False)
    assert oribi.report("run")["scores"][0]["method"] == "IMPALA (steered: entropy_weight set_level())"


def test_schedules_come_from_flags_and_files_and_resume_and_a_scheduled_rate_is_not_annealed_again():
    Path("run.toml").write_text("entropy_weight = [[0, 0.5], [1e2, 0]]\ndense = [8]\nseparate_value = false")
    common = "train impala --env toy_envs:Sampler --workers 0 --devices 1 --out run --quiet"
    first = "--config run.toml --learning-rate 0:1e-3,200:0 --num-envs 4 --batch-size 4 --unroll-length 4 --steps 50"
    assert cli.run(f"{common} {first}".split()) == cli.run(f"{common} --steps 100".split()) == 0
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["setting/learning_rate"], last["setting/entropy_weight"]) == (5e-4, 0)
    assert not json.loads(Path("run/settings.json").read_text())["agent"]["anneal_learning_rate"]
    assert oribi.report("run")["scores"][0]["method"] == "IMPALA (extended from 50 steps)"
