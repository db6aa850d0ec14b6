"""evaluation.json: the result that `oribi eval` stores in a run's folder, and whether it still describes the run."""

import json
from pathlib import Path
from typing import Any, Literal

import pydantic

from oribi.errors import OribiError, first_line
from oribi.experiments.storage.record import Step
from oribi.experiments.storage.run_folder import read_reports
from oribi.experiments.storage.saving.checkpoints import Checkpoints

EVALUATION_FILE = "evaluation.json"
LastReport = tuple[float, float]  # its step and its seconds, which no other training of the run repeats


def last_report(run: Path) -> LastReport:
    """How far a run has trained."""
    report = (read_reports(run) or [{}])[-1]
    return report.get("step", 0), report.get("seconds", 0)


class Score(pydantic.BaseModel):
    """The mean return of some episodes. Other entries, such as each return, are kept as they are."""

    model_config = pydantic.ConfigDict(extra="allow", defer_build=True)

    mean: float
    capped: int = 0


class StoredEvaluation(Score):
    """The evaluation of one of a run's checkpoints on the run's own env."""

    step: Step
    checkpoint: Literal["latest", "best"] | Step
    last_report: LastReport | None = None  # from before the checkpoint was read. Older releases did not store it.
    tasks: dict[str, Score] = {}
    settings: dict[str, Any] = {}

    def is_current(self, run: Path, now: LastReport) -> bool:
        """Whether the run, whose last report is `now`, has neither trained on nor begun anew since."""
        if self.last_report is not None:
            return self.last_report == now
        if self.checkpoint == "best" and (ranked := Checkpoints(run).steps_by_score()):
            return self.step == ranked[0]
        return self.step == now[0] if self.checkpoint == "latest" else self.step <= now[0]

    @property
    def procedure(self) -> dict[str, Any]:
        """How it was made. Evaluations that differ in this measure different things."""
        settings = {name: value for name, value in self.settings.items() if name not in ("seed", "episodes")}
        return settings | {"checkpoint": self.checkpoint}


def read_evaluation(run: Path) -> StoredEvaluation | None:
    """The run's evaluation, or None if it has none. Raises if the file is damaged."""
    path = run / EVALUATION_FILE
    try:
        return StoredEvaluation.model_validate(json.loads(path.read_bytes())) if path.is_file() else None
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise OribiError(f"{path} is damaged: {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise OribiError(f"{path} cannot be read: {first_line(error)}.") from None
