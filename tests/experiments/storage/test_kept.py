"""Nothing stored is overwritten by surprise, and nothing stored can cause anything but an OribiError."""

import contextlib
import copy
import csv
import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import oribi
from oribi.experiments.storage.checkpointer import resume
from oribi.experiments.storage.checkpoints import Checkpoint, Checkpoints, HostFiles
from oribi.experiments.storage.run_folder import read_reports
from oribi.runtime.hosts import Hosts
from stored_runs import HOME, SlowQ
from support import AGENTS, SMALL, experiment, flat, small_network, train
from toy_envs import Counter, Sampler

RUN = Path("run")


def test_a_finished_run_whose_checkpoints_were_removed_is_refused_and_keeps_its_metrics():
    train("impala", Counter, out=RUN)
    before = (RUN / "metrics.jsonl").read_bytes()
    shutil.rmtree(RUN / "checkpoints")
    with pytest.raises(oribi.OribiError, match="finished run whose checkpoints are gone"):
        train("impala", Counter, out=RUN)
    assert (RUN / "metrics.jsonl").read_bytes() == before


def test_a_run_with_no_checkpoint_begins_again_beside_its_earlier_metrics(caplog):
    earlier = []
    for _ in range(3):
        train("impala", Counter, out=RUN)
        earlier.append((RUN / "metrics.jsonl").read_bytes())
        shutil.rmtree(RUN / "checkpoints/100")  # as if killed before its first save
    assert [(RUN / f"metrics.jsonl.earlier-{n}").read_bytes() for n in (1, 2)] == earlier[:2]
    assert (np.diff([report["step"] for report in read_reports(RUN)]) > 0).all()
    assert "Its metrics are kept in metrics.jsonl.earlier-2" in caplog.text


def test_every_game_is_logged_once_across_a_kill():
    def games():
        with (RUN / "episodes/host-0.csv").open() as file:
            return [{name: float(text) for name, text in row.items()} for row in csv.DictReader(file)]

    def make(index):
        return Counter(limit=2 + index)

    train("impala", make, 100, out=RUN)
    with (RUN / "episodes/host-0.csv").open("a") as file:
        file.write("120,9,9,0,0\n130,9")
    with (RUN / "metrics.jsonl").open("a") as file:
        file.write('{"note": "moved"}\n')
    run = train("impala", make, 200, out=RUN)
    assert all(game["length"] == game["return"] == 2 + game["env"] and game["task"] == 0 for game in games())
    for report in run.metrics:
        assert sum(game["step"] <= report["step"] for game in games()) == report["episodes"]
    assert '{"note": "moved"}' in (RUN / "metrics.jsonl").read_text()


@pytest.mark.parametrize("name", ["impala", "a3c", "ppo", "r2d2"])
def test_a_diverged_run_keeps_healthy_weights_and_resumes_with_a_lower_learning_rate(name):
    with pytest.raises(oribi.OribiError, match="lower learning_rate"):
        train(AGENTS[name].replace(learning_rate=1e30), Sampler, 1000, out=RUN)
    assert abs(flat(oribi.load(RUN).params["weights"])).max() < 10
    with pytest.raises(oribi.OribiError, match="learning_rate: 1e"):
        experiment(AGENTS[name].replace(learning_rate=1e31), Sampler, out=RUN)
    skipped = read_reports(RUN)[-1]["skipped_updates"]
    last = train(AGENTS[name].replace(learning_rate=1e-3), Sampler, 1000, out=RUN).metrics[-1]
    assert (last["step"], last["skipped_updates"]) == (1000, skipped)
    with pytest.raises(oribi.OribiError, match=r"learning_rate: 0\.001 there"):
        experiment(AGENTS[name].replace(learning_rate=1e-4), Sampler, out=RUN)


def write(checkpoints, step, score=None, keep=2):
    checkpoints.add(Checkpoint({"step": step, "score": score, "score_is_evaluation": False}, {"x": np.ones(1)}))
    checkpoints.prune(keep, HostFiles(RUN, Hosts()))


def test_best_passes_over_a_damaged_checkpoint(caplog):
    checkpoints = Checkpoints(RUN.resolve())
    for step, score in enumerate([1, 9, 5, 2]):
        write(checkpoints, step, score, keep=3)
    shutil.rmtree(RUN / "checkpoints/1/state")
    assert checkpoints.read_best().progress["score"] == 5
    assert "checkpoints/1 is damaged" in caplog.text


