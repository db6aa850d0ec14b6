"""The compiled loop equals actor threads, any number of devices equals one, and a resumed run an unbroken one."""

import csv
import functools
import shutil
import signal

import jax
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import oribi
from jax_envs import WALK, cue, walk
from oribi.envs.batched import env_seeds
from oribi.envs.jax.source import JaxSource
from oribi.envs.jax.stepping import env_keys
from oribi.runtime import act, loop
from oribi.runtime import actors as recipe
from oribi.runtime.compiled.rounds import act_by_env
from oribi.runtime.component import Stream, host_stream
from support import AGENTS, SMALL, flat, small_network, train

TIMES = ("seconds", "steps_per_second", "learner_wait", "actor_wait")
SLOW = pytest.mark.thorough
SIDES = spaces.Box(-1, 1, (1,))


def episodes(folder):
    with open(f"{folder}/episodes/host-0.csv") as file:
        return sorted(
            [float(row[name]) for name in ("step", "env", "length", "return")] for row in csv.DictReader(file)
        )


def untimed(run):
    return [{name: value for name, value in report.items() if name not in TIMES} for report in run.metrics]


def on_actor_threads(monkeypatch):
    """The same envs and the same keys, stepped one call at a time from an actor's thread."""
    monkeypatch.setattr(JaxSource, "jittable", False)
    monkeypatch.setattr(loop, "_compile_act", lambda *both: jax.jit(functools.partial(act_by_env, *both)))
    monkeypatch.setattr(
        recipe, "make_key", lambda *_: env_keys(env_seeds(range(4), *host_stream(0, Stream.ACTORS, 0, 0)))
    )
    monkeypatch.setattr(act, "make_key", lambda _: np.zeros((4, 2), np.uint32))


@pytest.mark.parametrize(
    ("agent", "lag", "memory"),
    [
        (AGENTS["impala"].replace(batch_size=3, entropy_weight=[(20, 0.3), (90, 0.0), (150, 0.1)]), 2, "gru"),
        pytest.param(AGENTS["a3c"].replace(batch_size=3), 1, "none", marks=SLOW),
        pytest.param(AGENTS["ppo"], 0, "gru", marks=SLOW),
    ],
)
def test_the_loop_makes_the_transitions_and_updates_of_actor_threads(agent, lag, memory, monkeypatch):
    agent, network = agent.replace(optimizer_epsilon=1e-3), small_network(memory=memory, previous_action=True)
    run = functools.partial(
        train, agent, walk(masked=True), 203, network, lag=lag, report_every=50, info_keys=["place"]
    )
    compiled = run(out="compiled")
    on_actor_threads(monkeypatch)
    threaded = run(out="threaded")
    assert_allclose(episodes("compiled"), episodes("threaded"), atol=1e-4)
    assert_allclose(flat(compiled.policy.params), flat(threaded.policy.params), atol=1e-5)
    for ours, theirs in zip(untimed(compiled), untimed(threaded), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3, rel=1e-3)
    assert min(total for *_, total in episodes("compiled")) > -100, "an illegal action was taken"


ON_DEVICES = {
    "ppo": AGENTS["ppo"].replace(batch_size=8),
    "r2d2": AGENTS["r2d2"].replace(burn_in=2, replay_capacity=96),
    "laser": AGENTS["impala"].replace(batch_size=8, replay_fraction=0.75, replay_capacity=96),
}


@pytest.mark.parametrize(
    ("name", "memory"),
    [
        ("r2d2", "none"),
        pytest.param("r2d2", "lstm", marks=SLOW),
        pytest.param("laser", "none", marks=SLOW),
        pytest.param("ppo", "attention", marks=SLOW),
    ],
)
def test_a_run_that_stops_and_goes_on_on_other_devices_is_one_that_never_stopped(name, memory):
    agent, network = ON_DEVICES[name].replace(optimizer_epsilon=1e-3), small_network(memory=memory, memory_size=8)
    settings = SMALL | {"steps": 400, "report_every": 50, "network": network}

    def run(out, until=400, **changes):
        with oribi.Trainer(agent, WALK, out=out, **settings | changes) as trainer:
            for report in trainer:
                if 100 <= report["step"] < 150:
                    trainer.set(learning_rate=[(100, 3e-3), (300, 1e-4)])
                if report["step"] >= until:
                    break
        return trainer

    run("resumed", until=200)
    shutil.copytree("resumed", "moved")
    unbroken, resumed, moved = run("unbroken"), run("resumed"), run("moved", devices=2)
    assert_array_equal(flat(resumed.policy.params), flat(unbroken.policy.params))
    assert untimed(resumed) == untimed(unbroken) and episodes("resumed") == episodes("unbroken")
    assert unbroken.metrics[-1]["updates"] > 10 and unbroken.metrics[-1]["skipped_updates"] == 0
    assert_allclose(flat(moved.policy.params), flat(unbroken.policy.params), atol=1e-4)


