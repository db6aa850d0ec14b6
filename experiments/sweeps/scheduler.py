"""Runs side by side, each in a process with its own share of the cores and GPUs."""

import collections
import contextlib
import pickle
import subprocess
import sys
import time
from typing import IO

from oribi.errors import RunFailed
from oribi.experiments.signals import EXIT_FAILED, EXIT_REFUSED, StopSignals, stop_for
from oribi.experiments.storage.run_folder import read_reports
from oribi.experiments.sweeps.jobs import LOG, Job, append_to_log, bundle
from oribi.experiments.sweeps.slots import Slot, share_out
from oribi.experiments.terminal import say
from oribi.runtime.hardware.machine import allowed_cores
from oribi.runtime.hardware.platform import find_gpus

_WORKER = "oribi.experiments.cli.workers.sweep_worker"
_POLL_SECONDS = 0.05


def run_all(jobs: list[Job], at_a_time: int | None) -> None:
    """Trains the jobs that are not finished in worker processes. Raises if any fails."""
    waiting = collections.deque(bundle([job for job in jobs if not job.is_finished()]))
    if not waiting:
        return
    cores, gpus = sorted(allowed_cores()), find_gpus()
    free = share_out(cores, gpus, min(len(waiting), at_a_time or len(gpus or cores)))
    done, failed = len(jobs) - sum(map(len, waiting)), 0
    say(f"{len(jobs)} runs, {done} of them finished. {len(free)} at a time on {len(cores)} cores and {len(gpus)} GPUs.")
    say(f"Each run writes to {LOG} in its folder. Ctrl-C saves them, and the same command goes on.")
    running: dict[subprocess.Popen[bytes], tuple[list[Job], Slot]] = {}
    with StopSignals() as signals, signals.deferred():
        try:
            while (waiting or running) and not signals.received:
                if waiting and free:
                    together, slot = waiting.popleft(), free.pop()
                    running[_start_with_a_log(together, slot)] = together, slot
                    continue
                time.sleep(_POLL_SECONDS)
                for process in [process for process in running if process.poll() is not None]:
                    together, slot = running.pop(process)
                    process.communicate()
                    free.append(slot)
                    for job in together:
                        done, failed = done + 1, failed + (not job.is_finished())
                        say(f"[{done}/{len(jobs)}] {_outcome(job, process.returncode)}")
        finally:
            if running:
                say(f"Saving {len(running)} run(s).")
            _stop(list(running))
    if signals.received:
        raise stop_for(signals.received)
    if failed:
        raise RunFailed(f"{failed} of {len(jobs)} runs failed. The same command tries them again.")


def run_one(job: Job) -> int:
    """Trains a job in a worker that has this process's cores, GPUs and output. Returns the worker's exit code."""
    with StopSignals() as signals, signals.deferred():
        process = _start([job], Slot(sorted(allowed_cores()), [], 1), log=None)
        try:
            while process.poll() is None and not signals.received:
                time.sleep(_POLL_SECONDS)
        finally:
            _stop([process])
    if signals.received:
        raise stop_for(signals.received)
    return process.returncode if process.returncode >= 0 else 128 - process.returncode  # as a shell reports a signal


def _start_with_a_log(together: list[Job], slot: Slot) -> subprocess.Popen[bytes]:
    first, *others = together
    try:
        first.folder.mkdir(parents=True, exist_ok=True)
        for other in others:
            append_to_log(other, f"It trains in one process with others, which writes to {first.folder / LOG}.")
        with (first.folder / LOG).open("ab") as log:
            return _start(together, slot, log)
    except OSError as error:
        raise RunFailed(f"Cannot start the run in {first.folder}: {error.strerror}.") from None


def _start(together: list[Job], slot: Slot, log: IO[bytes] | None) -> subprocess.Popen[bytes]:
    arguments = together[0].all_words() if len(together) == 1 else []
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", _WORKER, ",".join(map(str, slot.cores)), *arguments],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        env=slot.environment(),
        start_new_session=True,  # The terminal's Ctrl-C would otherwise come on top of our request to stop.
    )
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):  # A worker that has died is reported by its exit code.
        process.stdin.write(pickle.dumps(together))
    return process


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        assert process.stdin
        process.stdin.close()
    for process in processes:
        process.wait()


def _outcome(job: Job, code: int) -> str:
    if job.is_finished():
        last = (read_reports(job.folder) or [{}])[-1]
        scores = [f", {name} {last[name]:,.2f}" for name in ("episode_return", "evaluation_return") if name in last]
        return f"{job.folder}: {last.get('seconds', 0):,.0f} s{''.join(scores)}"
    log = (job.folder / LOG).read_text(errors="replace").strip()
    if code in (0, EXIT_REFUSED):  # With 0, others that it was trained with may have finished.
        cause = log.rpartition("oribi: ")[2]
    elif code == EXIT_FAILED:
        cause = log.rpartition("\n")[2]
    else:
        cause = f"It was stopped, with exit code {code}."
    return f"FAILED, see {job.folder / LOG}: {cause.strip()}"
