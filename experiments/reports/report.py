"""Writing a report's folder.

`oribi.report`.
"""

import codecs
import csv
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from oribi.errors import OribiError
from oribi.experiments.config import PathLike
from oribi.experiments.reports.figures.drawing import CAPTIONS, draw_figures, figures_of
from oribi.experiments.reports.findings import Findings, Request, gather
from oribi.experiments.reports.tables import HEADING, TABLES, Row, flat_rows, latex_tables, page
from oribi.experiments.storage.run_folder import refuse_links, replacing

_PAGE = "report.md"
_LATEX = "scores.tex"
_FILES = (
    _PAGE,
    _LATEX,
    *(f"{name}.csv" for name in TABLES),
    *(f"{name}.{kind}" for name in CAPTIONS for kind in ("png", "pdf")),
)


def write_report(findings: Findings, out: Path, folders: Iterable[Path]) -> None:
    """Replaces any earlier report in `out`, and refuses to replace anything else.

    The `folders` of runs may come from anyone, so no link inside them may lead to `out`.
    """
    out = Path(os.path.expanduser(out))
    try:
        for folder in folders:
            refuse_links(Path(os.path.abspath(os.path.expanduser(folder))), Path(os.path.abspath(out)))
        _clear(out)
        pictures = {name: CAPTIONS[name] for name in figures_of(findings)}
        for name, text in ((_PAGE, page(findings, pictures)), (_LATEX, latex_tables(findings))):
            with replacing(out / name) as file:
                file.write(text.encode())
        for name in TABLES:
            write_csv(out / f"{name}.csv", flat_rows(name, findings))
        draw_figures(findings, out)
    except OSError as error:
        raise OribiError(f"Cannot write {error.filename or out}: {error.strerror}.") from None


def _clear(out: Path) -> None:
    earlier = out / _PAGE
    taken = [name for name in _FILES if (out / name).exists() or (out / name).is_symlink()]
    is_report = earlier.is_file() and not earlier.is_symlink() and earlier.read_bytes().startswith(HEADING.encode())
    if taken and not is_report:
        raise OribiError(f"{out / taken[0]} is not part of a report, and would be replaced. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    for name in taken:
        if name != _PAGE:  # The page stays, to mark the folder as a report's if writing fails.
            (out / name).unlink()


def write_csv(path: Path, rows: Iterator[Row]) -> None:
    """Writes nothing for an empty table."""
    if (first := next(rows, None)) is None:
        return
    with replacing(path) as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file))
        writer.writerows([first, map(_inert, first.values())])
        writer.writerows(map(_inert, row.values()) for row in rows)


def _inert(value: Any) -> Any:
    """A spreadsheet would take such text for a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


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
