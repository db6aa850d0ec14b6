"""What a group of measurements is: a file here with a function `probes(seconds, devices)`, which gives `Probe`s.

Running the groups of probes, each in a process of its own, within a limit of time.

Findings in words, and what follows from them.
"""

import importlib
import itertools
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from oribi.errors import OribiError, first_line, format_bytes

Finding = dict[str, Any]
Probe = tuple[Finding, Callable[[], Finding]]  # what is measured, and how
DEVICE_COUNTS = (1, 2, 4, 8)  # on which Atari is measured, as far as there are so many
MARK = "finding "  # Libraries print too.


def print_findings(group: str, seconds: float, devices: int | None) -> None:
    """Each as a line of JSON, as soon as it is made. One that fails stops no other."""
    for subject, measure in importlib.import_module(f"{__package__}.{group}").probes(seconds, devices):
        try:
            result = measure()
        except OribiError as error:
            result = {"passed": False, "error": str(error)}
        except Exception as error:
            result = {"passed": False, "error": f"{type(error).__name__}: {first_line(error)}"}
        print(MARK + json.dumps(subject | result), flush=True)


def collect(
    worker: str, seconds: float, devices: int | None, time_limit: float | None
) -> Generator[Finding, None, None]:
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
    atari_runs = 1 + sum(count <= devices for count in DEVICE_COUNTS)
    needs = {"checks": 200.0, "atari": atari_runs * (70 + 6.25 * seconds), "jax_envs": 2 * (30 + seconds)}
    scale = time_limit / sum(needs.values()) if time_limit else 1.0
    return {group: scale * end for group, end in zip(needs, itertools.accumulate(needs.values()), strict=True)}


def _run_group(group: str, command: list[str], allowed: float) -> Iterator[Finding]:
    pipe, deadline = subprocess.PIPE, time.monotonic() + allowed
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True, start_new_session=True) as process,
    ):
        timer = threading.Timer(allowed, process.kill)
        timer.start()
        try:
            for line in process.stdout or ():
                if line.startswith(MARK) and line.endswith("\n"):
                    yield json.loads(line.removeprefix(MARK))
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


_NEARLY = 0.8  # A part that the whole comes so close to sets its pace.
_ADVICE = {
    "envs": "The envs set the pace, so more cores help and more devices do not.",
    "acting": "Choosing actions sets the pace. Raise --num-envs, or try --actors and --actor-devices.",
    "learning": "The learner sets the pace. Use more devices, or a smaller --torso.",
    "sharing": "No part is slow alone, so they compete for the same cores or device. More cores help, as does "
    "--actor-devices 1 with several GPUs.",
}


def describe(finding: Finding) -> str:
    """A line with a label, and any warning below it."""
    if "error" in finding:
        text = f"FAILED {finding.get('agent', '')}: {finding['error']}"
    else:
        text = _DESCRIBERS[finding["kind"]](finding)
    return f"{finding['kind']:<12}{text}"


def conclude(findings: list[Finding]) -> Finding:
    """The bottleneck of the fastest layout for Atari, and the flags that give that layout."""
    measured = [each for each in findings if "frames_per_second" in each and each["agent"] == "Impala"]
    if not measured:
        return {}
    fastest = max(each["frames_per_second"]["whole"] for each in measured)
    # More devices must earn their keep.
    best = next(each for each in measured if each["frames_per_second"]["whole"] >= 0.9 * fastest)
    rates = best["frames_per_second"]
    slowest = min("acting", "learning", key=rates.__getitem__)
    if rates["whole"] < _NEARLY * rates[slowest]:
        slowest = "sharing"
    elif slowest == "acting" and rates["acting"] >= _NEARLY * rates["envs"]:
        slowest = "envs"
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in best["flags"].items())
    return {"bottleneck": slowest, "advice": _ADVICE[slowest], "flags": flags}


def _hardware(found: Finding) -> str:
    simulated = " (simulated on one CPU)" if found["simulated"] else ""
    versions = ", ".join(f"{name} {found['versions'][name]}" for name in ("oribi", "python", "jax"))
    text = f"{found['devices']} x {found['device']}{simulated}, {found['cores']} cores, "
    return f"{text}{format_bytes(found['memory'])} free; {versions}" + (
        f"\n{found['warning']}" if found["warning"] else ""
    )


def _atari(found: Finding) -> str:
    rates = ", ".join(f"{name} {frames:,.0f}" for name, frames in found["frames_per_second"].items())
    subject = f"{found['agent']} on {found['flags']['devices']} device(s)"
    return f"{subject}, frames/s: {rates} ({found['updates_per_second']:.1f} updates/s)"


def _mark(found: Finding) -> str:
    return "ok" if found["passed"] else "FAILED"


_DESCRIBERS = {
    "hardware": _hardware,
    "gradient": lambda found: (
        f"{_mark(found)}: {found['agent']}'s in {found['dtype']} is within {found['difference']:.1e} of one CPU's"
    ),
    "learning": lambda found: (
        f"{_mark(found)}: {found['env']} scores {found['return']:.0f} after {found['seconds']:.0f} s"
    ),
    "atari": _atari,
    "jax": lambda found: f"{found['steps_per_second']:,.0f} steps/s in a compiled loop of {found['seeds']} seed(s)",
    "unfinished": lambda found: f"{found['group']}: {found['cause']}",
}
