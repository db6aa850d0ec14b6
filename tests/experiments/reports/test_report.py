import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from PIL import Image

from oribi.experiments import cli
from oribi.experiments.reports import atari57, statistics, tables
from oribi.experiments.reports.aggregates import CLEANBA, make_pools
from oribi.experiments.reports.results import read_results
from support import ROOT

STORED = ROOT / "tests/releases/stored_runs/1"


def store(score, env="CartPole-v1", seed=0, protocol=None, kwargs=None, until=100, algorithm="impala", **agent):
    """A run of 100 steps whose return rises in a line from 0 to `score`."""
    folder = Path("runs", str(len(list(Path().glob("runs/*")))))
    folder.mkdir(parents=True)
    record = json.loads((STORED / algorithm / "settings.json").read_text())
    record |= {"env": {"name": env, "backend": "envpool", "atari_protocol": protocol}, "env_kwargs": kwargs or {}}
    record |= {"agent": record["agent"] | agent, "run": record["run"] | {"seed": seed}, "given": list(agent)}
    (folder / "settings.json").write_text(json.dumps(record))
    lines = [{"step": n, "seconds": n / 10, "episode_return": score * n / 100} for n in range(0, until + 1, 10)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 1')
    return folder


def results():
    return read_results([Path("runs")], "episode_return")


@pytest.mark.parametrize("seed", range(5))
def test_aggregates_agree_with_scipy_and_weigh_tasks_alike(seed):
    scores = np.random.default_rng(seed).lognormal(size=(8, 3))
    assert statistics.interquartile_mean(list(scores)) == pytest.approx(scipy.stats.trim_mean(scores.ravel(), 0.25))
    assert statistics.median(list(scores)) == pytest.approx(np.median(scores.mean(1)))
    more_seeds = [np.tile(scores[0], 3), *scores[1:]]
    assert statistics.interquartile_mean(more_seeds) == pytest.approx(statistics.interquartile_mean(list(scores)))


def test_intervals_resample_seeds_and_never_tasks():
    assert statistics.estimate(statistics.median, [np.full(3, x) for x in (1.0, 5.0, 90.0)]) == (5, 5, 5)
    assert statistics.estimate(statistics.median, [np.ones(1), np.zeros(1)]) == (0.5, None, None)
    scores = np.random.default_rng(0).normal(size=(4, 50))
    _, low, high = statistics.estimate(statistics.mean, list(scores + 100 * np.arange(4)[:, None]))
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt(scores.var(1).mean() / 200), rel=0.1)
    low, high = statistics.band(scores.T)
    assert high - low == pytest.approx(2 * 1.96 * scores.std(1) / np.sqrt(50), rel=0.1)


def test_the_reference_scores_give_cleanbas_published_median():
    games = atari57.references().values()
    assert np.median([(g.cleanba - g.random) / (g.human - g.random) for g in games]) == pytest.approx(1.658, abs=5e-4)
    assert atari57.reference_for("ALE/Pong-v5") == atari57.reference_for("PongNoFrameskip-v4") is not None


def test_protocols_are_never_pooled_and_cleanba_stands_only_beside_its_own():
    for protocol, kwargs, share in (("machado", {}, 1), ("impala", {}, 2), ("machado", {"frame_skip": 2}, 3)):
        for game in ("Pong-v5", "Alien-v5"):
            random, human, _ = atari57.references()[game]
            store(random + share * (human - random), game, protocol=protocol, kwargs=kwargs)
    medians = {pool.title: {row.method: row.median.value for row in pool.aggregates} for pool in make_pools(results())}
    assert medians["Human-normalised, machado protocol, 2 tasks"].pop(CLEANBA) > 0
    assert medians == {
        "Human-normalised, machado protocol, 2 tasks": {"IMPALA": pytest.approx(1)},
        "Human-normalised, impala protocol, 2 tasks": {"IMPALA": pytest.approx(2)},
        "Human-normalised, machado protocol, frame_skip=2, 2 tasks": {"IMPALA": pytest.approx(3)},
    }
    rows = [tables.score_row(result, "episode_return") for result in results()]
    assert [row["human_normalized"] for row in rows if row["cleanba_200m_frames"]] == pytest.approx([1, 1])


