"""Many runs in one program are the runs that each would be alone."""

from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import oribi
from jax_envs import WALK
from oribi.experiments.cli.workers import sweep_worker
from oribi.experiments.sweeps.jobs import bundle
from oribi.experiments.sweeps.scheduler import run_all
from oribi.experiments.sweeps.sweep_file import read_sweep
from support import AGENTS, SMALL, flat, small_network, train
from toy_envs import Counter

AGENT = AGENTS["impala"].replace(optimizer_epsilon=1e-3)
SETTINGS = SMALL | {"network": small_network(), "devices": 2, "steps": 600, "report_every": 100}


@pytest.mark.parametrize("platform", ["cpu", pytest.param("accelerator", marks=pytest.mark.thorough)])
def test_each_is_an_ordinary_run_and_one_that_diverges_stops_no_other(platform, request, caplog):
    if platform == "accelerator":
        request.getfixturevalue(platform)
    agents = [
        AGENT.replace(learning_rate=rate, anneal_learning_rate=False) for rate in (1e-3, [(0, 1e-2), (600, 0)], 1e30)
    ]
    runs = oribi.train_seeds(agents, WALK, seeds=[5, 7], out="runs", **SETTINGS)
    assert [run.steps == 600 for run in runs] == [True] * 4 + [False] * 2
    assert "agent2/seed7 failed: 20 updates in a row were not finite" in caplog.text
    alone = train(agents[1], WALK, 600, seed=7, report_every=100)
    assert_allclose(flat(runs[3].policy.params), flat(alone.policy.params), atol=1e-5)
    assert_allclose(flat(oribi.load("runs/agent1/seed7").params), flat(alone.policy.params), atol=1e-5)
    assert runs[3].metrics[-1]["episodes"] == alone.metrics[-1]["episodes"] != runs[2].metrics[-1]["episodes"]
    assert train(agents[1], WALK, 700, seed=7, out="runs/agent1/seed7").metrics[:-1] == runs[3].metrics


def test_runs_that_are_at_different_steps_resume_together():
    with oribi.Trainer(AGENT, WALK, seed=1, out="runs/seed1", **SETTINGS | {"devices": 1}) as stopped:
        next(report for report in stopped if report["step"] > 200)
    finished = train(AGENT, WALK, 600, seed=2, out="runs/seed2", report_every=100)
    runs = oribi.train_seeds(AGENT, WALK, seeds=range(3), out="runs", **SETTINGS)
    assert [run.steps for run in runs] == [600] * 3 and runs[2].metrics == finished.metrics
    assert_allclose(flat(runs[2].policy.params), flat(finished.policy.params))
    assert_allclose(flat(runs[1].policy.params), flat(train(AGENT, WALK, 600, seed=1).policy.params), atol=1e-5)


@pytest.mark.parametrize(
    ("agent", "env", "settings", "words"),
    [
        (AGENT, Counter, {"seeds": [0, 1]}, "needs a JAX env"),
        ([AGENT, AGENT.replace(batch_size=2)], WALK, {"seeds": [0]}, "differ in batch_size"),
        (AGENT, WALK, {"seeds": 3}, "a list of seeds"),
        (AGENT, WALK, {"seeds": [1, 1]}, "given twice"),
        (AGENT, WALK, {"seeds": []}, "from 1 to 1,024"),
    ],
)
def test_what_cannot_share_a_program_is_refused(agent, env, settings, words):
    with pytest.raises(oribi.OribiError, match=words):
        oribi.train_seeds(agent, env, **SETTINGS | settings)


def test_a_sweep_trains_kindred_runs_in_one_program_and_names_the_one_that_fails(capsys):
    Path("sweep.toml").write_text(
        'agents = ["impala"]\nenvs = ["jax_envs:WALK"]\nseeds = [0, 1]\nsteps = 10_000\ndense = [8]\n'
        "[vary]\nlearning_rate = [1e-3, 1e30]\nunroll_length = [4, 8]\n"
    )
    _, jobs = read_sweep("sweep.toml")
    assert [len(together) for together in bundle(jobs)] == [4, 4]
    with pytest.raises(oribi.OribiError, match="2 of 4 runs failed"):
        run_all(bundle(jobs)[0], None, sweep_worker.__name__)
    assert [job.is_finished() for job in bundle(jobs)[0]] == [True, False] * 2
    assert capsys.readouterr().err.count("20 updates in a row were not finite") == 2
    assert "4 runs in one program" in (jobs[0].folder / "train.log").read_text()
