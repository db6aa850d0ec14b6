"""The command `oribi bench`, which says what this machine can do and whether its devices agree with a CPU.

It runs each group of `probes` in a process of its own, within a limit of time. That process prints each finding as a
line of JSON. The command describes the findings as they come, and concludes which part of training sets the pace.
"""

import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from oribi.errors import OribiError, RunFailed, format_bytes
from oribi.experiments.cli import COMMANDS
from oribi.experiments.flags import Parser
from oribi.experiments.signals import StopSignals
from oribi.experiments.storage.run_folder import replacing
from oribi.runtime.settings import MOST_DEVICES
from oribi.settings import Positive, PositiveCount, Settings

Finding = dict[str, Any]
DEVICE_COUNTS = (1, 2, 4, 8)  # on which Atari is measured, as far as the machine has them
FINDING_PREFIX = "finding "  # marks a finding's line, since libraries print too

# The process is prepared before JAX starts.
_WORKER = (
    "from oribi.experiments import cli; cli.prepare_process(); import oribi.experiments.bench.probes as p; p.main()"
)
_NEARLY = 0.8  # A part sets the pace if the whole reaches this share of its speed.
_ADVICE = {
    "envs": "The envs set the pace, so more cores help and more devices do not.",
    "acting": "Choosing actions sets the pace. Raise --num-envs, or try --actors and --actor-devices.",
    "learning": "The learner sets the pace. Use more devices, or a smaller --torso.",
    "sharing": "No part is slow alone, so they compete for the same cores or device. More cores help, as does "
    "--actor-devices 1 with several GPUs.",
}


class BenchSettings(Settings):
    """The flags of `oribi bench`."""

    devices: Annotated[PositiveCount, Field(le=MOST_DEVICES)] | None = None
    """Devices to use. By default, all. On a CPU, asking for several simulates them."""
    seconds: Annotated[Positive, Field(le=3600)] = 5.0
    """Length of each measurement of speed."""
    time_limit: Annotated[Positive, Field(le=1e6)] | None = None
    """Seconds after which it ends with what it has. By default, about 8 minutes on one device and 13 on eight."""

    @classmethod
    def _title(cls) -> str:
        return "The benchmark"


def run(argv: list[str]) -> None:
    """Carries out `oribi bench`."""
    parser = Parser("bench", COMMANDS["bench"])
    parser.add_argument("--json", metavar="FILE", type=Path, help="Write all findings there too, with the hardware.")
    values = parser.read(argv, {"bench": BenchSettings})
    file, settings, findings = values.pop("json"), BenchSettings(**values), list[Finding]()
    _write(file, findings, complete=False)
    finished = False
    try:
        with StopSignals(), contextlib.closing(_collect(settings)) as coming:
            for finding in coming:
                findings.append(finding)
                if finding["kind"] == "hardware" and "error" in finding:  # The rest would measure the wrong device.
                    raise RunFailed(finding["error"])
                print(f"{finding['kind']:<12}{_describe(finding)}", flush=True)
                _write(file, findings, complete=False)
        finished = True
    finally:
        if conclusion := _conclude(findings):
            print(f"{'bottleneck':<12}{conclusion['advice']}\n{'flags':<12}{conclusion['flags']}", flush=True)
        _write(file, findings, complete=finished and all(each["kind"] != "unfinished" for each in findings))
    if failed := sum(finding.get("passed") is False for finding in findings):
        raise RunFailed(f"{failed} of the checks and measurements failed.")


def _write(file: Path | None, findings: list[Finding], complete: bool) -> None:
    if file is None:
        return
    hardware = next((finding for finding in findings if finding["kind"] == "hardware"), None)
    others = [finding for finding in findings if finding is not hardware]
    document = {"complete": complete, "hardware": hardware, "findings": others} | _conclude(findings)
    try:
        with replacing(file.expanduser()) as opened:
            opened.write(json.dumps(document, indent=2).encode() + b"\n")
    except OSError as error:
        raise OribiError(f"Cannot write {file}: {error.strerror}.") from None


def _collect(settings: BenchSettings) -> Generator[Finding, None, None]:
    """Yields every finding as it comes. A group whose process crashes or is cut off yields a finding that says so."""
    began, count = time.monotonic(), settings.devices or 1
    for group in _deadlines(settings, count):
        command = [sys.executable, "-P", "-c", _WORKER, group, str(settings.seconds), str(settings.devices or 0)]
        allowed = began + _deadlines(settings, count)[group] - time.monotonic()
        for finding in _run_group(group, command, allowed):
            count = finding.get("devices", count)  # The first finding describes the hardware.
            yield finding


def _deadlines(settings: BenchSettings, devices: int) -> dict[str, float]:
    """The seconds from the start by which each group must have ended. What one leaves over goes to the next.

    Each run gets time to compile, and the multiple of `seconds` that it measures for. A `time_limit` scales all alike.
    """
    seconds, time_limit = settings.seconds, settings.time_limit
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
                if line.startswith(FINDING_PREFIX) and line.endswith("\n"):
                    yield json.loads(line.removeprefix(FINDING_PREFIX))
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


def _conclude(findings: list[Finding]) -> Finding:
    """The bottleneck of the fastest layout for Atari, and the flags that give that layout."""
    measured = [each for each in findings if "frames_per_second" in each and each["agent"] == "Impala"]
    if not measured:
        return {}
    fastest = max(each["frames_per_second"]["whole"] for each in measured)
    # More devices count as better only if they are over a tenth faster.
    best = next(each for each in measured if each["frames_per_second"]["whole"] >= 0.9 * fastest)
    rates = best["frames_per_second"]
    slowest = min("acting", "learning", key=rates.__getitem__)
    if rates["whole"] < _NEARLY * rates[slowest]:
        slowest = "sharing"
    elif slowest == "acting" and rates["acting"] >= _NEARLY * rates["envs"]:
        slowest = "envs"
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in best["flags"].items())
    return {"bottleneck": slowest, "advice": _ADVICE[slowest], "flags": flags}


def _describe(found: Finding) -> str:
    """A finding in words, with any warning on a line below."""
    if "error" in found:
        return f"FAILED {found.get('agent', '')}: {found['error']}"
    mark = "ok" if found.get("passed") else "FAILED"
    match found["kind"]:
        case "hardware":
            simulated = " (simulated on one CPU)" if found["simulated"] else ""
            devices = f"{found['devices']} x {found['device']}{simulated}"
            versions = ", ".join(f"{name} {found['versions'][name]}" for name in ("oribi", "python", "jax"))
            warning = f"\n{found['warning']}" if found["warning"] else ""
            return f"{devices}, {found['cores']} cores, {format_bytes(found['memory'])} free; {versions}{warning}"
        case "gradient":
            return f"{mark}: {found['agent']}'s in {found['dtype']} is within {found['difference']:.1e} of one CPU's"
        case "learning":
            return f"{mark}: {found['env']} scores {found['return']:.0f} after {found['seconds']:.0f} s"
        case "atari":
            rates = ", ".join(f"{name} {frames:,.0f}" for name, frames in found["frames_per_second"].items())
            subject = f"{found['agent']} on {found['flags']['devices']} device(s)"
            return f"{subject}, frames/s: {rates} ({found['updates_per_second']:.1f} updates/s)"
        case "jax":
            return f"{found['steps_per_second']:,.0f} steps/s in a compiled loop of {found['seeds']} seed(s)"
    return f"{found['group']}: {found['cause']}"  # The group is unfinished.
