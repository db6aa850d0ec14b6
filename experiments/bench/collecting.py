"""Running the groups of probes, each in a process of its own, within a limit of time."""

import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterator

from oribi.experiments.bench import probes

# Each with the share of the time by which it must have ended. What one leaves over goes to the next.
GROUPS = {"checks": 0.4, "atari": 0.85, "jax_envs": 1.0}


def collect(
    worker: str, seconds: float, devices: int | None, time_limit: float
) -> Generator[probes.Finding, None, None]:
    """Every finding as it comes, from processes of the module `worker`. One that crashes or is cut off says so."""
    began = time.monotonic()
    for group, share in GROUPS.items():
        command = [sys.executable, "-P", "-m", worker, group, str(seconds), str(devices or 0)]
        yield from _run_group(group, command, began + share * time_limit - time.monotonic())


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
