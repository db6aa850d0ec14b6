"""Whatever a sweep file holds, reading it is a success or an OribiError."""

import random
from pathlib import Path

import pytest

from oribi.errors import OribiError
from oribi.experiments.sweep import read_sweep

SWEEP = """\
agents = ["impala"]
envs = ["CartPole-v1"]
seeds = [0, 1]
out = "runs/x"
steps = 1e4
hold_preset = true
backend = "gymnasium"
workers = 0
env_kwargs = { sutton_barto_reward = false }
dense = [8]
[vary]
memory = ["none", "gru"]
[[group]]
name = "a"
preset = "vector"
torso = "mlp"
vary = { discount = [0.9] }
"""
ODD_VALUES = ["true", "-1", "0", "0.5", "1e308", "9" * 400, "9" * 5000, "nan", "inf", "2020-01-01", "[" * 5000]
ODD_VALUES += ['""', '":"', '"\\u0000"', '"~nobody_has_this_name"', '"none"', '"toy_envs:"', '".:x"', '"toy_envs:UNIT"']
ODD_VALUES += ["[]", "[[]]", "[{}]", '[""]', "[1, 1]", "[07:32:00]", "{}", "{ a = 1 }", "{ a = [2020-01-01] }"]
ODD_KEYS = ["group", "vary", "run", "agent", "network", "env", "seed", "name", "out", '""', "a.b", "self", "head"]


def mutate(text, rng):
    lines = text.splitlines()
    at = rng.randrange(len(lines))
    key, _, value = lines[at].partition(" = ")
    odd_value, odd_key = rng.choice(ODD_VALUES), rng.choice(ODD_KEYS)
    odd_lines = [f"{key} = {odd_value}"] * 4 + [f"{key} = [{odd_value}]", f"{odd_key} = {value or odd_value}"]
    lines[at] = rng.choice([*odd_lines, f"[{odd_key}]", "", lines[at][:-1]])
    return "\n".join(lines)


@pytest.mark.parametrize("seed", range(2))
def test_a_mutated_file_gives_commands_or_a_refusal(seed):
    rng, accepted = random.Random(seed), 0
    for _ in range(100):
        Path("grid.toml").write_text(mutate(SWEEP, rng))
        try:
            _, jobs = read_sweep("grid.toml")
        except OribiError as error:
            assert "grid.toml" in str(error)
        else:
            accepted += 1
            assert len({job.folder for job in jobs}) == len(jobs)
            assert not any("\0" in word for job in jobs for word in job.all_words())
    assert 0 < accepted < 100