def test_methods_are_compared_only_on_the_same_tasks():
    for algorithm, envs in (("impala", "ABC"), ("ppo", "AB"), ("a3c", "AB")):
        for env in envs:
            store(5 if algorithm == "a3c" else 10, env, algorithm=algorithm)
    pools = {tuple(p.tasks): {row.method: row.median.value for row in p.aggregates} for p in make_pools(results())}
    assert pools == {("A", "B"): {"A3C": 0.5, "PPO": 1}, ("A", "B", "C"): {"IMPALA": 1}}


def test_settings_that_differ_name_the_methods_and_a_copy_counts_once(caplog):
    for rate, env, seed in ((0.1, "A", 0), (0.1, "A", 1), (0.2, "A", 0), (0.1, "B", 0)):
        folder = store(seed, env, seed, learning_rate=rate, discount={"A": 0.9, "B": 0.5}[env])
    shutil.copytree(folder, "runs/copy")
    assert [(result.title, result.method, len(result.curves)) for result in results()] == [
        ("A", "IMPALA learning_rate=0.1", 2),
        ("A", "IMPALA learning_rate=0.2", 1),
        ("B", "IMPALA learning_rate=0.1", 1),
    ]
    assert "same settings and seed" in caplog.text


def test_a_setting_that_tells_one_algorithms_runs_apart_does_not_name_anothers():
    store(1, learning_rate=0.1), store(1, learning_rate=0.2), store(1, algorithm="ppo", learning_rate=0.1)
    assert [result.method for result in results()] == ["IMPALA learning_rate=0.1", "IMPALA learning_rate=0.2", "PPO"]


def test_unfinished_seeds_are_compared_at_one_step_and_do_not_drag_finished_ones_down():
    store(100, seed=0, until=40), store(200, seed=1, until=70)
    (result,) = results()
    assert (result.finished, result.step, list(result.scores)) == (False, 40, [40, 80])
    store(300, seed=2)
    (result,) = results()
    assert (result.finished, result.step, list(result.scores)) == (True, 100, [300])
    assert "1 (+2 unfinished)" in tables.scores_as_markdown([result], "episode_return")


def test_runs_of_every_stored_format_are_reported():
    found = read_results([STORED.parent], "episode_return")
    assert sum(len(result.curves) for result in found) == len(list(STORED.parent.glob("*/*/")))
    counting = {result.method: list(result.scores) for result in found if result.title == "toy_envs:Counter"}
    assert counting == {method: [3] for method in ("A3C", "IMPALA", "PPO", "R2D2", "SlowQ")}


def test_a_report_has_every_file_and_keeps_users_text_as_text(capsys, caplog):
    odd = "=cmd|'/c calc'!A1 <b>$\\nosuch$ __x__"
    for seed in range(3):
        store(-10 * seed, odd, seed), store(seed, "Other", seed, until=100 - 50 * seed)
    (store(0) / "settings.json").write_text("{")
    assert cli.run(["report", "runs"]) == 0
    assert "is left out" in caplog.text
    out = Path("runs/report")
    for name in ("steps", "time", "aggregates"):
        assert np.asarray(Image.open(out / f"{name}.png")).std() > 0
        assert (out / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    row = next(csv.DictReader((out / "scores.csv").open()))
    assert [row[key] for key in ("task", "seeds", "score")] == [f"'{odd}", "3", "-10.0"]
    assert -20 <= float(row["score_low"]) < -10 < float(row["score_high"]) <= 0
    assert len(list(csv.DictReader((out / "runs.csv").open()))) == 6
    table = capsys.readouterr().out
    assert table in (out / "report.md").read_text() and r"\<b\>\$\\nosuch\$ \_\_x\_\_" in table
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in table.splitlines()}) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nowhere", "nowhere is not a folder"),
        ("mine", "There are no runs in mine"),
        ("runs --metric evaluation_return", "training with evaluate_every"),
        ("runs --metric episode_retrun", "Did you mean 'episode_return'"),
        ("runs --out mine", "scores.csv is not part of a report"),
        ("runs --out mine/scores.csv", "Cannot write"),
    ],
)
def test_bad_input_is_refused_and_no_file_is_lost(words, message, capsys):
    store(1)
    Path("mine").mkdir()
    Path("mine/scores.csv").write_text("kept")
    assert cli.run(["report", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert Path("mine/scores.csv").read_text() == "kept"
