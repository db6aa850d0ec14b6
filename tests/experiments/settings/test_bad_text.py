"""Flags and files that cannot be read get a short refusal."""

from pathlib import Path

import pytest

import oribi
from oribi.experiments.cli.train import read_run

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
def test_in_a_file(name):
    Path("run.toml").write_text(FILES[name])
    with pytest.raises(oribi.OribiError) as refusal:
        read_run("train", [*START, "--config", "run.toml"])
    assert len(str(refusal.value)) < 500


@pytest.mark.parametrize("name", FLAGS)
def test_in_a_flag(name):
    with pytest.raises(oribi.OribiError) as refusal:
        read_run("train", [*START, *FLAGS[name]])
    assert len(str(refusal.value)) < 500


def test_the_entries_of_a_repeated_flag_add_up():
    _, config = read_run("train", [*START, "--env-kwargs", "a=1", "b=1", "--env-kwargs", '{"b": 2}'])
    assert config.run.env_kwargs == {"a": 1, "b": 2}
