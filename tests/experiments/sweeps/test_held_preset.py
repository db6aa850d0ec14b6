from pathlib import Path

import pytest

from oribi.envs.lookup import find_env
from oribi.envs.spaces import with_roles
from oribi.errors import OribiError
from oribi.experiments.cli.train import read_run
from oribi.experiments.resolve import check_idle_settings, resolve
from oribi.experiments.sweep import read_sweep

SWEEP = 'agents = ["impala", "r2d2"]\nenvs = ["CartPole-v1", "Pendulum-v1"]\nlearning_rate = 0.5\n'


def jobs_of(text):
    Path("grid.toml").write_text(SWEEP + text)
    return read_sweep("grid.toml")[1]


def resolved(job):
    env, given = read_run("train", job.words)
    source = find_env(env, {})
    agent, network, run = resolve(given, None, source, source.examine(in_process=True)[1])
    return dict(agent) | dict(network) | dict(run)


@pytest.mark.parametrize("memories", [["none", "gru"], ["gru", "none"]])
def test_held_variants_differ_in_the_varied_setting_alone(memories):
    free, held = (jobs_of(f"hold_preset = {holds}\n[vary]\nmemory = {memories}") for holds in ("false", "true"))
    assert held[::2] == free[::2] and [job.folder for job in held] == [job.folder for job in free]
    assert resolved(free[0])["discount"] != resolved(free[1])["discount"]
    for first, second in zip(held[::2], held[1::2], strict=True):
        assert resolved(second) == resolved(first) | {"memory": memories[1], "learning_rate": 0.5}


def test_a_run_is_not_given_held_values_that_it_would_refuse():
    Path("grid.toml").write_text(
        'agents = "ppo"\nenvs = "stored_runs:Stripes"\nworkers = 0\nhold_preset = true\n'
        '[vary]\nobserve_as = [{ observation = "image" }, { observation = "vector" }]'
    )
    for job in read_sweep("grid.toml")[1]:
        env, given = read_run("train", job.all_words())
        source = find_env(env, {})
        spec = with_roles(source.examine(in_process=True)[1], given.run.observe_as)
        assert check_idle_settings(given, resolve(given, None, source, spec), spec, {}, ()) == {}
    assert "preset" in job.settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('hold_preset = "yes"', "true or false"),
        ('hold_preset = true\n[vary]\npreset = ["vector", "paper"]', "cannot be held"),
        ("[vary]\nhold_preset = [true]", "Move it above"),
    ],
)
def test_a_hold_that_makes_no_sense_is_refused(text, message):
    with pytest.raises(OribiError, match=message):
        jobs_of(text)
