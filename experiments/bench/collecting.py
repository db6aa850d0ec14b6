"""Running the groups of probes, each in a process of its own, within a limit of time."""

import itertools
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterator

from oribi.experiments.bench import probes


def collect(
    worker: str, seconds: float, devices: int | None, time_limit: float | None
) -> Generator[probes.Finding, None, None]:
    """Every finding as it comes, from processes of the module `worker`. One that crashes or is cut off says so."""
    began, count = time.monotonic(), devices or 1
    for group in _deadlines(seconds, count, time_limit):
        command = [sys.executable, "-P", "-m", worker, group, str(seconds), str(devices or 0)]
        allowed = began + _deadlines(seconds, count, time_limit)[group] - time.monotonic()
        for finding in _run_group(group, command, allowed):
            count = finding.get("devices", count)  # The first finding describes the hardware.
            yield finding


def _deadlines(seconds: float, devices: int, time_limit: float | None) -> dict[str, float]:
    """The seconds from the start by which each group must have ended. What one leaves over goes to the next.

    Each run gets time to compile, and the multiple of `seconds` that it measures for. A `time_limit` scales all alike.
    """
    atari_runs = 1 + sum(count <= devices for count in probes.DEVICE_COUNTS)
    needs = {"checks": 200.0, "atari": atari_runs * (70 + 6.25 * seconds), "jax_envs": 2 * (30 + seconds)}
    scale = time_limit / sum(needs.values()) if time_limit else 1.0
    return {group: scale * end for group, end in zip(needs, itertools.accumulate(needs.values()), strict=True)}


def _run_group(group: str, command: list[str], allowed: float) -> Iterator[probes.Finding]:
    pipe, deadline = subprocess.PIPE, time.monotonic() + allowed
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True, start_new_session=True) as process,
    ):
        timer = threading.Timer(allowed, process.kill)
        timer.start()
        try:
            for line in process.stdout or ():
                if line.startswith(probes.MARK) and line.endswith("\n"):
                    yield json.loads(line.removeprefix(probes.MARK))
            code = process.wait()
        finally:
            timer.cancel()
            process.kill()
        if code and time.monotonic() >= deadline:
            yield {"kind": "unfinished", "group": group, "cause": "It ran out of time. Raise --time-limit."}
        elif code:
            errors.seek(0)
            last_line = errors.read().strip().rpartition("\n")[2]
            yield {"kind": group, "passed": False, "error": f"Its process ended with code {code}: {last_line}"}