def test_seeds_side_by_side_under_vmap_are_the_runs_that_each_would_be_alone(request):
    agents = [AGENTS["impala"].replace(optimizer_epsilon=1e-3, learning_rate=rate) for rate in (1e-3, 1e-2)]
    alone = [train(agents[0], WALK, 200, seed=5), train(agents[1], WALK, 200, seed=7)]
    request.getfixturevalue("accelerator")  # A CPU would take a device's runs one after another.
    together = oribi.train_seeds(agents, WALK, seeds=[5, 7], steps=200, network=small_network(), **SMALL)
    for ours, theirs in zip(together[::3], alone, strict=True):
        assert_allclose(flat(ours.policy.params), flat(theirs.policy.params), atol=1e-5)
        assert ours.metrics[-1]["episodes"] == theirs.metrics[-1]["episodes"] and ours.steps == 200


@SLOW
@pytest.mark.parametrize(
    "agent",
    [
        oribi.Impala(unroll_length=8, batch_size=16, learning_rate=0.01),
        oribi.R2D2(unroll_length=8, batch_size=8, replay_min_size=200, learning_rate=5e-3, target_period=20, n_step=3),
    ],
    ids=["impala", "r2d2"],
)
def test_a_cue_is_remembered(agent):
    run = train(agent, cue(), 20_000, small_network(memory="gru", dense=(16,)), num_envs=16)
    assert oribi.evaluate(run.policy, cue(), episodes=40, greedy=True).mean == 1


def matching(action_space):
    """Episodes of one step, which pay for an action on the side that the observation shows."""

    def reset(key):
        side = jax.random.rademacher(key, (1,), float)
        return side, side

    def step(key, side, action):
        chosen = 2 * action - 1 if isinstance(action_space, spaces.Discrete) else action[0]
        return side, side, side[0] * chosen, True

    return oribi.JaxEnv(reset, step, SIDES, action_space)


FROM_REPLAY = {"unroll_length": 4, "batch_size": 8, "replay_min_size": 200, "replay_ratio": 4, "learning_rate": 0.02}


@pytest.mark.parametrize(
    ("agent", "action_space"),
    [
        (oribi.PPO(unroll_length=4, batch_size=16, epochs=2, minibatches=2, learning_rate=0.02), spaces.Discrete(2)),
        (oribi.A3C(unroll_length=4, batch_size=16, learning_rate=0.02), spaces.Discrete(2)),
        (oribi.R2D2(n_step=1, **FROM_REPLAY), spaces.Discrete(2)),
        (oribi.SAC(n_step=1, critic_dense=[16], layer_norm=False, **FROM_REPLAY), SIDES),
    ],
    ids=["ppo", "a3c", "r2d2", "sac"],
)
def test_an_agent_learns_to_match_its_observation(agent, action_space):
    run = train(agent, matching(action_space), 3_000, num_envs=16, report_every=500)
    assert run.metrics[-1]["episode_return"] > 0.7  # Any policy that ignores its observation averages 0.


@SLOW
def test_sac_learns_to_walk_up():
    agent = oribi.SAC(batch_size=16, critic_dense=[16], replay_min_size=200, replay_ratio=16, learning_rate=0.01)
    run = train(agent, walk(SIDES), 4_000, oribi.Network(dense=[16]))
    assert run.policy.act(np.array([-1.0, 1, 0]), greedy=True) > 0.3


def test_a_nan_names_its_env_and_step_and_spoils_nothing(monkeypatch):
    env = walk(poison=lambda state: (state["start"] > 1.5) & (state["time"] == 2))
    with pytest.raises(oribi.OribiError, match=r"\(env \d, step \d+\): observation is not finite") as compiled:
        train("impala", env, 10**6, out="run", devices=2)
    assert np.isfinite(flat(oribi.load("run").params)).all()
    on_actor_threads(monkeypatch)
    with pytest.raises(oribi.OribiError) as threaded:
        train("impala", env, 10**6)
    assert str(threaded.value) == str(compiled.value)


def test_a_signal_ends_an_endless_run_between_two_calls():
    settings = SMALL | {"steps": 1e15, "out": "run", "network": small_network()}
    with pytest.raises(SystemExit), oribi.Trainer(AGENTS["impala"], WALK, **settings) as trainer:
        record = trainer._loop.record
        trainer._loop.record = lambda *log: (
            record(*log) or (trainer.steps > 5000 and signal.raise_signal(signal.SIGTERM))
        )
        list(trainer)
    assert oribi.load("run") and trainer.metrics[-1]["step"] == trainer.steps > 5000


@SLOW
def test_a_policy_acts_in_the_twin_of_its_env():
    pytest.importorskip("gymnax")
    for trained_on, twin in (("gymnax", "envpool"), ("envpool", "gymnax")):
        run = oribi.train(oribi.Impala(), "CartPole-v1", backend=trained_on, steps=60_000, quiet=True, devices=1)
        assert oribi.evaluate(run.policy, "CartPole-v1", backend=twin).mean > 150
