"""Flags and TOML files mean the same, and those that cannot be read get a short refusal."""

from pathlib import Path

import pytest

import oribi
from oribi.experiments.cli.train import read_run
from oribi.settings import given_values

CLEAN = 'env = "CartPole-v1"\nsteps = 1000000\n[agent]\nlearning_rate = 0.001\n[network]\ndense = [8, 4]\n'


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (CLEAN, ""),
        ("\ufeff" + CLEAN.replace("\n", "\r\n").replace("1000000", "1e6"), ""),
        ('env = "CartPole-v1"\nsteps = "1_000_000"\nlearning-rate = 1e-3\ndense = [8, 4]', ""),
        (CLEAN.replace("0.001", "0.5"), "--learning_rate=1e-3"),
        ("", "--env CartPole-v1 --steps 1_000_000 --learning-rate 0.001 --dense 8,4"),
        ("", "--env CartPole-v1 --steps 1e6 --learning-rate 0.001 --dense 8 4"),
    ],
)
def test_settings_mean_the_same_however_they_are_written(config, flags):
    Path("run.toml").write_bytes(config.encode())
    env, (agent, network, run) = read_run("train", f"ppo --config run.toml {flags}".split())
    assert (agent.learning_rate, env, network.dense, run.steps) == (
        0.001,
        "CartPole-v1",
        (8, 4),
        10**6,
    )


def test_flags_of_every_kind():
    line = (
        "impala --env E --max-gradient-norm none --no-normalize-rewards --convolutions 8,3,2 4,3,1,2 --memory none "
        "--head custom_modules:Head --env-kwargs a=1 b=x c=True --info-keys p q"
    )
    _, (agent, network, run) = read_run("train", line.split())
    assert (agent.max_gradient_norm, agent.normalize_rewards, network.head.__name__) == (None, False, "Head")
    assert (network.convolutions, network.memory) == (((8, 3, 2), (4, 3, 1, 2)), "none")
    assert given_values(run) == {"env_kwargs": {"a": 1, "b": "x", "c": True}, "info_keys": ("p", "q")}


START = ["impala", "--env", "CartPole-v1"]
FILES = {
    "deep list": "dense = " + "[" * 5000 + "]" * 5000,
    "deep table": "env_kwargs" + ".a" * 400 + " = 1",
    "long number": "steps = " + "9" * 5000,
    "long hexadecimal": "seed = 0x" + "f" * 5000,
    "too many steps": "steps = 1e30",
    "too late a step": "discount = [[1" + "0" * 300 + ", 0.5]]",
    "true for a number": "learning_rate = true",
    "long list": "dense = [" + "1," * 5000 + "0]",
}
FLAGS = {
    "deep object": ["--env-kwargs", '{"a":' * 12000 + "1" + "}" * 12000],
    "deep value": ["--env-kwargs", "a=" + "[" * 500 + "]" * 500],
    "deep schedule": ["--learning-rate", "[" * 50000],
    "broken list": ["--dense", "[" + "1," * 5000],
    "long number": ["--steps", "9" * 5000],
    "long lag": ["--lag", "1e12"],
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_cannot_be_read_is_refused(name):
    Path("run.toml").write_text(FILES[name])
    with pytest.raises(oribi.OribiError) as refusal:
        read_run("train", [*START, "--config", "run.toml"])
    assert len(str(refusal.value)) < 500


@pytest.mark.parametrize("name", FLAGS)
def test_a_flag_that_cannot_be_read_is_refused(name):
    with pytest.raises(oribi.OribiError) as refusal:
        read_run("train", [*START, *FLAGS[name]])
    assert len(str(refusal.value)) < 500


def test_the_entries_of_a_repeated_flag_add_up():
    _, config = read_run("train", [*START, "--env-kwargs", "a=1", "b=1", "--env-kwargs", '{"b": 2}'])
    assert config.run.env_kwargs == {"a": 1, "b": 2}
