"""A run that is started again goes on from all that it stored, and harms none of it."""

import contextlib
import copy
import csv
import errno
import functools
import json
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import oribi
from jax_envs import WALK
from oribi.experiments.storage.checkpoints import Checkpoint, Checkpointer, Checkpoints, resume
from oribi.experiments.storage.run_folder import RunFolder, read_reports
from stored_runs import HOME, SlowQ
from support import AGENTS, SMALL, experiment, flat, small_network, train
from toy_envs import Counter, Sampler

RUN = Path("run")


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """IMPALA after 100 steps on `Counter`. Tests change only copies of it."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    train("impala", Counter, out=folder)
    return folder


def trainer(name="impala", steps=400, env=Counter, **settings):
    return oribi.Trainer(AGENTS[name], env, steps=steps, out=RUN, network=small_network(), **SMALL | settings)


def stop_at(step, *arguments, **settings):
    with trainer(*arguments, **settings) as stopped:
        next(report for report in stopped if report["step"] >= step)
    return stopped


def files():
    return {path: path.read_bytes() for path in RUN.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize(
    "name",
    [
        "r2d2",
        pytest.param("impala", marks=pytest.mark.thorough),
        pytest.param("a3c", marks=pytest.mark.thorough),
        pytest.param("ppo", marks=pytest.mark.thorough),
    ],
)
def test_a_stopped_run_goes_on_from_its_whole_state_on_other_devices(name):
    first = stop_at(200, name, env=Sampler, devices=2)
    with RUN.joinpath("metrics.jsonl").open("a") as log:
        log.write('{"step": 390}\n{"step": 39')  # as if killed some time after the checkpoint
    with trainer(name, env=Sampler) as second:
        assert second.steps == first.steps
        for before, after in zip(first._loop, second._loop, strict=True):
            now, then = after.get_state(), before.get_state()
            assert_equal(*(vars(state) | {"replay": state.replay and state.replay()} for state in (now, then)))
        list(second)
    assert second.metrics == read_reports(RUN)
    assert second.metrics[: len(first.metrics)] == first.metrics
    for counter in ("step", "seconds"):
        assert (np.diff([report[counter] for report in second.metrics]) > 0).all()
    assert second.metrics[-1]["step"] == 400
    assert second.metrics[-1]["updates"] > 1.7 * first.metrics[-1]["updates"]


@pytest.mark.parametrize("damaged", [False, True])
def test_replay_that_is_left_out_or_damaged_is_refilled(damaged):
    stop_at(200, "r2d2", checkpoint_replay=damaged)
    if damaged:
        os.truncate(next(RUN.glob("replay/*")), 500)
    with trainer("r2d2") as resumed:
        reports = list(resumed)
    assert reports[0]["replay_size"] < 100 < reports[-1]["replay_size"]
    assert reports[-1]["updates"] > reports[0]["updates"]


def test_a_finished_run_is_left_alone_until_steps_is_raised(finished_run):
    shutil.copytree(finished_run, RUN)
    before = files()
    assert train("impala", Counter, 100, out=RUN).steps == 100
    with pytest.raises(oribi.OribiError, match="at step 100 already"):
        train("impala", Counter, 50, out=RUN)
    assert files() == before
    extended = oribi.train(oribi.Impala(), Counter, steps=150, out=RUN, workers=0, devices=1)  # The rest is as stored.
    assert extended.steps == 150


def test_conflicting_settings_are_shown_and_nothing_is_touched(finished_run):
    shutil.copytree(finished_run, RUN)
    before = files()
    with pytest.raises(oribi.OribiError, match=r"discount: 0.997 there, 0.5 here\n  seed: 0 there, 3 here"):
        train(AGENTS["impala"].replace(discount=0.5), Counter, out=RUN, seed=3)
    with pytest.raises(oribi.OribiError, match="algorithm: 'Impala' there, 'R2D2' here"):
        train("r2d2", Counter, out=RUN)
    with pytest.raises(oribi.OribiError, match="holds files that are not a run"):
        train("impala", Counter, out=RUN / "checkpoints")
    assert files() == before


def test_a_second_trainer_on_one_folder_is_refused():
    with trainer(), pytest.raises(oribi.OribiError, match="Another trainer"):
        trainer()


def test_a_new_run_can_start_from_another_runs_weights(finished_run):
    with trainer(init_from=finished_run, seed=5) as fresh:
        assert fresh.steps == 0
        assert_array_equal(flat(fresh.policy.params), flat(oribi.load(finished_run).params))
    assert "init_digest" in RunFolder(RUN).read().run and "init_digest" not in RunFolder(finished_run).read().run
    with pytest.raises(oribi.OribiError, match=r"does not fit this network.*needs \(9, 2\), and it has \(8, 2\)"):
        train("impala", Counter, network=small_network(dense=(9,)), init_from=finished_run)


def test_counters_keep_rising_past_two_to_the_31(finished_run):
    shutil.copytree(finished_run, RUN)
    checkpoints = Checkpoints(RUN.resolve())
    latest = checkpoints.read_latest()
    checkpoints.add(Checkpoint(latest.progress | {"step": 2**31 - 10}, latest.arrays))
    run = train("impala", Counter, 2**31 + 100, out=RUN, report_every=10)
    steps = [report["step"] for report in run.metrics if report["step"] > 1000]
    assert steps == sorted(set(steps)) and steps[0] > 2**31 - 10 and steps[-1] == 2**31 + 100


@pytest.mark.parametrize("damage", ["emptied", "flipped", "half written"])
def test_a_damaged_newest_checkpoint_loses_nothing_older(damage, finished_run, caplog):
    shutil.copytree(finished_run, RUN)
    train("impala", Counter, 150, out=RUN)
    newest = RUN / "checkpoints/150"
    if damage == "half written":
        newest.rename(f"{newest}.partial")
    for path in (path for path in newest.glob("state/**/d/*") if path.is_file()):
        flipped = bytes(byte ^ (i % 97 == 50) for i, byte in enumerate(path.read_bytes()))
        path.write_bytes(b"" if damage == "emptied" else flipped)
    assert_array_equal(flat(oribi.load(RUN).params), flat(oribi.load(finished_run).params))
    assert ("damaged" in caplog.text) == (damage != "half written")
    with trainer(steps=150) as resumed:
        assert resumed.steps == 100
        assert list(resumed)[-1]["step"] == 150


def test_a_failed_save_is_loud_and_harms_no_earlier_one(finished_run, monkeypatch, caplog):
    def full_disk(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    shutil.copytree(finished_run, RUN)
    settings = {"steps": 160, "checkpoint_seconds": 0}
    with pytest.raises(oribi.OribiError, match=r"FAILED.*No space left"), trainer(**settings) as resumed:
        monkeypatch.setattr(os, "fsync", full_disk)
        list(resumed)
    assert "FAILED" in caplog.text
    assert os.listdir(RUN / "checkpoints") == ["100"]
    assert_array_equal(flat(oribi.load(RUN).params), flat(oribi.load(finished_run).params))


def test_a_finished_run_whose_checkpoints_were_removed_is_refused_and_keeps_its_metrics(finished_run):
    shutil.copytree(finished_run, RUN)
    before = (RUN / "metrics.jsonl").read_bytes()
    shutil.rmtree(RUN / "checkpoints")
    with pytest.raises(oribi.OribiError, match="finished run whose checkpoints are gone"):
        train("impala", Counter, out=RUN)
    assert (RUN / "metrics.jsonl").read_bytes() == before


def test_a_run_with_no_checkpoint_begins_again_beside_its_earlier_metrics(finished_run, caplog):
    shutil.copytree(finished_run, RUN)
    earlier = []
    for _ in range(2):
        earlier.append((RUN / "metrics.jsonl").read_bytes())
        shutil.rmtree(RUN / "checkpoints/100")  # as if killed before its first save
        train("impala", Counter, out=RUN)
    assert [(RUN / f"metrics.jsonl.earlier-{n}").read_bytes() for n in (1, 2)] == earlier
    assert (np.diff([report["step"] for report in read_reports(RUN)]) > 0).all()
    assert "Its metrics are kept in metrics.jsonl.earlier-2" in caplog.text


def test_every_episode_is_logged_once_across_a_kill():
    def episodes():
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
    assert all(
        episode["length"] == episode["return"] == 2 + episode["env"] and episode["task"] == 0 for episode in episodes()
    )
    for report in run.metrics:
        assert sum(episode["step"] <= report["step"] for episode in episodes()) == report["episodes"]
    assert '{"note": "moved"}' in (RUN / "metrics.jsonl").read_text()


@pytest.mark.parametrize(
    "name",
    [
        "impala",
        pytest.param("a3c", marks=pytest.mark.thorough),
        pytest.param("ppo", marks=pytest.mark.thorough),
        pytest.param("r2d2", marks=pytest.mark.thorough),
    ],
)
def test_a_diverged_run_keeps_healthy_weights_and_resumes_with_a_lower_learning_rate(name):
    with pytest.raises(oribi.OribiError, match="lower learning_rate"):
        train(AGENTS[name].replace(learning_rate=1e30), Sampler, 500, out=RUN)
    assert abs(flat(oribi.load(RUN).params["weights"])).max() < 10
    with pytest.raises(oribi.OribiError, match="learning_rate: 1e"):
        experiment(AGENTS[name].replace(learning_rate=1e31), Sampler, out=RUN)
    skipped = read_reports(RUN)[-1]["skipped_updates"]
    last = train(AGENTS[name].replace(learning_rate=1e-3), Sampler, 500, out=RUN).metrics[-1]
    assert (last["step"], last["skipped_updates"]) == (500, skipped)
    with pytest.raises(oribi.OribiError, match=r"learning_rate: 0\.001 there"):
        experiment(AGENTS[name].replace(learning_rate=1e-4), Sampler, out=RUN)


def test_a_setting_keeps_more_checkpoints():
    for steps in range(10, 50, 10):
        train("impala", Counter, steps, out=RUN, **{"keep_checkpoints": 3} if steps == 10 else {})
    assert Checkpoints(RUN).steps() == [40, 30, 20]


@pytest.mark.parametrize("writes_that_succeed", range(0, 14, 3))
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
        resume(RUN.resolve(), built.loop, built.layout.hosts, built.config.run)

    for _ in range(count):
        (RUN / file).write_text(json.dumps(mutated(sound, rng)))
        for opening in (lambda: oribi.load(RUN), resuming):
            outcome = "refused"
            with contextlib.suppress(oribi.OribiError):
                opening()
                outcome = "opened"
            outcomes.add(outcome)
    assert outcomes == {"opened", "refused"}


@pytest.mark.parametrize("seed", range(3))
def test_resuming_beside_mutated_metrics_keeps_the_steps_in_order(seed, finished_run):
    shutil.copytree(finished_run, RUN)
    rng, lines = np.random.default_rng(seed), (RUN / "metrics.jsonl").read_bytes().splitlines()
    for odd in (b"[]", b"7", b"\xff", b'{"step": "x"}', json.dumps(mutated(json.loads(lines[0]), rng)).encode()):
        lines[rng.integers(len(lines))] = odd
    (RUN / "metrics.jsonl").write_bytes(b"\n".join(lines))
    with oribi.Trainer(AGENTS["impala"], Counter, steps=120, out=RUN, network=small_network(), **SMALL) as resumed:
        steps = [report["step"] for report in resumed]
    assert steps[0] > 100 and [report["step"] for report in read_reports(RUN)][-len(steps) :] == steps


class Curriculum(Counter):
    """Its reward is the sum of its parameters."""

    def __init__(self):
        super().__init__()
        self.parameters = {}

    def set_parameter(self, name, value):
        self.parameters[name] = value() if callable(value) else value

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, sum(self.parameters.values()), *rest


def test_every_call_of_the_envs_is_repeated_and_one_that_cannot_be_must_be_made_again_before_training():
    start = functools.partial(oribi.Trainer, AGENTS["impala"], Curriculum, out=RUN, network=small_network(), **SMALL)
    with start(steps=50) as first:
        list(first)
        for name, value in [("a", 1), ("b", 10), ("c", lambda: 100)]:
            first.call_envs("set_parameter", name, value)
    with start(steps=100) as second:
        with pytest.raises(oribi.OribiError, match=r"set_parameter .* repeat that call_envs before you iterate"):
            list(second)
        second.call_envs("set_parameter", "c", lambda: 100)
        list(second)
    lines = (RUN / "changes.jsonl").read_text().splitlines(keepends=True)
    (RUN / "changes.jsonl").write_text("".join(line for line in lines if "args" in json.loads(line)))
    with start(steps=150) as third:
        list(third)
    episodes = np.loadtxt(RUN / "episodes/host-0.csv", delimiter=",", skiprows=1)
    assert {((step - 1) // 50, score) for step, _, score, *_ in episodes.tolist()} == {(0, 0), (1, 333), (2, 33)}


def test_runs_hold_only_their_locks_open_and_have_room_for_those(monkeypatch):
    def open_files():
        return len(os.listdir("/dev/fd"))

    limits, held, on_report = resource.getrlimit(resource.RLIMIT_NOFILE), [], Checkpointer.on_report
    monkeypatch.setattr(Checkpointer, "on_report", lambda *heard: held.append(open_files()) or on_report(*heard))
    settings = SMALL | {"steps": 40, "report_every": 10, "network": small_network(), "out": RUN}
    start = functools.partial(oribi.train_seeds, AGENTS["impala"], WALK, **settings)
    before = open_files()
    with monkeypatch.context() as patch, pytest.raises(oribi.OribiError, match="Train fewer runs at once"):
        patch.setattr(resource, "getrlimit", lambda _: (before + 34, before + 34))
        patch.setattr(resource, "setrlimit", lambda *_: None)
        start(seeds=range(6))
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 4, limits[1]))
    try:
        runs = start(seeds=range(6))
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (before + 4, limits[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [run.steps for run in runs] == [40] * 6 and max(held[:12]) <= before + 6 + 2
