import json
from pathlib import Path

import pytest

from oribi.experiments.reports import report as files
from support import ROOT


def store_run(
    score,
    env="CartPole-v1",
    seed=0,
    protocol=None,
    kwargs=None,
    until=100,
    algorithm="impala",
    steps=100,
    extra=None,
    **agent,
):
    """A run with 4 envs whose return rises in a line from 0 to `score`. `extra` goes into its settings.json."""
    folder = Path("runs", str(len(list(Path().glob("runs/*")))))
    folder.mkdir(parents=True)
    record = json.loads((ROOT / "tests/releases/stored_runs/1" / algorithm / "settings.json").read_text())
    record |= {"env": {"name": env, "backend": "envpool", "atari_protocol": protocol}, "env_kwargs": kwargs or {}}
    record |= {"agent": record["agent"] | agent, "run": record["run"] | {"seed": seed, "steps": steps}}
    (folder / "settings.json").write_text(json.dumps(record | {"given": list(agent)} | (extra or {})))
    lines = [
        {"step": percent * steps // 100, "seconds": percent / 10, "episode_return": score * percent / 100}
        for percent in range(0, until + 1, 10)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 1')
    return folder


@pytest.fixture
def store():
    return store_run


@pytest.fixture
def without_figures(monkeypatch):
    """They take most of a report's time."""
    monkeypatch.setattr(files, "draw_figures", lambda *_: None)
