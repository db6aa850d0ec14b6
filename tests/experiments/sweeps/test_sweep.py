import fcntl
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import oribi
from oribi.experiments import cli
from oribi.experiments.cli import worker as sweep_worker
from oribi.experiments.cli.train import read_run
from oribi.experiments.config import RunSettings
from oribi.experiments.jobs import share_out
from oribi.experiments.storage.checkpoints import Checkpoints
from oribi.experiments.storage.run_folder import locked, read_reports
from oribi.experiments.sweep import read_sweep
from oribi.runtime.hosts import find_cluster
from oribi.settings import given_values
from support import ORIBI, ROOT, wait_until

CLEAN = """\
agents = ["impala", "ppo"]
envs = ["CartPole-v1"]
seeds = [0, 7]
num_envs = 1000
[vary]
steps = [1000000, 2000000]
"""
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


def settings_of(job):
    env, (agent, network, run) = read_run("train", job.words)
    return given_values(agent) | given_values(network) | given_values(run) | {"env": env}


def test_a_sweep_is_every_combination_with_seeds_last():
    assert [str(job.folder) for job in jobs_of(CLEAN)] == [
        f"runs/grid/CartPole-v1/{agent},steps={steps}/seed{seed}"
        for seed in (0, 7)
        for agent in ("impala", "ppo")
        for steps in (1000000, 2000000)
    ]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("[1000000, 2000000]", '[1e6, "2_000_000"]').replace("num_envs = 1000", "num-envs = 1e3"),
        CLEAN.replace('["CartPole-v1"]', '"CartPole-v1"').replace("num_envs", "[run]\nnum_envs"),
    ],
)
def test_a_file_as_users_save_it_gives_the_same_runs(text):
    assert jobs_of(text) == jobs_of(CLEAN)


def test_values_of_every_kind_reach_the_run():
    (job,) = jobs_of(
        'agents = "ppo"\nenvs = "toy_envs:Counter"\nmax_gradient_norm = "none"\nnormalize_rewards = false\n'
        'convolutions = [[8, 3, 2]]\ndense = []\nmemory = "none"\nhead = "custom_modules:Head"\ninfo_keys = ["a b"]\n'
        "[env_kwargs]\nhow = \"--x_y=$(z); 'q'\"\nlimit = 2\n[[group]]\nenv_kwargs = { limit = 5 }"
    )
    settings = settings_of(job)
    assert settings.pop("head").__name__ == "Head"
    assert settings == {
        **{"env": "toy_envs:Counter", "seed": 0, "max_gradient_norm": None, "normalize_rewards": False},
        **{"convolutions": ((8, 3, 2),), "dense": (), "memory": "none", "info_keys": ("a b",)},
        "env_kwargs": {"how": "--x_y=$(z); 'q'", "limit": 5},
    }


def test_groups_inherit_from_the_top_and_win_over_it():
    jobs = jobs_of(CLEAN + '[[group]]\nagents = "r2d2"\nn_step = 2\nsteps = 5\n[[group]]\nname = "../x"\nseeds = [1]')
    assert [settings_of(job)["seed"] for job in jobs] == [0, 1, 1, 1, 1, 7]
    assert [settings_of(job) for job in jobs[::5]] == [
        {"env": "CartPole-v1", "seed": seed, "num_envs": 1000, "steps": 5, "n_step": 2} for seed in (0, 7)
    ]
    assert len({job.folder for job in jobs}) == 6
    assert {job.folder.resolve().parent.parent for job in jobs} == {Path("runs/grid/CartPole-v1").resolve()}


def test_a_varied_setting_need_act_in_only_some_runs():
    assert len(jobs_of(CLEAN + 'memory = ["none", "gru"]\nmemory_size = [8, 16]\nkeep_checkpoints = [1, 2]')) == 64


def test_a_varied_float_that_a_users_agent_never_reads_is_refused():
    text = TINY.replace('"impala"', '"deaf_agent:Deaf"') + "[vary]\nbonus = [0.1, 0.2]\ndiscount = [0.5, 0.9]"
    Path("deaf_agent.py").write_text("import oribi\nclass Deaf(oribi.Impala):\n    bonus: float = 0.0")
    assert not jobs_of(text.replace("0.5", "0"))[0].varied_floats
    with pytest.raises(oribi.OribiError, match="bonus is varied, but nothing in this run reads it"):
        sweep_worker.train(jobs_of(text)[0])


def test_every_suite_names_real_envs():
    assert len(jobs_of('agents = "ppo"\nenvs = "Atari-57"')) == 57
    assert len(jobs_of('agents = "ppo"\nenvs = ["atari-5", "classic-control", "mujoco"]')) == 14


