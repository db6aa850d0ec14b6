"""The typed keywords, and an agent that names a setting as the network or the run does."""

import json
import typing
from pathlib import Path

import pytest
from resolving import examined, resolved

import oribi
from oribi.experiments.cli.train import read_run
from oribi.experiments.config import RunKeywords, RunSettings
from oribi.experiments.evaluation import EvaluationKeywords, EvaluationSettings
from oribi.experiments.reports.results import read_results
from oribi.experiments.resolve import check_idle_settings
from oribi.experiments.sweep import read_sweep
from support import experiment, small_network, train
from toy_envs import Counter

AGENT = """
import oribi

class Namesake(oribi.Impala):
    memory_size: int = 1000
    workers: int = 50
    seed: int = 9
"""


@pytest.fixture
def namesake():
    Path("namesake.py").write_text(AGENT)
    return type(read_run("train", ["namesake:Namesake", "--env", "E"])[1].agent)


def test_resuming_and_reports_keep_each_owners_value_apart(namesake):
    train(namesake(unroll_length=4, batch_size=4, memory_size=3), Counter, 20, small_network(memory="gru"), out="run")
    resumed = experiment(namesake(), Counter, oribi.Network(), initialize=False, out="run", workers=None).config
    assert (resumed.agent.memory_size, resumed.network.memory_size) == (3, 8)
    assert (resumed.agent.workers, resumed.run.workers, resumed.agent.seed, resumed.run.seed) == (50, None, 9, 0)
    with pytest.raises(oribi.OribiError, match="\n  memory_size: 3 there, 8 here"):
        experiment(namesake(memory_size=8), Counter, oribi.Network(), out="run")
    with pytest.raises(oribi.OribiError, match=r"network\.memory_size: 8 there, 3 here"):
        experiment(namesake(), Counter, oribi.Network(memory_size=3), out="run")

    record = json.loads(Path("run/settings.json").read_text())
    Path("other").mkdir()
    Path("other/metrics.jsonl").write_text(Path("run/metrics.jsonl").read_text())
    Path("other/settings.json").write_text(json.dumps(record | {"agent": record["agent"] | {"memory_size": 4}}))
    methods = [result.method for result in read_results([Path()], "episode_return")]
    assert sorted(methods) == ["Namesake memory_size=3", "Namesake memory_size=4"]


def test_a_preset_and_a_warning_go_to_the_owner_that_they_are_for(namesake):
    given, config = resolved(namesake(memory_size=5))
    assert (config.agent.memory_size, config.network.memory_size) == (5, 64)
    assert check_idle_settings(given, config, examined("CartPole-v1")[1], {}, ()) == {}


def test_flags_files_and_sweeps_reach_either_owner(namesake):
    def values(words):
        _, (agent, network, run) = read_run("train", words)
        return agent.memory_size, network.memory_size, agent.seed, run.seed

    tables = "memory_size = 3\n[network]\nmemory_size = 4"
    Path("run.toml").write_text(f"{tables}\n[run]\nseed = 5")
    Path("grid.toml").write_text(f'agents = "namesake:Namesake"\nenvs = "CartPole-v1"\nseeds = [5]\n{tables}')
    start = ["namesake:Namesake", "--env", "E"]
    assert values([*start, "--memory-size", "3", "--network.memory_size=4", "--run.seed", "5"]) == (3, 4, 9, 5)
    assert values([*start, "--config", "run.toml"]) == (3, 4, 9, 5)
    assert values(read_sweep("grid.toml")[1][0].argv()) == (3, 4, 9, 5)
    agent, network, run = read_sweep("grid.toml")[1][0].config()
    assert (agent.memory_size, network.memory_size, agent.seed, run.seed) == (3, 4, 9, 5)


@pytest.mark.parametrize(
    ("keywords", "settings"), [(RunKeywords, RunSettings), (EvaluationKeywords, EvaluationSettings)]
)
def test_the_typed_keywords_are_the_settings(keywords, settings):
    hints = typing.get_type_hints(keywords)
    assert list(hints) == [name for name in settings.model_fields if name != "episodes"]
    for name, hint in hints.items():
        assert (type(None) in typing.get_args(hint)) == (settings.model_fields[name].default is None), name
