import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import oribi
from oribi.experiments.storage.checkpoints import Checkpoint, Checkpoints, HostFiles
from oribi.experiments.storage.run_folder import RunFolder, read_reports
from oribi.runtime.hosts import Hosts
from support import AGENTS, SMALL, flat, small_network, train
from toy_envs import Sampler

RUN = Path("run")


def trainer(name="impala", steps=1000, **settings):
    return oribi.Trainer(AGENTS[name], Sampler, steps=steps, out=RUN, network=small_network(), **SMALL | settings)


def stop_at(step, *arguments, **settings):
    with trainer(*arguments, **settings) as stopped:
        next(report for report in stopped if report["step"] >= step)
    return stopped


def files():
    return {path: path.read_bytes() for path in RUN.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("name", AGENTS)
def test_a_stopped_run_goes_on_from_its_whole_state_on_other_devices(name):
    first = stop_at(500, name, devices=2)
    with RUN.joinpath("metrics.jsonl").open("a") as log:
        log.write('{"step": 990}\n{"step": 99')  # as if killed some time after the checkpoint
    with trainer(name) as second:
        assert second.steps == first.steps
        for before, after in zip(first._components, second._components, strict=True):
            now, then = after.get_state(), before.get_state()
            assert_equal(*(vars(state) | {"replay": state.replay and state.replay()} for state in (now, then)))
        list(second)
    assert second.metrics == read_reports(RUN)
    assert second.metrics[: len(first.metrics)] == first.metrics
    for counter in ("step", "seconds"):
        assert (np.diff([report[counter] for report in second.metrics]) > 0).all()
    assert second.metrics[-1]["step"] == 1000
    assert second.metrics[-1]["updates"] > 1.7 * first.metrics[-1]["updates"]


@pytest.mark.parametrize("damaged", [False, True])
def test_replay_that_is_left_out_or_damaged_is_refilled(damaged):
    stop_at(500, "r2d2", checkpoint_replay=damaged)
    if damaged:
        os.truncate(next(RUN.glob("replay/*")), 5000)
    with trainer("r2d2") as resumed:
        reports = list(resumed)
    assert reports[0]["replay_size"] < 100 < reports[-1]["replay_size"]
    assert reports[-1]["updates"] > reports[0]["updates"]


def test_a_finished_run_is_left_alone_until_steps_is_raised():
    train("impala", Sampler, 100, out=RUN)
    before = files()
    assert train("impala", Sampler, 100, out=RUN).steps == 100
    with pytest.raises(oribi.OribiError, match="at step 100 already"):
        train("impala", Sampler, 50, out=RUN)
    assert files() == before
    extended = oribi.train(oribi.Impala(), Sampler, steps=150, out=RUN, workers=0, devices=1)  # The rest is as stored.
    assert extended.steps == 150


def test_conflicting_settings_are_shown_and_nothing_is_touched():
    train("impala", Sampler, out=RUN)
    before = files()
    with pytest.raises(oribi.OribiError, match=r"discount: 0.997 there, 0.5 here\n  seed: 0 there, 3 here"):
        train(AGENTS["impala"].replace(discount=0.5), Sampler, out=RUN, seed=3)
    with pytest.raises(oribi.OribiError, match="algorithm: 'Impala' there, 'R2D2' here"):
        train("r2d2", Sampler, out=RUN)
    with pytest.raises(oribi.OribiError, match="holds files that are not a run"):
        train("impala", Sampler, out=RUN / "checkpoints")
    assert files() == before


def test_a_second_trainer_on_one_folder_is_refused():
    with trainer(), pytest.raises(oribi.OribiError, match="Another trainer"):
        trainer()


def test_a_new_run_can_start_from_another_runs_weights():
    source = train("impala", Sampler, out="source")
    with trainer("ppo", init_from="source", seed=5) as fresh:
        assert fresh.steps == 0
        assert_array_equal(flat(fresh.policy.params), flat(source.policy.params))
    assert "init_digest" in RunFolder(RUN).read().run and "init_digest" not in RunFolder("source").read().run
    with pytest.raises(oribi.OribiError, match=r"does not fit this network.*needs \(9, 3\), and it has \(8, 3\)"):
        train("impala", Sampler, network=small_network(dense=(9,)), init_from="source")


def test_counters_keep_rising_past_two_to_the_31():
    stop_at(50)
    checkpoints = Checkpoints(RUN.resolve())
    latest = checkpoints.read_latest()
    checkpoints.add(Checkpoint(latest.progress | {"step": 2**31 - 10}, latest.arrays))
    run = train("impala", Sampler, 2**31 + 100, out=RUN, report_every=10)
    steps = [report["step"] for report in run.metrics if report["step"] > 1000]
    assert steps == sorted(set(steps)) and steps[0] > 2**31 - 10 and steps[-1] == 2**31 + 100


@pytest.mark.parametrize("damage", ["emptied", "flipped", "half written"])
def test_a_damaged_newest_checkpoint_loses_nothing_older(damage, caplog):
    older = stop_at(200)
    newest = RUN / "checkpoints" / str(stop_at(400).steps)
    if damage == "half written":
        newest.rename(f"{newest}.partial")
    for path in (path for path in newest.glob("state/**/d/*") if path.is_file()):
        path.write_bytes(
            b"" if damage == "emptied" else bytes(byte ^ (i % 97 == 50) for i, byte in enumerate(path.read_bytes()))
        )
    assert_array_equal(flat(oribi.load(RUN).params), flat(older.policy.params))
    assert ("damaged" in caplog.text) == (damage != "half written")
    with trainer() as resumed:
        assert resumed.steps == older.steps
        assert list(resumed)[-1]["step"] == 1000


def test_a_failed_save_is_loud_and_harms_no_earlier_one(monkeypatch, caplog):
    older = stop_at(200)

    def full_disk(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(oribi.OribiError, match=r"FAILED.*No space left"), trainer(checkpoint_seconds=0) as resumed:
        monkeypatch.setattr(os, "fsync", full_disk)
        list(resumed)
    assert "FAILED" in caplog.text
    assert os.listdir(RUN / "checkpoints") == [str(older.steps)]
    assert_array_equal(flat(oribi.load(RUN).params), flat(older.policy.params))


FAILING_DISK = """
import pathlib, resource, numpy as np, pytest, oribi
from oribi.experiments.storage.saving.checkpoints import Checkpoint, Checkpoints

checkpoints = Checkpoints(pathlib.Path("run").resolve())
arrays = {f"x{index}": np.random.default_rng(index).random(3000) for index in range(40)}
checkpoints.add(Checkpoint({"step": 1, "score": None}, arrays))
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # Only the arrays are larger.
with pytest.raises(OSError, match="File too large$"):
    checkpoints.add(Checkpoint({"step": 2, "score": None}, arrays))
assert checkpoints.read_latest().progress["step"] == 1
for path in pathlib.Path("run").glob("**/d/*"):
    path.write_bytes(b"")
with pytest.raises(oribi.OribiError, match="is damaged"):
    checkpoints.read(1)
"""


def test_arrays_that_fail_to_be_written_or_read_raise_one_error_and_print_nothing_later():
    result = subprocess.run([sys.executable, "-c", FAILING_DISK], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    assert os.listdir(RUN / "checkpoints") == ["1"]


def test_the_latest_and_the_best_are_kept():
    checkpoints = Checkpoints(RUN.resolve())
    for step, score in enumerate([1, 9, 3, None, 2, 4]):
        checkpoints.add(Checkpoint({"step": step, "score": score, "score_is_evaluation": False}, {"x": np.ones(1)}))
        checkpoints.prune(2, HostFiles(RUN, Hosts()))
    assert (checkpoints.steps(), checkpoints.steps_by_score()[0]) == ([5, 4, 1], 1)
