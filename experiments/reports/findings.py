"""From folders and the user's choices to all that a report says."""

import dataclasses
import os
from pathlib import Path
from typing import Annotated

import pydantic

from oribi.errors import OribiError
from oribi.experiments.reports.aggregates import Pool, is_score, make_pools
from oribi.experiments.reports.cautions import note_cautions
from oribi.experiments.reports.improvements import Improvement, compare_pairs
from oribi.experiments.reports.published.baseline_files import read_baselines
from oribi.experiments.reports.published.matching import Published, match_baselines
from oribi.experiments.reports.reading.curves import COLUMN_OF_THE_LOG, TRAINING_RETURN, find_runs, read_curves
from oribi.experiments.reports.reading.filters import select
from oribi.experiments.reports.results import Result, make_results, relabel
from oribi.experiments.reports.text import Notes, readable
from oribi.settings import PositiveCount, Settings


class Request(Settings):
    """What the user asks of a report. `oribi.report` explains each field."""

    folders: Annotated[tuple[Path, ...], pydantic.Field(min_length=1)]
    out: Path | None = None
    metric: str = TRAINING_RETURN
    window: Annotated[PositiveCount, pydantic.Field(le=10**12)] | None = None
    baselines: tuple[str | Path, ...] = ()
    labels: dict[str, str] = pydantic.Field(default_factory=dict)
    only: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @classmethod
    def _title(cls) -> str:
        return "The report"


@dataclasses.dataclass(frozen=True)
class Findings:
    """What the files of a report are made from."""

    metric: str
    window: int | None  # the user's, if they chose one
    results: list[Result]
    published: list[Published]
    pools: list[Pool]
    improvements: list[Improvement]
    notes: list[str]


def gather(request: Request) -> Findings:
    """Reads the runs and compares them."""
    metric, window, notes = readable(request.metric), request.window, Notes()
    if request.window and metric not in COLUMN_OF_THE_LOG:
        raise OribiError(f"A window applies to {' and '.join(COLUMN_OF_THE_LOG)}, and not to {metric}.")
    if request.baselines and not is_score(metric):
        raise OribiError(f"Baselines are returns, so they cannot stand beside {metric}.")
    baselines = {str(name): read_baselines(str(name)) for name in request.baselines}

    runs = find_runs([Path(os.path.expanduser(folder)) for folder in request.folders], notes)
    runs = select(runs, request.only, request.exclude, notes)
    results = relabel(make_results(read_curves(runs, metric, window, notes), notes), request.labels)
    note_cautions(results, request.window, notes)

    published = [one for name, found in baselines.items() for one in match_baselines(name, found, results, notes)]
    if len({(one.task, one.label) for one in published}) < len(published):
        raise OribiError("Two baseline files have scores for the same agent on the same env. Rename one agent.")
    pools = make_pools(results, published, notes) if is_score(metric) else []
    improvements = compare_pairs(results, notes) if is_score(metric) else []
    return Findings(metric, window, results, published, pools, improvements, notes.lines)
