"""A sweep that meets runs in its folder: after an edit to its file, after damage, and from a stranger."""

import json
import os
import shutil
from pathlib import Path

import pytest

from oribi.errors import RunFailed
from oribi.experiments import cli
from oribi.experiments.cli import sweep
from oribi.experiments.cli import worker as sweep_worker
from oribi.experiments.jobs import append_to_log
from oribi.experiments.storage.run_folder import read_reports
from oribi.experiments.sweep import read_sweep

FILE = """\
agents = "impala"
envs = "toy_envs:Counter"
seeds = [0]
steps = 40
num_envs = 4
unroll_length = 4
batch_size = 4
epochs = 1
minibatches = 1
dense = [8]
devices = 1
workers = 0
discount = 0.5
max_gradient_norm = "none"
entropy_weight = [[0, 0.02], [40, 0]]
normalize_rewards = false
env_kwargs = { limit = 5, index = 1 }
keep_checkpoints = 3
"""


def job_of(text):
    Path("grid.toml").write_text(text)
    return read_sweep("grid.toml")[1][0]


@pytest.fixture(scope="module")
def trained():
    return []


@pytest.fixture
def job(trained, tmp_path_factory):
    """A finished job. It trains once, and later tests get a copy."""
    job = job_of(FILE)
    if not trained:
        sweep_worker.train(job)
        trained.append(shutil.copytree("runs", tmp_path_factory.mktemp("trained") / "runs"))
    shutil.copytree(trained[0], "runs", dirs_exist_ok=True)
    return job


@pytest.fixture
def started(monkeypatch):
    """The jobs that the command would train."""
    found = []
    monkeypatch.setattr(sweep, "run_all", lambda jobs, _: found.extend(job for job in jobs if not job.is_finished()))
    monkeypatch.setattr(sweep, "run_one", lambda job: found.append(job))
    return found


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("discount = 0.5", "", "discount: 0.5 there, left out here"),
        ("discount = 0.5", "discount = 0.6", "discount: 0.5 there, 0.6 here"),
        ("keep_checkpoints = 3", "", "keep_checkpoints: 3 there, left out here"),
        (", index = 1", "", 'env_kwargs: {"index":1,"limit":5} there, {"limit":5} here'),
        ("steps = 40", "steps = 39", "steps: 40 there, 39 here"),
        ("steps = 40", "steps = 40\nevaluate_every = 20", "evaluate_every: none there, 20 here"),
        ("steps = 40", 'steps = 40\ninit_from = "other"', "init_from: none there, other here"),
    ],
)
def test_an_edit_that_cannot_reach_a_stored_run_is_refused_before_new_seeds_train(job, started, capsys, old, new, line):
    job_of(FILE.replace(old, new).replace("seeds = [0]", "seeds = [0, 1]"))
    assert cli.run(["sweep", "grid.toml"]) == cli.run(["sweep", "grid.toml", "--index", "0"]) == 2
    assert line in capsys.readouterr().err and not started
    shutil.rmtree(job.folder)
    assert cli.run(["sweep", "grid.toml"]) == 0 and len(started) == 2


def test_more_steps_and_settings_that_change_no_result_take_effect(job):
    text = FILE.replace("steps = 40", "steps = 60").replace("keep_checkpoints = 3", "keep_checkpoints = 1")
    longer = job_of(text + "quiet = true")
    sweep_worker.train(longer)
    assert longer.is_finished() and not job.is_finished() and read_reports(job.folder)[-1]["step"] == 60
    assert json.loads((job.folder / "settings.json").read_text())["run"]["keep_checkpoints"] == 1
    assert not job_of(text.replace("workers = 0", "quiet = true")).edits()


def another_discount(folder):
    record = folder / "settings.json"
    record.write_text(record.read_text().replace('"discount": 0.5', '"discount": 0.7'))


@pytest.mark.parametrize("with_digest", [True, False])
@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: shutil.rmtree(folder / "checkpoints"),
        lambda folder: (folder / "checkpoints/40").rename(folder / "checkpoints/20"),
        lambda folder: (folder / "settings.json").unlink(),
        lambda folder: (folder / "metrics.jsonl").unlink(),
        another_discount,
    ],
)
def test_a_marker_does_not_outlive_its_run(job, damage, with_digest):
    if not with_digest:
        (job.folder / ".finished").write_text(json.dumps(job.words))
    assert job.is_finished()
    damage(job.folder)
    assert not job.is_finished()


def test_a_run_without_its_metrics_is_not_marked_again(job):
    (job.folder / "metrics.jsonl").unlink()
    with pytest.raises(RunFailed, match="Remove the folder"):
        job.mark_finished()


@pytest.mark.parametrize("flags", [[], ["--index", "0"]])
@pytest.mark.parametrize("place", ["train.log", ".finished", ".", ".."])
def test_a_link_is_refused_before_anything_is_written(started, capsys, place, flags):
    link = Path(os.path.normpath(job_of(FILE).folder / place))
    link.parent.mkdir(parents=True)
    Path("outside").mkdir()
    link.symlink_to(Path("outside" if place.strip(".") == "" else "outside/file").resolve())
    assert cli.run(["sweep", "grid.toml", *flags]) == 2
    assert "is a link" in capsys.readouterr().err and not started and not os.listdir("outside")


def test_a_log_that_is_a_hard_link_is_copied_first(started):
    job = job_of(FILE)
    job.folder.mkdir(parents=True)
    Path("mine").write_text("mine")
    (job.folder / "train.log").hardlink_to("mine")
    assert cli.run(["sweep", "grid.toml"]) == 0
    append_to_log(job, "more")
    assert Path("mine").read_text() == "mine"