def test_every_run_of_the_results_file_can_be_read_back_as_a_command():
    _, jobs = read_sweep(str(ROOT / "benchmarks/results.toml"))
    runs = [(job.words[0], settings_of(job)) for job in jobs]
    assert len(runs) > 1 and len({json.dumps(run, sort_keys=True) for run in runs}) == len(runs)
    assert all(job.folder.name == f"seed{settings['seed']}" for job, (_, settings) in zip(jobs, runs, strict=True))


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ('"ppo"', '"pop"', "'pop' is not an agent"),
        ('"ppo"', '"IMPALA"', "Two runs would share"),
        ("CartPole-v1", "CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("CartPole-v1", "atari57", "The suites are atari-57"),
        ("envs = [", "env = [", "rather than env"),
        ("seeds = [0, 7]", "seeds = 3", "as in seeds = [0, 1, 2]"),
        ("seeds = [0, 7]", "seed = 3", "Write seeds = [...]"),
        ("seeds", "seds", "Did you mean 'seed"),
        ("num_envs", "target_period", "It is a setting of R2D2"),
        ("num_envs = 1000", "learning_rate = [0.1, 0.2]", "under [vary]"),
        ("[1000000, 2000000]", "5", "takes a list of values"),
        ("[1000000, 2000000]", "[1e6, 1000000]", "Two runs would share"),
        ("2000000", "-1", "steps=-1 is not valid"),
        ("num_envs", "steps", "both set and varied"),
        ("[vary]", 'memory = "none"\n[vary]\nmemory_size = [8, 16]', "memory_size has no effect without a built-in"),
        ("[vary]", "[group]", "double brackets"),
        ("[vary]", "[vary]\nseeds = [1]", "Move it above"),
        ("[0, 7]", str(list(range(25_001))), "up to 100,000 runs"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_refused_before_any_run(before, after, message, capsys):
    Path("grid.toml").write_text(CLEAN.replace(before, after, 1))
    assert cli.run(["sweep", "grid.toml"]) == 2
    (printed,) = capsys.readouterr().err.splitlines()
    assert printed.startswith("oribi: grid.toml: ") and message in printed
    assert os.listdir() == ["grid.toml"]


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
    assert oribi.load(jobs[1].folder).act({"count": [0]}) in (0, 1)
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
        wait_until(lambda: list(Path().glob("asleep-*")) and read_reports(resumed.folder))
        first.send_signal(signal.SIGKILL)
        assert "FAILED" in (printed := first.communicate()[1]) and "colour" in printed
    wait_until(lambda: "Saved step" in (resumed.folder / "train.log").read_text())
    with (resumed.folder / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The run holds it until it has closed its envs.
    (saved,) = Checkpoints(resumed.folder).steps()
    assert 0 < saved < 400

    assert cli.run(["sweep", "grid.toml"]) == 1
    assert "1 of 2 runs failed" in capsys.readouterr().err
    log = (resumed.folder / "train.log").read_text()
    assert f"is at step {saved}. Resuming." in log and read_reports(resumed.folder)[-1]["step"] == 400
    assert (failing.folder / "train.log").read_text().count("oribi: ") == 2

    jobs_of(f"{TINY}steps = 4e2\n[[group]]\n{stuck}")
    assert cli.run(["sweep", "grid.toml"]) == 0
    assert (resumed.folder / "train.log").read_text() == log


def test_an_inner_list_of_envs_is_one_run_on_them_all():
    jobs = jobs_of(
        'agents = "impala"\nenvs = [["CartPole-v0", "CartPole-v1"], "Acrobot-v1"]\nwrappers = ["odd_envs:Scaled"]'
    )
    assert [settings_of(job)["env"] for job in jobs] == ["CartPole-v0,CartPole-v1", "Acrobot-v1"]
    assert settings_of(jobs[0])["wrappers"] == ("odd_envs:Scaled",)


@pytest.mark.parametrize("schedule", ["[[0, 0.02], [1e6, 0]]", '"0:0.02,1e6:0"'])
def test_a_schedule_may_be_set_or_varied(schedule):
    top, expected = 'agents = "impala"\nenvs = "CartPole-v1"\n', ((0, 0.02), (1_000_000, 0))
    (fixed,) = jobs_of(f"{top}entropy_weight = {schedule}")
    varied = jobs_of(f"{top}[vary]\nentropy_weight = [0.1, {schedule}]")
    assert [settings_of(job)["entropy_weight"] for job in (fixed, *varied)] == [expected, 0.1, expected]
    assert varied[1].words == jobs_of(f"{top}entropy_weight = [[0, 2e-2], [1000000, 0.0]]")[0].words
