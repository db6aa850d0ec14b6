"""`oribi sweep`."""

import shlex
from pathlib import Path

from oribi.envs.lookup import SUITES
from oribi.errors import OribiError
from oribi.experiments.cli import COMMANDS
from oribi.experiments.flags import Parser
from oribi.experiments.jobs import Job, leaving_gpus_alone, prepare_folders, refuse_edits, run_all, run_one
from oribi.experiments.storage.run_folder import locked
from oribi.experiments.sweep import read_sweep
from oribi.experiments.terminal import say
from oribi.settings import Count, PositiveCount, Settings


class SweepSettings(Settings):
    """The command's own flags."""

    jobs: PositiveCount | None = None
    """Runs at a time. By default one for each GPU or, without any, for each core."""
    index: Count | None = None
    """Train only this run of the list, from 0, as one task of a SLURM array does."""

    @classmethod
    def _title(cls) -> str:
        return "The sweep"


def run(words: list[str]) -> None:
    """Carries out the command."""
    parser = Parser("sweep", COMMANDS["sweep"])
    parser.epilog = f"Suites that may stand among the envs: {', '.join(SUITES)}."
    parser.add_argument("file", help="A TOML file with agents, envs, seeds and any settings of oribi train.")
    parser.add_argument("--out", help="The sweep's folder. By default, the file's out, or runs/NAME for NAME.toml.")
    parser.add_argument("--list", action="store_true", help="Print each run's index, state and command, and stop.")
    values = parser.read(words, {"sweep": SweepSettings})
    file, out, only_list = (values.pop(name) for name in ("file", "out", "list"))
    settings = SweepSettings(**values)
    with leaving_gpus_alone():
        root, jobs = read_sweep(file, out)
    if settings.index is not None and settings.index >= len(jobs):
        raise OribiError(f"{file} has {len(jobs)} runs, so --index goes from 0 to {len(jobs) - 1}.")
    if only_list:
        for index, job in enumerate(jobs):
            print(f"{index:<4} {_state(job):<9} {shlex.join(['oribi', 'train', *job.all_words()])}")
    elif settings.index is not None:
        if _check_unfinished(root, [jobs[settings.index]]):
            raise SystemExit(run_one(jobs[settings.index]))
        say(f"{jobs[settings.index].folder} is finished.")
    else:
        with locked(root, "sweep"):
            _check_unfinished(root, jobs)
            run_all(jobs, settings.jobs)
        say(f"All {len(jobs)} runs are finished. Next: oribi report {shlex.quote(str(root))}")


def _check_unfinished(root: Path, jobs: list[Job]) -> list[Job]:
    """Returns the jobs that are left to train. Raises if their folders cannot go on as the file says."""
    unfinished = [job for job in jobs if not job.is_finished()]
    prepare_folders(root, unfinished)
    refuse_edits(unfinished)
    return unfinished


def _state(job: Job) -> str:
    if job.is_finished():
        return "finished"
    return "begun" if job.folder.exists() else "waiting"
