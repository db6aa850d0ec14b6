"""A log on the disk that is open only while it is written, and loses nothing to a write that fails.

The listener that warns, at the end of a run, of what should have happened and never did.

Reports on the disk: metrics.jsonl and TensorBoard events.

The listener that writes a line for every game.

Progress on standard error: a bar on a terminal, and plain lines elsewhere.

The listener that says why a run is not learning, once for each reason.

Reports for Weights & Biases.

The listener that says where a run's time went, and what to change.
"""

import contextlib
import datetime
import importlib.util
import json
import logging
import os
import sys
import time
import uuid
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from oribi.errors import OribiError, RunFailed
from oribi.experiments.diagnostics import Diagnosis
from oribi.experiments.storage import logs as event_files
from oribi.experiments.storage.record import Record
from oribi.experiments.storage.run_folder import EPISODES_FOLDER, METRICS_FILE, replace_end
from oribi.experiments.terminal import say
from oribi.runtime.devices import Layout
from oribi.runtime.episodes import EpisodeTracker, FinishedEpisodes
from oribi.runtime.hosts import Hosts
from oribi.runtime.loop import Components, Listener, Report

_log = logging.getLogger("oribi")


class LogFile:
    """Keeps what is added until a flush succeeds. `header` begins the file if it is new."""

    def __init__(self, path: Path, header: bytes = b"") -> None:
        self.path, self._header = path, header
        self._unwritten = bytearray()
        self._sound_size: int | None = None  # the file's size before a write that failed
        self._has_warned = False

    def add(self, data: bytes) -> None:
        """Adds whole entries, for the next flush."""
        self._unwritten += data

    def flush(self) -> None:
        """Appends all that was added, in place of any part of it that an earlier try has left."""
        try:
            self.path.parent.mkdir(exist_ok=True)
            if self._sound_size is not None:
                os.truncate(self.path, self._sound_size)
            with self.path.open("ab") as file:
                self._sound_size = file.tell()
                file.write(self._unwritten if self._sound_size else self._header + self._unwritten)
        except OSError as error:
            raise RunFailed(f"Cannot write {self.path}: {error.strerror}. Free some space and resume.") from None
        self._unwritten, self._sound_size = bytearray(), None

    def flush_or_warn(self) -> None:
        """Flushes anything that is unwritten. A failure is no error, and the first one gets a warning."""
        try:
            if self._unwritten:
                self.flush()
        except RunFailed as error:
            if not self._has_warned:
                _log.warning(f"{error} That log lacks its latest entries.")
            self._has_warned = True


class SilenceWarnings(Listener):
    """It looks for a first update, and for each of `info_keys`."""

    def __init__(self, total_steps: int, info_keys: tuple[str, ...], earlier: list[Report]) -> None:
        self._total_steps = total_steps
        self._unseen = [key for key in info_keys if not any(f"info/{key}" in report for report in earlier)]

    def on_report(self, report: Report, hosts: Hosts) -> None:
        self._unseen = [key for key in self._unseen if f"info/{key}" not in report]
        if report["step"] < self._total_steps:
            return
        if not report["updates"]:
            _log.warning("The run ended before its first update. Raise steps, or lower num_envs or replay_min_size.")
        for key in self._unseen:
            _log.warning(f"info_keys names {key!r}, but no step's info had that key, or no episode has ended.")


class MetricsLog(Listener):
    """Writes each report to both logs. Training goes on without TensorBoard's, which catches up when it can."""

    def __init__(self, run: Path, first_step: int) -> None:
        self._lines = LogFile(run / METRICS_FILE)
        self._events = LogFile(event_files.new_path(run), event_files.header(first_step))
        self._last_line = ""
        self._lines.flush()

    def on_report(self, report: Report, hosts: Hosts) -> None:
        self._last_line = json.dumps(report) + "\n"
        self._lines.add(self._last_line.encode())
        self._write_events(report)
        self._lines.flush()

    def on_addition(self, report: Report, added: dict[str, float]) -> None:
        line = json.dumps(report) + "\n"
        self._lines.flush()
        replace_end(self._lines.path, self._last_line, line)  # A step has one line.
        self._last_line = line
        self._write_events(added | {"step": report["step"]})

    def on_stop(self, last_report: Report, alone: bool) -> None:
        self._lines.flush_or_warn()
        self._events.flush_or_warn()

    def _write_events(self, report: Report) -> None:
        self._events.add(event_files.encode_report(report))
        self._events.flush_or_warn()


_HEADER = b"step,length,return,task,env\n"
_LINE = "%d,%d,%.9g,%d,%d\n"


