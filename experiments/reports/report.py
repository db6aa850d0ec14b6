"""`oribi.report`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from oribi.experiments.reports.findings import Request, gather
from oribi.experiments.reports.writing.files import write_report
from oribi.experiments.reports.writing.tables import TABLES, flat_rows
from oribi.experiments.settings.keywords import PathLike


def report(
    folders: PathLike | Sequence[PathLike],
    *,
    out: PathLike | None = None,
    metric: str = "episode_return",
    window: int | None = None,
    baselines: PathLike | Sequence[PathLike] = (),
    labels: Mapping[str, str] | None = None,
    only: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
) -> dict[str, list[dict[str, Any]]]:
    """Compares stored runs, as `oribi report` does. docs/reports.md explains the tables.

    Args:
        folders: runs, or folders with runs anywhere below them.
        out: a folder for the report's files. Without it, nothing is written.
        metric: a key of metrics.jsonl, or "stored_evaluation" for what `oribi eval` stored.
        window: the number of episodes in each point of `episode_return`. By default 100, or fewer if fewer end in the
            last 5% of the steps so far.
        baselines: CSV files of published scores, or "dopamine" for those that ship with Oribi.
        labels: your own names for methods and tasks, by the names that the report would give them.
        only: conditions such as "env=Pong*". A run must meet one for each setting that they name.
        exclude: conditions of the same form. A run that meets any is left out.

    Returns:
        The rows of each CSV file by the file's name, as in `tables["scores"][0]["score"]`. A row is a dict of text,
        numbers and None. A table that does not apply is empty.
    """
    request = Request(
        folders=_several(folders),
        out=out,  # type: ignore[arg-type]
        metric=metric,
        window=window,
        baselines=_several(baselines),
        labels={} if labels is None else labels,  # type: ignore[arg-type]
        only=_several(only),
        exclude=_several(exclude),
    )
    findings = gather(request)
    if request.out is not None:
        write_report(findings, request.out, request.folders)
    return {name: list(flat_rows(name, findings)) for name in TABLES}


def _several(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value
