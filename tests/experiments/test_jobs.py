"""Jobs in workers, and in folders that have been edited, damaged or made by a stranger."""

import fcntl
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import oribi
from oribi.errors import RunFailed
from oribi.experiments import cli
from oribi.experiments.cli import sweep
from oribi.experiments.config import RunSettings
from oribi.experiments.jobs import bundle, run_all, share_out, train_bundle, train_job
from oribi.experiments.storage.checkpoints import Checkpoints
from oribi.experiments.storage.run_folder import RunFolder, locked, read_reports
from oribi.experiments.sweep import read_sweep
from oribi.runtime.hosts import find_cluster
from support import ORIBI, wait_until

TINY = """\
agents = "impala"
envs = "toy_envs:Counter"
num_envs = 4
unroll_length = 4
batch_size = 4
dense = [8]
devices = 1
workers = 0
"""
MY_CODE = """\
import pathlib, sys
import gymnasium, oribi, toy_envs

class Agent(oribi.Impala): ...

class Wrapper(gymnasium.Wrapper): ...

class Env(toy_envs.Counter):
    def __init__(self):
        super().__init__()
        pathlib.Path("argv").write_text(" ".join(sys.argv))
"""


def jobs_of(text):
    Path("grid.toml").write_bytes(text.encode())
    return read_sweep("grid.toml")[1]


def test_a_varied_float_that_a_users_agent_never_reads_is_refused():
    text = TINY.replace('"impala"', '"deaf_agent:Deaf"') + "[vary]\nbonus = [0.1, 0.2]\ndiscount = [0.5, 0.9]"
    Path("deaf_agent.py").write_text("import oribi\nclass Deaf(oribi.Impala):\n    bonus: float = 0.0")
    assert not jobs_of(text.replace("0.5", "0"))[0].varied_floats
    with pytest.raises(oribi.OribiError, match="bonus is varied, but nothing in this run reads it"):
        train_job(jobs_of(text)[0])


@pytest.mark.parametrize("count", range(1, 10))
def test_slots_share_nothing_until_they_must(count):
    slots = share_out([2, 3, 4, 5, 8, 9], ["a", "b", "c", "d"], count)
    cores, gpus = ([item for slot in slots for item in getattr(slot, kind)] for kind in ("cores", "gpus"))
    assert (set(cores), len(cores)) == ({2, 3, 4, 5, 8, 9}, max(6, count))
    assert len({len(slot.gpus) for slot in slots}) == 1 and len(set(gpus)) == (3 if count == 3 else 4)
    assert slots[0].environment()["CUDA_VISIBLE_DEVICES"].startswith("a")
    assert ("XLA_PYTHON_CLIENT_PREALLOCATE" in slots[0].environment()) == (count > 4)