class EpisodeLog(Listener):
    """Each host has a file of its own. A game's step is the run's count after the round in which it ended."""

    def __init__(self, run: Path, episodes: EpisodeTracker, layout: Layout) -> None:
        self._file = LogFile(run / EPISODES_FOLDER / f"host-{layout.hosts.rank}.csv", _HEADER)
        self._first_env = layout.hosts.rank * layout.num_envs
        episodes.watch(self._add)

    def on_report(self, report: Report, hosts: Hosts) -> None:
        self._file.flush()

    def on_stop(self, last_report: Report, alone: bool) -> None:
        self._file.flush_or_warn()

    def _add(self, games: FinishedEpisodes) -> None:
        columns = games.run_steps, games.lengths, games.scores, games.tasks, self._first_env + games.envs
        self._file.add((_LINE * len(games.envs) % tuple(np.column_stack(columns).ravel().tolist())).encode())


_SECONDS_BETWEEN_LINES = 5.0


class Display(Listener):
    """For a run of `total` steps that is now at `start`. A quiet one shows nothing."""

    def __init__(self, total: int, start: int, quiet: bool) -> None:
        self._total, self._quiet = total, quiet
        self._status, self._last_line = "", 0.0
        self._bar: Any = None
        if not quiet and sys.stderr.isatty():
            self._bar = _make_bar()
            self._task = self._bar.add_task("", total=total, completed=start)

    def say(self, text: str) -> None:
        """Prints a message."""
        if not self._quiet:
            say(text)

    def on_round(self, steps: int) -> None:
        if self._bar:
            with contextlib.suppress(OSError):  # The terminal may be gone.
                self._bar.start()
            self._bar.update(self._task, completed=steps, description=self._status)

    def on_report(self, report: Report, hosts: Hosts) -> None:
        step, rate = report["step"], report["steps_per_second"]
        score = f"{report['episode_return']:,.2f}" if "episode_return" in report else "-"
        self._status = f"return {score}  {rate:,.0f} steps/s"
        self.on_round(step)
        if not self._bar and (step == self._total or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES):
            self._last_line = time.monotonic()
            left = datetime.timedelta(seconds=round((self._total - step) / max(rate, 1e-3)))
            self.say(f"step {step:,}/{self._total:,}  {self._status}  {left} left")

    def on_stop(self, last_report: Report, alone: bool) -> None:
        self.close()  # so that what later listeners print comes below the bar

    def close(self) -> None:
        if self._bar:
            with contextlib.suppress(OSError):
                self._bar.stop()


def _make_bar() -> Any:
    from rich import console, progress

    return progress.Progress(
        progress.BarColumn(),
        "{task.completed:,.0f}/{task.total:,} steps",
        "{task.description}",
        progress.TimeRemainingColumn(),
        "left",
        console=console.Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=False,
    )


def format_rows(rows: dict[str, str]) -> str:
    """Lines of a label and its text, in two columns."""
    indent = max(12, *map(len, rows))
    return "\n".join(f"{label:<{indent}}  {text}" for label, text in rows.items())


_PATIENCE = 0.2  # the share of a run in which it says nothing


class Advice(Listener):
    """`settings` are the agent's. `name` tells the run from any others that train beside it."""

    def __init__(self, name: str, settings: Mapping[str, Any], total_steps: int, earlier: list[Report]) -> None:
        self._name, self._settings, self._first_step = name, settings, _PATIENCE * total_steps
        self._diagnosis, self._said = Diagnosis(), set[str]()
        for report in earlier:
            self._diagnosis.add(report)

    def on_report(self, report: Report, hosts: Hosts) -> None:
        self._diagnosis.add(report)
        if report["step"] < self._first_step:
            return
        for kind, line in self._diagnosis.faults(self._settings).items():
            if kind not in self._said:
                self._said.add(kind)
                _log.warning(f"{self._name}, step {report['step']:,}: {line}")


def require_wandb() -> None:
    """Raises if it is not installed."""
    # wandb leaves a folder of its own name wherever it has run. That would pass for a package, but has no origin.
    if not getattr(importlib.util.find_spec("wandb"), "origin", None):
        raise OribiError("wandb_project needs Weights & Biases, which is not installed: pip install wandb.")


