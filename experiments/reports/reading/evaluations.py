"""The result that `oribi eval` stored in a run's folder."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from oribi.errors import OribiError, first_line
from oribi.experiments.reports.reading.metrics import LARGEST
from oribi.experiments.reports.reading.runs import describe_fault
from oribi.experiments.reports.text import show_pairs
from oribi.experiments.storage.record import Step

EVALUATION_FILE = "evaluation.json"


class _Score(pydantic.BaseModel):
    mean: Annotated[float, pydantic.Field(gt=-LARGEST, lt=LARGEST, allow_inf_nan=False)]
    capped: int = 0


class StoredEvaluation(_Score):
    """What a report needs of it."""

    step: Step
    checkpoint: Literal["latest", "best"]
    tasks: dict[str, _Score] = {}
    settings: dict[str, Any] = {}

    @property
    def procedure(self) -> str:
        """How it was made. Evaluations that differ in this do not compare."""
        settings = {name: value for name, value in self.settings.items() if name != "seed"}
        return show_pairs(settings | {"checkpoint": self.checkpoint})


def read_evaluation(folder: Path, task: str | None = None) -> StoredEvaluation | None:
    """That of the run, or of one of its tasks. None if there is none. Raises if it is damaged."""
    path = folder / EVALUATION_FILE
    try:
        whole = StoredEvaluation.model_validate(json.loads(path.read_bytes())) if path.is_file() else None
    except pydantic.ValidationError as error:
        raise OribiError(f"Its {EVALUATION_FILE} {describe_fault(error)}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise OribiError(f"Its {EVALUATION_FILE} cannot be read: {first_line(error)}.") from None
    if whole is None or task is None:
        return whole
    return whole.model_copy(update=dict(whole.tasks[task])) if task in whole.tasks else None
