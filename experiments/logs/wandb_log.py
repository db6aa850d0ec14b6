"""Reports for Weights & Biases."""

import contextlib
import importlib.util
import logging
import uuid
from pathlib import Path
from typing import Any

from oribi.errors import OribiError
from oribi.experiments.storage.record import Record
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.reporting import Listener, Report

_log = logging.getLogger("oribi")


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
