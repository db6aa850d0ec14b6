"""The tables of a report, as Markdown and as CSV."""

import csv
import re
from pathlib import Path
from typing import Any

import numpy as np

from oribi.experiments.reports import aggregates
from oribi.experiments.reports.aggregates import Pool
from oribi.experiments.reports.results import Cell
from oribi.experiments.reports.statistics import Estimate

Row = dict[str, Any]


def score_row(cell: Cell, metric: str) -> Row:
    normalized = aggregates.human_normalized(cell.task, cell.scores) if aggregates.is_score(metric) else None
    return {
        "task": cell.title,
        "method": cell.method,
        "seeds": len(cell.counted),
        "unfinished_seeds": sum(not curve.finished for curve in cell.curves),
        "step": cell.step,
        "seconds": float(np.mean([np.interp(cell.step, c.steps, c.seconds) for c in cell.counted])),
        "score": cell.score,
        "human_normalized": None if normalized is None else float(normalized.mean()),
        "cleanba_200m_frames": aggregates.cleanba_score(cell.task) if aggregates.is_score(metric) else None,
    }


def write_csv_files(cells: list[Cell], pools: list[Pool], metric: str, out: Path) -> None:
    _write_csv(out / "scores.csv", [score_row(cell, metric) for cell in cells])
    runs = [
        {"task": cell.title, "method": cell.method, "seed": curve.record["run"]["seed"], "finished": curve.finished}
        | {"step": int(curve.steps[-1]), "seconds": curve.seconds[-1], "score": curve.values[-1]}
        | {"folder": str(curve.folder)}
        for cell in cells
        for curve in cell.curves
    ]
    _write_csv(out / "runs.csv", runs)
    if pools:
        rows = [{"pool": p.title, "tasks": "; ".join(p.tasks), **vars(row)} for p in pools for row in p.aggregates]
        _write_csv(out / "aggregates.csv", rows)


def scores_as_markdown(cells: list[Cell], metric: str) -> str:
    return markdown_table([shown_row(cell, metric) for cell in cells])


def shown_row(cell: Cell, metric: str) -> dict[str, str]:
    row = score_row(cell, metric)
    unfinished = f" (+{row['unfinished_seeds']} unfinished)" * bool(row["unfinished_seeds"])
    human, cleanba = row["human_normalized"], row["cleanba_200m_frames"]
    return {
        "task": cell.title,
        "method": cell.method,
        "seeds": f"{row['seeds']}{unfinished if cell.finished else ', unfinished'}",
        "steps": f"{row['step']:,}",
        "seconds": f"{row['seconds']:,.0f}",
        metric.replace("_", " "): _show(row["score"]),
        "human-normalised": "" if human is None else f"{human:.1%}",
        "Cleanba at 200M frames": "" if cleanba is None else show_number(cleanba),
    }


def pool_as_markdown(pool: Pool) -> str:
    rows = [
        {
            "method": row.method + " (unfinished)" * (not row.finished),
            "interquartile mean": _show(row.interquartile_mean),
            "median": _show(row.median),
        }
        for row in pool.aggregates
    ]
    return f"## {escape(pool.title)}\n\n{escape('; '.join(pool.tasks))}.\n\n{markdown_table(rows)}"


def markdown_table(rows: list[dict[str, str]]) -> str:
    """Leaves out columns that are empty."""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [names, ["---"] * len(names), *([row[name] for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(map(escape, line))} |" for line in lines)


def escape(text: str) -> str:
    """Text that Markdown shows as it is. An underscore inside a word needs no help."""
    return re.sub(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _show(estimate: Estimate) -> str:
    value, low, high = estimate
    return show_number(value) + ("" if low is None or high is None else f" ({show_number(low)} to {show_number(high)})")


def show_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _write_csv(path: Path, rows: list[Row]) -> None:
    flat = [{column: _inert(x) for name, value in row.items() for column, x in _columns(name, value)} for row in rows]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(flat[0]))
        writer.writeheader()
        writer.writerows(flat)


def _columns(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Estimate):
        return list(zip((name, f"{name}_low", f"{name}_high"), value, strict=True))
    return [(name, value)]


def _inert(value: Any) -> Any:
    """A spreadsheet would take such text for a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
