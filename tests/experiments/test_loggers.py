"""Metrics on the disk, in TensorBoard's format, and in Weights & Biases."""

import contextlib
import errno
import json
import struct
import sys
from pathlib import Path

import pytest
from tensorboardX.proto import event_pb2
from tensorboardX.record_writer import RecordWriter

import oribi
from oribi.errors import RunFailed
from oribi.experiments.loggers import _MetricsLogger
from oribi.experiments.storage.run_folder import cut_back_logs, read_reports
from oribi.runtime.hosts import Hosts
from support import train
from toy_envs import Counter, Sampler

RUN = Path("run")


def events():
    found = []
    for path in sorted(RUN.glob("tensorboard/*")):
        records = path.read_bytes()
        while records:
            (size,) = struct.unpack("<Q", records[:8])
            found.append(event_pb2.Event.FromString(records[12 : 12 + size]))
            records = records[16 + size :]
    return found


def event_steps():
    return [event.step for event in events() if event.summary.value]


def log_steps(first_step, steps):
    RUN.mkdir(exist_ok=True)
    log = _MetricsLogger(RUN, first_step)
    for step in steps:
        log.on_report({"step": step, "loss": 0.5}, Hosts())
    return log


def test_a_run_writes_the_same_metrics_as_lines_and_as_events():
    run = train("impala", Sampler, 100, out="run", report_every=50, evaluate_every=50, evaluation_episodes=2)
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert lines == run.metrics
    assert set(lines[-1]) >= {
        *("step", "seconds", "steps_per_second", "episode_return", "evaluation_return"),
        *("loss", "policy_loss", "value_loss"),
        *("entropy", "importance_ratio", "policy_lag", "explained_variance", "actor_wait", "learner_wait"),
    }
    assert sum("evaluation_return" in line for line in lines) == 2
    last = {value.tag: value.simple_value for value in events()[-1].summary.value} | {"step": events()[-1].step}
    assert last == pytest.approx(lines[-1], rel=1e-5)
    assert json.loads(Path("run/settings.json").read_text())["agent"]["discount"] == 0.997  # from the preset


def test_events_have_the_bytes_of_tensorboardxs_own_writer():
    log_steps(0, [1, 2])
    writer = RecordWriter("theirs")
    for event in events():
        writer.write(event.SerializeToString())
    writer.close()
    assert next(RUN.glob("tensorboard/*")).read_bytes() == Path("theirs").read_bytes()
    assert events()[0].file_version == "brain.Event:2"


def test_a_resumed_run_has_no_step_twice_and_no_evaluation_of_a_step_that_it_takes_again():
    log_steps(0, [1, 2, 3, 4])
    with next(RUN.glob("tensorboard/*")).open("ab") as file:
        file.write(b"half a record")
    (RUN / "evaluation.json").write_text('{"step": 4}')
    cut_back_logs(RUN, 4)
    assert event_steps() == [1, 2, 3, 4] and (RUN / "evaluation.json").exists()
    cut_back_logs(RUN, 2)
    log_steps(2, [3, 4, 5])
    assert event_steps() == [report["step"] for report in read_reports(RUN)] == [1, 2, 3, 4, 5]
    assert not (RUN / "evaluation.json").exists()


def test_a_failure_of_tensorboard_is_told_once_and_its_log_catches_up(caplog):
    RUN.mkdir()
    (RUN / "tensorboard").touch()
    log = log_steps(0, [1, 2])
    assert caplog.text.count("Cannot write run/tensorboard") == 1 and len(read_reports(RUN)) == 2
    (RUN / "tensorboard").unlink()
    log.on_report({"step": 3, "loss": 0.5}, Hosts())
    assert event_steps() == [1, 2, 3]


def test_a_line_that_is_half_written_is_written_whole_before_the_last_checkpoint(monkeypatch):
    log, open_file = log_steps(0, [1]), Path.open

    @contextlib.contextmanager
    def losing_the_end(path, mode):
        with open_file(path, mode) as file:
            yield file
            file.truncate(file.tell() - 5)
        raise OSError(errno.ENOSPC, "No space left")

    with monkeypatch.context() as patch, pytest.raises(RunFailed, match=r"metrics\.jsonl: No space left"):
        patch.setattr(Path, "open", losing_the_end)
        log.on_report({"step": 2, "loss": 0.5}, Hosts())
    log.on_stop({}, alone=False)
    assert event_steps() == [report["step"] for report in read_reports(RUN)] == [1, 2]


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """wandb writes to the disk alone: no server, no crash reports, no probing of the machine."""
    variables = {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}
    variables |= {"BASE_URL": "http://127.0.0.1:9", **{f"{kind}_DIR": tmp_path for kind in ("CONFIG", "CACHE", "DATA")}}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    yield
    sys.modules["wandb"].teardown()


def stored_records(path):
    """Reads wandb's log: a header, then blocks of 32 KiB with records that may span them."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, parts = path.read_bytes(), 7, b""
    while position < len(data):
        position += -position % 32768 if -position % 32768 < 7 else 0
        size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        parts, position = parts + data[position + 7 : position + 7 + size], position + 7 + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def test_a_resumed_run_sends_every_report_under_one_id(offline):
    for steps in (50, 100):
        run = train("impala", Counter, steps, out="run", wandb_project="toys")
    records = [record for path in Path("run").glob("wandb/offline-*/*.wandb") for record in stored_records(path)]
    (identity,) = {(record.run.project, record.run.run_id) for record in records if record.HasField("run")}
    assert identity[0] == "toys"
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    sent = sorted(({name: row[name] for name in row if name[0] != "_"} for row in rows), key=lambda row: row["step"])
    assert sent == run.metrics


def test_without_wandb_the_run_is_refused_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(oribi.OribiError, match="wandb_project needs wandb, which is not installed"):
        train("impala", Counter, out="run", wandb_project="toys")
    assert not Path("run").exists()