@pytest.mark.parametrize("read", [Checkpoints.read_latest, Checkpoints.read_best])
def test_a_reader_follows_a_live_run_that_removes_what_it_was_reading(read, caplog):
    live, reader = Checkpoints(RUN.resolve()), Checkpoints(RUN.resolve())
    write(live, 1, score=1, keep=1)

    def read_after_pruning(step):
        if step < 3:
            write(live, step + 1, score=step + 1, keep=1)
        return live.read(step)

    reader.read = read_after_pruning
    assert read(reader).progress["step"] == 3
    assert not caplog.text


def test_a_setting_keeps_more_checkpoints():
    for steps in range(10, 60, 10):
        train("impala", Counter, steps, out=RUN, **{"keep_checkpoints": 4} if steps == 10 else {})
    assert Checkpoints(RUN).steps() == [50, 40, 30, 20]


@pytest.mark.parametrize("writes_that_succeed", range(0, 14, 2))
def test_a_disk_that_fills_at_any_moment_is_a_plain_error_and_the_run_goes_on_later(writes_that_succeed, monkeypatch):
    writes, open_file = iter(range(writes_that_succeed)), Path.open

    def open_or_fail(path, mode="r", *arguments, **keywords):
        if mode[0] in "wax" and next(writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        return open_file(path, mode, *arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(oribi.OribiError, match="No space left"):
        patch.setattr(Path, "open", open_or_fail)
        train("r2d2", Counter, 100, out=RUN, report_every=20, checkpoint_seconds=0)
    steps = [report["step"] for report in train("r2d2", Counter, 100, out=RUN).metrics]
    assert steps == sorted(set(steps)) and Checkpoints(RUN).steps()[0] == 100


def mutated(tree, rng):
    """A copy with one entry, at any depth, removed or replaced by something odd."""
    tree = holder = copy.deepcopy(tree)
    while True:
        key = list(holder if isinstance(holder, dict) else range(len(holder)))[rng.integers(len(holder))]
        if not (isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.85):
            break
        holder = holder[key]
    odd = [None, -1, 0, 10**30, 1.5, float("nan"), "", "é", True, [], [[]], {}, {"a": None}, {"module": 1}]
    if rng.random() < 0.25:
        del holder[key]
    else:
        holder[key] = odd[rng.integers(len(odd))]
    return tree


@pytest.mark.parametrize(
    ("file", "count"),
    [
        ("settings.json", 15),
        pytest.param("settings.json", 80, marks=pytest.mark.thorough),
        pytest.param("checkpoints/100/progress.json", 15, marks=pytest.mark.thorough),
    ],
)
def test_opening_a_mutated_run_works_or_is_refused(file, count):
    shutil.copytree(HOME / "1/own_agent", RUN)
    sound, rng, outcomes = json.loads((RUN / file).read_text()), np.random.default_rng(0), set()

    def resuming():
        built = experiment(SlowQ(), Counter, oribi.Network(), out=RUN, steps=200, initialize=False)
        resume(RUN.resolve(), built.components, built.layout.hosts, built.config.run)

    for _ in range(count):
        (RUN / file).write_text(json.dumps(mutated(sound, rng)))
        for opening in (lambda: oribi.load(RUN), resuming):
            outcome = "refused"
            with contextlib.suppress(oribi.OribiError):
                opening()
                outcome = "opened"
            outcomes.add(outcome)
    assert outcomes == {"opened", "refused"}


@pytest.mark.parametrize("seed", range(5))
def test_resuming_beside_mutated_metrics_keeps_the_steps_in_order(seed):
    train("impala", Counter, 50, out=RUN)
    rng, lines = np.random.default_rng(seed), (RUN / "metrics.jsonl").read_bytes().splitlines()
    for odd in (b"[]", b"7", b"\xff", b'{"step": "x"}', json.dumps(mutated(json.loads(lines[0]), rng)).encode()):
        lines[rng.integers(len(lines))] = odd
    (RUN / "metrics.jsonl").write_bytes(b"\n".join(lines))
    with oribi.Trainer(AGENTS["impala"], Counter, steps=70, out=RUN, network=small_network(), **SMALL) as resumed:
        steps = [report["step"] for report in resumed]
    assert steps[0] > 50 and [report["step"] for report in read_reports(RUN)][-len(steps) :] == steps