@pytest.mark.parametrize("variable", [None, "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_runs_on_one_gpu_divide_its_memory_unless_the_user_has(variable, monkeypatch):
    def fractions(runs):
        slots = share_out([0], ["a", "b"], runs)
        return [(name, float(x)) for slot in slots for name, x in slot.environment().items() if "MEM_FRACTION" in name]

    if variable:
        monkeypatch.setenv(variable, "0.1")
    assert fractions(6) == [(variable, 0.1) if variable else ("XLA_CLIENT_MEM_FRACTION", 0.3)] * 6
    assert fractions(2) == ([(variable, 0.1)] * 2 if variable else [])


def test_runs_under_srun_do_not_wait_for_its_other_tasks(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert find_cluster(RunSettings(), share_out([0], [], 1)[0].environment()) is None


@pytest.mark.parametrize("command", ["sweep", "search"])
def test_the_parent_holds_jax_to_the_cpu_while_it_imports_the_users_code(command, monkeypatch):
    Path(f"of_a_{command}.py").write_text("import jax\nplatforms = jax.config.values['jax_platforms']")
    Path("grid.toml").write_text(f'agents = "of_a_{command}:NoAgent"\nenvs = "CartPole-v1"')
    monkeypatch.setenv("JAX_PLATFORMS", "cuda,cpu")
    before = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", "cuda,cpu")
    try:
        assert cli.run([command, "grid.toml"]) == 2
        assert jax.config.values["jax_platforms"] == os.environ["JAX_PLATFORMS"] == "cuda,cpu"
    finally:
        jax.config.update("jax_platforms", before)
    assert sys.modules[f"of_a_{command}"].platforms == "cpu"


@pytest.mark.thorough
def test_an_index_trains_one_run_with_the_users_own_code_and_an_edit_reopens_it(capsys):
    def states():
        capsys.readouterr()
        assert cli.run(["sweep", "grid.toml", "--list"]) == 0
        return [shlex.split(line)[1] for line in capsys.readouterr().out.splitlines()]

    Path("my_code.py").write_text(MY_CODE)
    Path("jax.py").write_text("raise SystemExit('The working directory came first on the path.')")
    text = TINY.replace("impala", "my_code:Agent").replace("toy_envs:Counter", "my_code:Env")
    text += 'wrappers = ["my_code:Wrapper"]\nseeds = [0, 1]\nsteps = 40\n'
    jobs = jobs_of(text)
    assert cli.run(["sweep", "grid.toml", "--index", "1"]) == 0
    assert states() == ["waiting", "finished"] and "--seed=1" in Path("argv").read_text().split()
    assert oribi.load(jobs[1].out).act({"count": [0]}) in (0, 1)
    jobs_of(text + "discount = 0.5")
    assert states() == ["waiting", "begun"]
    assert cli.run(["sweep", "grid.toml", "--index", "1"]) == cli.run(["sweep", "grid.toml", "--index", "2"]) == 2
    with locked(Path("runs/grid"), "sweep"):
        assert cli.run(["sweep", "grid.toml"]) == 2
    printed = capsys.readouterr().err
    assert all(part in printed for part in (" there, 0.5 here", "from 0 to 1", "Another sweep"))


def test_a_sweep_outlives_a_failure_saves_when_killed_resumes_and_skips(capsys):
    stuck = 'env_kwargs = { at = 50, how = "sleeps", once_in = "slept", trace = "." }\nworkers = 1\nreport_every = 1'
    broken = 'envs = "toy_envs:Sampler"\nenv_kwargs = { colour = 1 }'
    failing, resumed = jobs_of(f"{TINY}steps = 400\n[[group]]\n{broken}\n[[group]]\n{stuck}")
    with subprocess.Popen([*ORIBI, "sweep", "grid.toml", "--jobs", "1"], stderr=subprocess.PIPE, text=True) as first:
        wait_until(lambda: list(Path().glob("asleep-*")) and read_reports(resumed.out))
        first.send_signal(signal.SIGKILL)
        assert "FAILED" in (printed := first.communicate()[1]) and "colour" in printed
    wait_until(lambda: "Saved step" in (resumed.out / "train.log").read_text())
    with (resumed.out / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The run holds it until it has closed its envs.
    (saved,) = Checkpoints(resumed.out).steps()
    assert 0 < saved < 400

    assert cli.run(["sweep", "grid.toml"]) == 1
    printed = capsys.readouterr().err
    assert "2 runs, 0 of them finished and 1 begun." in printed and "1 of 2 runs failed" in printed
    log = (resumed.out / "train.log").read_text()
    assert f"is at step {saved}. Resuming." in log and read_reports(resumed.out)[-1]["step"] == 400
    assert (failing.out / "train.log").read_text().count("oribi: ") == 2

    jobs_of(f"{TINY}steps = 4e2\n[[group]]\n{stuck}")
    assert cli.run(["sweep", "grid.toml"]) == 0
    assert (resumed.out / "train.log").read_text() == log


# Runs on a JAX env that go to one worker

ON_A_JAX_ENV = 'agents = ["impala"]\nenvs = ["jax_envs:WALK"]\nseeds = [0, 1]\nsteps = 10_000\n'


def test_the_runs_of_a_bundle_have_one_env_one_network_and_the_same_run_settings():
    Path("own_torso.py").write_text("import flax.linen as nn\nmake = lambda: nn.Dense(4)")
    varied = "learning_rate = [1e-3, 1e-2]\ndense = [[8], [4]]\nnum_envs = [4, 8]\nlag = [0, 1]"
    bundles = bundle(jobs_of(f"{ON_A_JAX_ENV}[vary]\n{varied}"))
    assert [len(jobs) for jobs in bundles] == [4] * 8
    for jobs in bundles:
        configs = [job.config() for job in jobs]
        assert len({(repr(network), repr(run.replace(seed=0, out=None))) for _, network, run in configs}) == 1
    assert len(bundle(jobs_of(ON_A_JAX_ENV + 'torso = "own_torso:make"'))) == 1
    assert len(bundle(jobs_of(ON_A_JAX_ENV + "[vary]\nenv_kwargs = [{ a = 1 }, { a = 2 }]"))) == 2
    assert (
        len(bundle(jobs_of(ON_A_JAX_ENV + "jit = false")))
        == len(bundle(jobs_of(ON_A_JAX_ENV.replace("jax_envs:WALK", "CartPole-v1"))))
        == 2
    )


def test_each_run_gets_its_own_settings_and_one_that_fails_is_named(capsys):
    jobs = jobs_of(f"{ON_A_JAX_ENV}dense = [8]\nunroll_length = 4\n[vary]\nlearning_rate = [1e-3, 1e30]")
    with pytest.raises(RunFailed, match="2 of 4 runs failed"):
        run_all(jobs, None)
    assert [job.is_finished() for job in jobs] == [True, False] * 2
    assert capsys.readouterr().err.count("20 updates in a row were not finite") == 2
    assert "4 runs in one program" in (jobs[0].out / "train.log").read_text()
    records = [RunFolder(job.out).read() for job in jobs]
    expected = [(seed, rate) for seed in (0, 1) for rate in (1e-3, 1e30)]
    assert [(record.run["seed"], record.agent["learning_rate"]) for record in records] == expected


@pytest.mark.parametrize("fails_together", [True, False])
def test_an_error_of_any_kind_in_one_run_costs_no_other(monkeypatch, fails_together):
    def finish(job):
        if job.settings["seed"] == 0:
            raise ZeroDivisionError("in the env")
        finished.append(job)

    jobs, finished = jobs_of(ON_A_JAX_ENV), []
    monkeypatch.setattr(
        "oribi.experiments.jobs.train_together", lambda *_: 1 / 0 if fails_together else [(None, None)] * 2
    )
    monkeypatch.setattr("oribi.experiments.jobs." + ("train_job" if fails_together else "Job.mark_finished"), finish)
    train_bundle(jobs)
    assert finished == jobs[1:] and "ZeroDivisionError: in the env" in (jobs[0].out / "train.log").read_text()


# Folders that hold runs already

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
    return jobs_of(text)[0]


@pytest.fixture(scope="module")
def trained():
    return []


@pytest.fixture
def job(trained, tmp_path_factory):
    """A finished job. It trains once, and later tests get a copy."""
    job = job_of(FILE)
    if not trained:
        train_job(job)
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
    shutil.rmtree(job.out)
    assert cli.run(["sweep", "grid.toml"]) == 0 and len(started) == 2


def test_more_steps_and_settings_that_change_no_result_take_effect(job):
    text = FILE.replace("steps = 40", "steps = 60").replace("keep_checkpoints = 3", "keep_checkpoints = 1")
    longer = job_of(text + "quiet = true")
    train_job(longer)
    assert longer.is_finished() and not job.is_finished() and read_reports(job.out)[-1]["step"] == 60
    assert json.loads((job.out / "settings.json").read_text())["run"]["keep_checkpoints"] == 1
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
        (job.out / ".finished").write_text(json.dumps(job.argv()[:-1]))
    assert job.is_finished()
    damage(job.out)
    assert not job.is_finished()


def test_a_run_without_its_metrics_is_not_marked_again(job):
    (job.out / "metrics.jsonl").unlink()
    with pytest.raises(RunFailed, match="Remove the folder"):
        job.mark_finished()


@pytest.mark.parametrize("flags", [[], ["--index", "0"]])
@pytest.mark.parametrize("place", ["train.log", ".finished", ".", ".."])
def test_a_link_is_refused_before_anything_is_written(started, capsys, place, flags):
    link = Path(os.path.normpath(job_of(FILE).out / place))
    link.parent.mkdir(parents=True)
    Path("outside").mkdir()
    link.symlink_to(Path("outside" if place.strip(".") == "" else "outside/file").resolve())
    assert cli.run(["sweep", "grid.toml", *flags]) == 2
    assert "is a link" in capsys.readouterr().err and not started and not os.listdir("outside")


def test_a_log_that_is_a_hard_link_is_copied_first(started):
    job = job_of(FILE)
    job.out.mkdir(parents=True)
    Path("mine").write_text("mine")
    (job.out / "train.log").hardlink_to("mine")
    assert cli.run(["sweep", "grid.toml"]) == 0
    job.log("more")
    assert Path("mine").read_text() == "mine"
