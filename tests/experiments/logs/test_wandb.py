import json
import sys
from pathlib import Path

import pytest

import oribi
from support import train
from toy_envs import Counter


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
    with pytest.raises(oribi.OribiError, match="pip install wandb"):
        train("impala", Counter, out="run", wandb_project="toys")
    assert not Path("run").exists()