class WandbLog(Listener):
    """A resumed run goes on under the same id. The account and the mode come from wandb's own variables."""

    def __init__(self, project: str, record: Record, folder: Path | None) -> None:
        import wandb

        run_id = uuid.uuid4().hex[:12]
        if folder:
            with contextlib.suppress(FileExistsError), (folder / ".wandb-id").open("x") as file:
                file.write(run_id)
            run_id = (folder / ".wandb-id").read_text()
        name = f"{record.algorithm} {record.env.name} seed {record.run['seed']}"
        try:
            self._run: Any = wandb.init(
                project=project, name=name, id=run_id, resume="allow", dir=folder, reinit="create_new"
            )
            self._run.config.update(record.to_json(), allow_val_change=True)
            # wandb's own step cannot go back, as a run does when it resumes from an earlier checkpoint.
            self._run.define_metric("*", step_metric="step")
        except wandb.Error as error:
            raise OribiError(
                f"Weights & Biases did not start: {error} Run wandb login, or set WANDB_MODE=offline."
            ) from None

    def on_report(self, report: Report, hosts: Hosts) -> None:
        self._send(report)

    def on_addition(self, report: Report, added: dict[str, float]) -> None:
        self._send(added | {"step": report["step"]})

    def _send(self, report: Report) -> None:
        if self._run is None:
            return
        try:
            self._run.log(dict(report))
        except Exception as error:
            self._run = None
            _log.warning(f"Weights & Biases failed, and training goes on without it: {error}")

    def close(self) -> None:
        if self._run:
            self._run.finish()


_ACTIVITIES = {
    "env": "stepping envs",
    "inference": "choosing actions",
    "scan": "envs and actions in one compiled call",
    "transfer": "sending and receiving",
    "starting": "starting or being replaced",
    "learn": "updating",
    "compiled": "acting and updating in one compiled loop",
    "batching": "making batches",
    "overlapped batching": "making batches during an update",
    "other": "reports, evaluation and checkpoints",
}
_WAITING = {"actor": "waiting for the learner", "learner": "waiting for unrolls"}
_ADVICE = {
    "env": "The envs set the pace. Give them more cores with workers, or overlap them with actors=2.",
    "inference": "Choosing actions sets the pace. Raise num_envs to serve more envs a call, or use actor_devices.",
    "scan": "The actors set the pace. Raise num_envs, or raise actors if there are idle cores.",
    "learn": "The learner sets the pace. Add devices, use a smaller network or fewer passes, or try bfloat16 on a GPU.",
    "compiled": "The devices set the pace. Raise num_envs and batch_size together, or use a smaller network.",
    "batching": "Making batches sets the pace. Use fewer and longer unrolls, or lower any replay_ratio.",
    "other": "Bookkeeping sets the pace. Raise report_every, evaluate_every or checkpoint_seconds.",
}
_MORE_ACTORS = "Raise remote_actors and num_envs, or set pacing='free' if one actor is far slower than the median."
_ADVICE_FOR_A_FLEET = {
    "env": f"The envs set the pace. {_MORE_ACTORS}",
    "inference": f"Choosing actions sets the pace. {_MORE_ACTORS}",
    "scan": f"The actors set the pace. {_MORE_ACTORS}",
    "transfer": "Sending and receiving sets the pace. Make each call do more, with more envs or longer unrolls.",
    "starting": "Starting actors took the most time. Profile a longer run, and see the warnings if any were replaced.",
}


class Profile(Listener):
    """It leaves out the first round, which includes compiling."""

    def __init__(self, components: Components) -> None:
        self._components, self._seconds = components, components.seconds
        self._after_first_round: dict[str, Counter[str]] | None = None

    def on_round(self, steps: int) -> None:
        if self._after_first_round is None:
            self._after_first_round = self._seconds()

    def on_stop(self, last_report: Report, alone: bool) -> None:
        now = self._seconds()
        before = self._after_first_round or now
        fleet = {label: text for component in self._components for label, text in component.profile().items()}
        say(_describe({role: now[role] - before[role] for role in now}, fleet))


def _describe(seconds: dict[str, Counter[str]], fleet: dict[str, str]) -> str:
    if not all(seconds.values()):
        return "The run was too short to profile."
    rows = {
        role: ", ".join(f"{part / spent.total():.0%} {_name(name, role)}" for name, part in spent.most_common())
        for role, spent in seconds.items()
    }
    busiest = min(seconds.values(), key=lambda spent: spent["wait"] / spent.total())
    advice = _ADVICE | _ADVICE_FOR_A_FLEET if fleet else _ADVICE
    longest = next((name for name, _ in busiest.most_common() if name in advice), None)
    return format_rows(rows | fleet | ({"advice": advice[longest]} if longest else {}))


def _name(activity: str, role: str) -> str:
    return _WAITING[role] if activity == "wait" else _ACTIVITIES[activity]
