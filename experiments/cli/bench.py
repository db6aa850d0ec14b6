"""`oribi bench`."""

import contextlib
import json
from pathlib import Path
from typing import Annotated

from pydantic import Field

from oribi.errors import OribiError, RunFailed
from oribi.experiments.bench import findings as verdict
from oribi.experiments.bench import worker as bench_worker
from oribi.experiments.bench.findings import Finding, collect
from oribi.experiments.cli import COMMANDS
from oribi.experiments.flags import Parser
from oribi.experiments.signals import StopSignals
from oribi.experiments.storage.run_folder import replacing
from oribi.runtime.settings import MOST_DEVICES
from oribi.settings import Positive, PositiveCount, Settings


class BenchSettings(Settings):
    """The command's own flags."""

    devices: Annotated[PositiveCount, Field(le=MOST_DEVICES)] | None = None
    """Devices to use. By default, all. On a CPU, asking for several simulates them."""
    seconds: Annotated[Positive, Field(le=3600)] = 5.0
    """Length of each measurement of speed."""
    time_limit: Annotated[Positive, Field(le=1e6)] | None = None
    """Seconds after which it ends with what it has. By default, about 8 minutes on one device and 13 on eight."""

    @classmethod
    def _title(cls) -> str:
        return "The benchmark"


def run(words: list[str]) -> None:
    """Carries out the command."""
    parser = Parser("bench", COMMANDS["bench"])
    parser.add_argument("--json", metavar="FILE", type=Path, help="Write all findings there too, with the hardware.")
    values = parser.read(words, {"bench": BenchSettings})
    file, settings, findings = values.pop("json"), BenchSettings(**values), list[Finding]()
    _write(file, findings, complete=False)
    finished = False
    try:
        with (
            StopSignals(),
            contextlib.closing(
                collect(bench_worker.__name__, settings.seconds, settings.devices, settings.time_limit)
            ) as coming,
        ):
            for finding in coming:
                findings.append(finding)
                if finding["kind"] == "hardware" and "error" in finding:  # The rest would measure the wrong device.
                    raise RunFailed(finding["error"])
                print(verdict.describe(finding), flush=True)
                _write(file, findings, complete=False)
        finished = True
    finally:
        if conclusion := verdict.conclude(findings):
            print(f"{'bottleneck':<12}{conclusion['advice']}\n{'flags':<12}{conclusion['flags']}", flush=True)
        _write(file, findings, complete=finished and all(each["kind"] != "unfinished" for each in findings))
    if failed := sum(finding.get("passed") is False for finding in findings):
        raise RunFailed(f"{failed} of the checks and measurements failed.")


def _write(file: Path | None, findings: list[Finding], complete: bool) -> None:
    if file is None:
        return
    hardware = next((finding for finding in findings if finding["kind"] == "hardware"), None)
    others = [finding for finding in findings if finding is not hardware]
    document = {"complete": complete, "hardware": hardware, "findings": others} | verdict.conclude(findings)
    try:
        with replacing(file.expanduser()) as opened:
            opened.write(json.dumps(document, indent=2).encode() + b"\n")
    except OSError as error:
        raise OribiError(f"Cannot write {file}: {error.strerror}.") from None
