"""Runs on a JAX env that go to one process."""

from pathlib import Path

import pytest

from oribi.errors import RunFailed
from oribi.experiments import trainer as together
from oribi.experiments.cli import worker as sweep_worker
from oribi.experiments.cli.train import read_run
from oribi.experiments.jobs import Job, bundle, run_all
from oribi.experiments.storage.run_folder import RunFolder
from oribi.experiments.sweep import read_sweep

FILE = 'agents = ["impala"]\nenvs = ["jax_envs:WALK"]\nseeds = [0, 1]\nsteps = 10_000\n'


def jobs_of(text):
    Path("sweep.toml").write_text(text)
    return read_sweep("sweep.toml")[1]


def test_the_runs_of_a_bundle_have_one_env_one_network_and_the_same_run_settings():
    varied = "learning_rate = [1e-3, 1e-2]\ndense = [[8], [4]]\nnum_envs = [4, 8]\nlag = [0, 1]"
    bundles = bundle(jobs_of(f"{FILE}[vary]\n{varied}"))
    assert [len(jobs) for jobs in bundles] == [4] * 8
    for jobs in bundles:
        runs = [read_run("train", job.words) for job in jobs]
        assert len({(env, repr(network), repr(run.replace(seed=0))) for env, (_, network, run) in runs}) == 1
    assert (
        len(bundle(jobs_of(FILE + "jit = false")))
        == len(bundle(jobs_of(FILE.replace("jax_envs:WALK", "CartPole-v1"))))
        == 2
    )


def test_each_run_gets_its_own_settings_and_one_that_fails_is_named(capsys):
    jobs = jobs_of(f"{FILE}dense = [8]\nunroll_length = 4\n[vary]\nlearning_rate = [1e-3, 1e30]")
    with pytest.raises(RunFailed, match="2 of 4 runs failed"):
        run_all(jobs, None)
    assert [job.is_finished() for job in jobs] == [True, False] * 2
    assert capsys.readouterr().err.count("20 updates in a row were not finite") == 2
    assert "4 runs in one program" in (jobs[0].folder / "train.log").read_text()
    records = [RunFolder(job.folder).read() for job in jobs]
    expected = [(seed, rate) for seed in (0, 1) for rate in (1e-3, 1e30)]
    assert [(record.run["seed"], record.agent["learning_rate"]) for record in records] == expected


@pytest.mark.parametrize("fails_together", [True, False])
def test_an_error_of_any_kind_in_one_run_costs_no_other(monkeypatch, fails_together):
    def finish(job):
        if job.settings["seed"] == "0":
            raise ZeroDivisionError("in the env")
        finished.append(job)

    jobs, finished = jobs_of(FILE), []
    monkeypatch.setattr(together, "train_together", lambda *_: 1 / 0 if fails_together else [(None, None)] * 2)
    monkeypatch.setattr(*((sweep_worker, "train") if fails_together else (Job, "mark_finished")), finish)
    sweep_worker.train_bundle(jobs)
    assert finished == jobs[1:] and "ZeroDivisionError: in the env" in (jobs[0].folder / "train.log").read_text()
