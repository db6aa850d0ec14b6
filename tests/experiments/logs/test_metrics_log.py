"""Reports on the disk."""

import json
import struct
from pathlib import Path

import pytest
from tensorboardX.proto import event_pb2

from support import train


def test_a_run_writes_the_same_metrics_as_lines_and_as_events():
    run = train("impala", "CartPole-v1", 500, out="run", evaluate_every=250, evaluation_episodes=2)
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert lines == run.metrics
    assert set(lines[-1]) >= {
        *(
            "step",
            "seconds",
            "steps_per_second",
            "episode_return",
            "evaluation_return",
            "loss",
            "policy_loss",
            "value_loss",
        ),
        *("entropy", "importance_ratio", "policy_lag", "explained_variance", "actor_wait", "learner_wait"),
    }
    assert sum("evaluation_return" in line for line in lines) == 2
    records, events = next(Path("run/tensorboard").iterdir()).read_bytes(), []
    while records:
        (size,) = struct.unpack("<Q", records[:8])
        events.append(event_pb2.Event.FromString(records[12 : 12 + size]))
        records = records[16 + size :]
    last = {value.tag: value.simple_value for value in events[-1].summary.value} | {"step": events[-1].step}
    assert last == pytest.approx(lines[-1], rel=1e-5)
    assert json.loads(Path("run/settings.json").read_text())["agent"]["discount"] == 0.997  # from the preset
