"""Whatever a folder holds, a report is a success or an OribiError."""

import json
import random
import sys
import tracemalloc
from pathlib import Path

import pytest

import oribi
from oribi.experiments.reports import statistics
from support import ROOT

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    0.5,
    10**30,
    10**400,
    1e308,
    float("nan"),
    float("inf"),
    "",
    " ",
    "\ud800\0\n",
    "train",
]
ODD_VALUES += [[], [1], [[]], [{}], {}, {"a": {"b": None}}]
ODD_BYTES = [b"", b",", b";", b'"', b"\n", b"\r", b"\0", b"\xff", b"-", b"e999", b"9" * 30, b"nan", b"[" * 5000]


def mutate_value(value, rng):
    """Drops or replaces one part, at any depth."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.2:
        del value[key]
    else:
        value[key] = mutate_value(value[key], rng)
    return value


def mutate(path, rng):
    data = path.read_bytes()
    if path.suffix == ".csv" or rng.random() < 0.2:
        at = rng.randrange(len(data))
        return data[:at] + rng.choice(ODD_BYTES) + data[at + rng.choice([0, 1, 5, len(data)]) :]
    lines = data.splitlines()[:11]
    at = rng.randrange(len(lines))
    lines[at] = json.dumps(mutate_value(json.loads(lines[at]), rng)).encode()
    return b"\n".join(lines) + b"\n"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "trials"),
    [("settings.json", 60), ("metrics.jsonl", 20), ("episodes/host-0.csv", 20), ("evaluation.json", 20), ("b.csv", 30)],
)
def test_a_mutated_file_never_costs_another_run_its_report(store, without_figures, monkeypatch, name, trials):
    monkeypatch.setattr(statistics, "RESAMPLES", 5)
    start = {
        "step": 0,
        "steps": 50,
        "learning_rate": 0.1,
        "versions": {"jax": "1"},
        "code": {"env": "a"},
    }
    hardware = {"hosts": 1, "cores": 2, "devices": 1, "device": "cpu"}
    extra = {"starts": [start, start | {"step": 50, "steps": 100}], "hardware": hardware}
    for env, seed in (("B", 0), ("A", 0), ("A", 1)):
        folder = store(seed + 1, env, seed, extra=extra)
        evaluation = {"step": 100, "checkpoint": "latest", "mean": 1.5, "capped": 0, "settings": {"greedy": False}}
        (folder / "evaluation.json").write_text(json.dumps(evaluation))
    (folder / "episodes").mkdir()
    games = "".join(f"{5 * n},3,{n}.5,0,{n % 4}\n" for n in range(1, 21))
    (folder / "episodes/host-0.csv").write_text("step,length,return,task,env\n" + games)
    (folder / "b.csv").write_text("env,agent,protocol,50,100\nA,X,,1.5,2\nB,X,,3,4\n")

    metric = "stored_evaluation" if name == "evaluation.json" else "episode_return"
    path, rng = folder / name, random.Random(name)
    original = path.read_bytes()
    for _ in range(trials):
        path.write_bytes(mutate(path, rng))
        try:
            tables = oribi.report("runs", out="out", metric=metric, baselines=folder / "b.csv")
        except oribi.OribiError as error:
            assert name == "b.csv" and name in str(error)
        else:
            reported = {Path(row["folder"]).name for row in tables["runs"]}
            assert reported >= {"0", "1"}
            assert "2" in reported or any(str(folder) in row["note"] for row in tables["notes"])
        path.write_bytes(original)


def test_an_odd_line_is_passed_over_and_a_run_without_a_key_is_left_out_by_name(store, caplog):
    _, line, key = (store(seed, seed=seed) for seed in range(3))
    (line / "metrics.jsonl").write_text('{"note": "moved to another node"}\n' + (line / "metrics.jsonl").read_text())
    record = json.loads((key / "settings.json").read_text())
    del record["env"]
    (key / "settings.json").write_text(json.dumps(record))
    assert [row["score"] for row in oribi.report("runs")["runs"]] == [0, 1]
    assert "runs/1/metrics.jsonl: 1 line(s)" in caplog.text
    assert "runs/2 is left out." in caplog.text and "settings.json is damaged: env: Field required" in caplog.text


def test_nothing_that_a_run_names_is_imported(store, monkeypatch):
    Path("named_by_the_run.py").write_text("")
    monkeypatch.syspath_prepend(Path.cwd())
    stored = (ROOT / "tests/releases/stored_runs/1/own_modules/settings.json").read_text()
    assert "custom_modules" in stored
    record = json.loads(stored.replace("custom_modules", "named_by_the_run"))
    store(1, "named_by_the_run:Env", extra={"network": record["network"], "algorithm": "named_by_the_run:Agent"})
    assert len(oribi.report("runs")["runs"]) == 1 and "named_by_the_run" not in sys.modules


def test_a_row_of_metrics_takes_little_memory(store):
    folder, rows = store(1), 5_000
    oribi.report(folder)  # Imports are not to be counted.
    line = json.loads((ROOT / "tests/releases/stored_runs/1/impala/metrics.jsonl").read_text().splitlines()[-1])
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line | {"step": n}) + "\n" for n in range(rows)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(statistics, "RESAMPLES", 5)  # Their cost does not grow with the rows.
        tracemalloc.start()
        (score,) = oribi.report(folder)["scores"]
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert score["step"] == rows - 1 and peak / rows < 200  # bytes
