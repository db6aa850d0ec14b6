"""`oribi sweep`: runs side by side, each in a process with its own share of the cores and GPUs."""

import collections
import dataclasses
import os
import shlex
import subprocess
import sys
import time
from typing import Any

from oribi.errors import OribiError, RunFailed
from oribi.experiments.cli import COMMANDS, sweep_worker
from oribi.experiments.logs.metrics_log import read_reports
from oribi.experiments.settings import arguments
from oribi.experiments.storage.run_folder import locked
from oribi.experiments.sweeps.sweep_file import SUITES, Job, read_sweep
from oribi.experiments.training.signals import EXIT_FAILED, EXIT_REFUSED, StopSignals, stop_for
from oribi.runtime.placement import allowed_cores
from oribi.settings import Count, PositiveCount, Settings

LOG = "train.log"
_COUNT_GPUS = "import jax; print(sum(device.platform == 'gpu' for device in jax.local_devices()))"


class SweepOptions(Settings):
    jobs: PositiveCount | None = None
    """Runs at a time. By default one for each GPU or, without any, for each core."""
    index: Count | None = None
    """Train only this run of the list, from 0, as one task of a SLURM array does."""

    @classmethod
    def _title(cls) -> str:
        return "The sweep"


@dataclasses.dataclass(frozen=True)
class Slot:
    cores: list[int]
    gpus: list[str]
    neighbours: int  # runs that share those GPUs, this one included

    def environment(self) -> dict[str, str]:
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {}
        # JAX would take three quarters of a GPU's memory for the first run.
        return variables | ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if self.neighbours > 1 else {})


def run_sweep(words: list[str]) -> None:
    parser = arguments.Parser("sweep", COMMANDS["sweep"])
    parser.epilog = f"Suites that may stand among the envs: {', '.join(SUITES)}."
    parser.add_argument("file", help="A TOML file with agents, envs, seeds and any settings of oribi train.")
    parser.add_argument("--out", help="The sweep's folder. By default, the file's out, or runs/NAME for NAME.toml.")
    parser.add_argument("--list", action="store_true", help="Print each run's index, state and command, and stop.")
    groups: arguments.Groups = {"sweep": SweepOptions}
    parser.add_settings(groups)
    values = parser.read(words, groups)
    file, out, only_list = (values.pop(name) for name in ("file", "out", "list"))
    options = SweepOptions(**values)
    root, jobs = read_sweep(file, out)
    if options.index is not None and options.index >= len(jobs):
        raise OribiError(f"{file} has {len(jobs)} runs, so --index goes from 0 to {len(jobs) - 1}.")
    if only_list:
        for index, job in enumerate(jobs):
            state = "finished" if _is_finished(job) else "begun" if job.folder.exists() else "waiting"
            print(f"{index:<4} {state:<9} {shlex.join(['oribi', 'train', *job.words, f'--out={job.folder}'])}")
    elif options.index is not None:
        sweep_worker.train(jobs[options.index].folder, jobs[options.index].words)
    else:
        with locked(root, "sweep"):
            _run_all(jobs, options.jobs)
        _say(f"All {len(jobs)} runs are finished. Next: oribi report {shlex.quote(str(root))}")


def share_out(cores: list[int], gpus: list[str], count: int) -> list[Slot]:
    """Each slot gets some of the cores and GPUs to itself or, where there are too few, one of them in turn."""

    def share(items: list[Any], slot: int) -> list[Any]:
        start, stop = (len(items) * edge // count for edge in (slot, slot + 1))
        return items[start : max(stop, start + 1)]

    return [Slot(share(cores, slot), share(gpus, slot), -(-count // len(gpus)) if gpus else 1) for slot in range(count)]


def _run_all(jobs: list[Job], at_a_time: int | None) -> None:
    waiting = collections.deque(job for job in jobs if not _is_finished(job))
    if not waiting:
        return
    cores, gpus = sorted(allowed_cores()), _find_gpus()
    free = share_out(cores, gpus, min(len(waiting), at_a_time or len(gpus or cores)))
    done = len(jobs) - len(waiting)
    _say(
        f"{len(jobs)} runs, {done} of them finished. {len(free)} at a time on {len(cores)} cores and {len(gpus)} GPUs."
    )
    _say(f"Each run writes to {LOG} in its folder. Ctrl-C saves them, and the same command goes on.")
    running: dict[subprocess.Popen[bytes], tuple[Job, Slot]] = {}
    failed = 0
    signals = StopSignals()
    signals.install()
    try:
        with signals.deferred():
            while (waiting or running) and not signals.received:
                if waiting and free:
                    job, slot = waiting.popleft(), free.pop()
                    running[_start(job, slot)] = job, slot
                    continue
                time.sleep(0.05)
                for process in [process for process in running if process.poll() is not None]:
                    job, slot = running.pop(process)
                    process.communicate()
                    free.append(slot)
                    done, failed = done + 1, failed + (not _is_finished(job))
                    _say(f"[{done}/{len(jobs)}] {_outcome(job, process.returncode)}")
    finally:
        try:
            _stop(list(running))
        finally:
            signals.uninstall()
    if signals.received:
        raise stop_for(signals.received)
    if failed:
        raise RunFailed(f"{failed} of {len(jobs)} runs failed. The same command tries them again.")


def _start(job: Job, slot: Slot) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", sweep_worker.__name__, ",".join(map(str, slot.cores)), job.folder, *job.words]
    try:
        job.folder.mkdir(parents=True, exist_ok=True)
        with (job.folder / LOG).open("ab") as log:
            # In a session of its own, a run is not sent the terminal's Ctrl-C on top of our request to stop.
            return subprocess.Popen(
                command,  # type: ignore[arg-type]
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | slot.environment(),
                start_new_session=True,
            )
    except OSError as error:
        raise RunFailed(f"Cannot start the run in {job.folder}: {error.strerror}.") from None


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    if processes:
        _say(f"Saving {len(processes)} run(s).")
    for process in processes:
        assert process.stdin
        process.stdin.close()
    for process in processes:
        process.wait()


def _outcome(job: Job, code: int) -> str:
    if _is_finished(job):
        last = (read_reports(job.folder) or [{}])[-1]
        scores = [f", {name} {last[name]:,.2f}" for name in ("episode_return", "evaluation_return") if name in last]
        return f"{job.folder}: {last.get('seconds', 0):,.0f} s{''.join(scores)}"
    log = (job.folder / LOG).read_text(errors="replace")
    said = log.rpartition("oribi: ")[2] if code == EXIT_REFUSED else log.strip().rpartition("\n")[2]
    cause = said.strip() if code in (EXIT_FAILED, EXIT_REFUSED) else f"It was stopped, with exit code {code}."
    return f"FAILED, see {job.folder / LOG}: {cause}"


def _is_finished(job: Job) -> bool:
    return sweep_worker.is_finished(job.folder, job.words)


def _find_gpus() -> list[str]:
    """Asks JAX in another process, so that this one holds no GPU memory."""
    variables = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    answer = subprocess.run([sys.executable, "-c", _COUNT_GPUS], env=variables, capture_output=True, text=True)
    if answer.returncode:
        raise OribiError(f"JAX does not start here: {answer.stderr.strip().splitlines()[-1:]}")
    count, visible = int(answer.stdout.split()[-1]), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(gpu) for gpu in range(count)]


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
