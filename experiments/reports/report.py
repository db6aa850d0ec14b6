"""Writing a report's files."""

from pathlib import Path

from oribi.errors import OribiError
from oribi.experiments.reports import figures, tables
from oribi.experiments.reports.aggregates import Pool, is_score, make_pools
from oribi.experiments.reports.results import Result

_HEADING = "# Oribi report"
_FILES = (
    "report.md",
    *(f"{name}.csv" for name in ("scores", "runs", "aggregates")),
    *(f"{name}.{kind}" for name in ("steps", "time", "aggregates") for kind in ("png", "pdf")),
)


def write_report(results: list[Result], metric: str, out: Path) -> None:
    """Replaces any earlier report in `out`, and refuses to replace anything else."""
    pools = make_pools(results) if is_score(metric) else []
    page = out / "report.md"
    try:
        taken = [name for name in _FILES if (out / name).exists()]
        if taken and not (page.is_file() and page.read_bytes().startswith(_HEADING.encode())):
            raise OribiError(f"{out / taken[0]} is not part of a report, and would be replaced. Choose another --out.")
        out.mkdir(parents=True, exist_ok=True)
        for name in taken:
            if name != page.name:  # The page stays, to mark the folder as a report's if writing fails.
                (out / name).unlink()
        page.write_text(_page(results, pools, metric), encoding="utf-8")
        tables.write_csv_files(results, pools, metric, out)
        figures.draw_curves(results, metric, "steps", out / "steps")
        figures.draw_curves(results, metric, "seconds", out / "time")
        if pools:
            figures.draw_aggregates(pools, results, out / "aggregates")
    except OSError as error:
        raise OribiError(f"Cannot write {error.filename or out}: {error.strerror}.") from None


def _page(results: list[Result], pools: list[Pool], metric: str) -> str:
    parts = [
        _HEADING,
        f"Each figure is the last {tables.escape(metric)}, as a mean over seeds with a 95% bootstrap interval. Where "
        "no seed is finished, it is taken at the last step that all have reached. Thin lines are unfinished seeds.",
        tables.scores_as_markdown(results, metric),
        _hardware(results),
        "![Against steps](steps.png)",
        "![Against time](time.png)",
        *map(tables.pool_as_markdown, pools),
    ]
    if pools:
        parts.append("![Aggregates](aggregates.png)")
    return "\n\n".join(parts) + "\n"


def _hardware(results: list[Result]) -> str:
    found = [curve.record.get("hardware") for result in results for curve in result.curves]
    kinds = {
        "{hosts} host(s) with {cores} core(s) and {devices} x {device}".format(**hardware) if hardware else "unknown"
        for hardware in found
    }
    warning = " It differs between runs, so their times do not compare." if len(kinds) > 1 else ""
    return tables.escape(f"Hardware of a run: {'; '.join(sorted(kinds))}.{warning}")
