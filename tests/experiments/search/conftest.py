import json
import math
from pathlib import Path

import pytest

from oribi.errors import RunFailed
from oribi.experiments import cli
from oribi.experiments.cli import sweep
from oribi.experiments.jobs import Job
from oribi.experiments.search import run
from oribi.experiments.storage.run_folder import read_reports


class Pretence:
    """Trains in no time. Each stage adds to a run's return, and adds most at a learning rate of 0.001."""

    def __init__(self, monkeypatch):
        self.jobs, self.fails, self.interrupt_at = [], lambda rate, job: False, None
        monkeypatch.setattr(sweep, "run_all", self.run_all)
        monkeypatch.setattr(run, "save_figure", lambda draw, path: None)
        monkeypatch.setattr(Job, "edits", lambda job: [])  # These runs have no real record.

    def search(self, text, out="out"):
        """The exit code, and the stored trials."""
        Path("search.toml").write_text(text)
        code, record = cli.run(["search", "search.toml", "--out", out]), Path(out, "search.json")
        return code, json.loads(record.read_text())["trials"] if record.exists() else []

    def run_all(self, jobs, at_a_time):
        for job in (job for job in jobs if not job.is_finished()):
            if len(self.jobs) == self.interrupt_at:
                self.interrupt_at = None
                raise KeyboardInterrupt
            self.jobs.append(job)
            self.train(job)
        if not all(job.is_finished() for job in jobs):
            raise RunFailed("Some runs failed.")

    def train(self, job):
        rate = job.changes.get("learning_rate", job.settings["learning_rate"])
        job.out.mkdir(parents=True, exist_ok=True)
        if self.fails(rate, job):
            return
        last = (read_reports(job.out) or [{"step": 0, "episode_return": job.settings["seed"]}])[-1]
        step = round(1000 * job.until)
        gain = (step - last["step"]) * (1 - abs(3 + math.log10(rate)) / 10)
        with (job.out / "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": step, "episode_return": last["episode_return"] + gain}), file=file)
        (job.out / "settings.json").write_text(json.dumps(job.settings))
        (job.out / "checkpoints" / str(step)).mkdir(parents=True, exist_ok=True)
        job.mark_finished()


@pytest.fixture
def pretence(monkeypatch):
    return Pretence(monkeypatch)
