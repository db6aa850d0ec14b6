"""`oribi report`: from stored runs to curves and tables."""

import sys
from pathlib import Path

from oribi.errors import OribiError
from oribi.experiments.cli import COMMANDS
from oribi.experiments.reports import figures, tables
from oribi.experiments.reports.aggregates import Pool, is_score, make_pools
from oribi.experiments.reports.results import Cell, read_cells
from oribi.experiments.settings import arguments

_HEADING = "# Oribi report"
_FILES = (
    "report.md",
    *(f"{name}.csv" for name in ("scores", "runs", "aggregates")),
    *(f"{name}.{kind}" for name in ("steps", "time", "aggregates") for kind in ("png", "pdf")),
)


def run_report(words: list[str]) -> None:
    parser = arguments.Parser("report", COMMANDS["report"])
    parser.add_argument("folders", nargs="+", help="Runs, or folders with runs anywhere below them.")
    parser.add_argument("--out", help="Where the report goes. By default, report/ in the first folder.")
    parser.add_argument("--metric", default="episode_return", help="A key of metrics.jsonl, such as evaluation_return.")
    values = parser.read(words, {})
    folders = [Path(folder).expanduser() for folder in values["folders"]]
    out, metric = Path(values["out"] or folders[0] / "report").expanduser(), values["metric"]
    cells = read_cells(folders, metric)
    write_report(cells, metric, out)
    print(tables.scores_as_markdown(cells, metric), flush=True)
    print(f"The curves and tables are in {out}. Begin with report.md.", file=sys.stderr)


def write_report(cells: list[Cell], metric: str, out: Path) -> None:
    pools = make_pools(cells) if is_score(metric) else []
    page = out / "report.md"
    try:
        taken = [name for name in _FILES if (out / name).exists()]
        if taken and not (page.is_file() and page.read_bytes().startswith(_HEADING.encode())):
            raise OribiError(f"{out / taken[0]} is not part of a report, and would be replaced. Choose another --out.")
        out.mkdir(parents=True, exist_ok=True)
        for name in taken[1:]:
            (out / name).unlink()
        page.write_text(_page(cells, pools, metric), encoding="utf-8")
        tables.write_csv_files(cells, pools, metric, out)
        figures.draw_curves(cells, metric, "steps", out / "steps")
        figures.draw_curves(cells, metric, "seconds", out / "time")
        if pools:
            figures.draw_aggregates(pools, cells, out / "aggregates")
    except OSError as error:
        raise OribiError(f"Cannot write {error.filename or out}: {error.strerror}.") from None


def _page(cells: list[Cell], pools: list[Pool], metric: str) -> str:
    parts = [
        _HEADING,
        f"Each figure is the last {tables.escape(metric)}, as a mean over seeds with a 95% bootstrap interval. Where "
        "no seed is finished, it is taken at the last step that all have reached. Thin lines are unfinished seeds.",
        tables.scores_as_markdown(cells, metric),
        _hardware(cells),
        "![Against steps](steps.png)",
        "![Against time](time.png)",
        *map(tables.pool_as_markdown, pools),
        *["![Aggregates](aggregates.png)"] * bool(pools),
    ]
    return "\n\n".join(parts) + "\n"


def _hardware(cells: list[Cell]) -> str:
    found = [curve.record.get("hardware") for cell in cells for curve in cell.curves]
    kinds = {
        "{hosts} host(s) with {cores} core(s) and {devices} x {device}".format(**hardware) if hardware else "unknown"
        for hardware in found
    }
    warning = " It differs between runs, so their times do not compare." * (len(kinds) > 1)
    return tables.escape(f"Hardware of a run: {'; '.join(sorted(kinds))}.{warning}")
