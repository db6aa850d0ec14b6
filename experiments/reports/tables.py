"""The tables of a report, as Markdown and as CSV."""

import csv
import re
from pathlib import Path
from typing import Any

import numpy as np

from oribi.experiments.reports import aggregates
from oribi.experiments.reports.aggregates import Pool
from oribi.experiments.reports.results import Result
from oribi.experiments.reports.statistics import Estimate

Row = dict[str, Any]


def score_row(result: Result, metric: str) -> Row:
    """A line of scores.csv."""
    normalized = aggregates.human_normalized(result.task, result.scores) if aggregates.is_score(metric) else None
    return {
        "task": result.title,
        "method": result.method,
        "seeds": len(result.counted),
        "unfinished_seeds": sum(not curve.finished for curve in result.curves),
        "step": result.step,
        "seconds": float(np.mean([np.interp(result.step, c.steps, c.seconds) for c in result.counted])),
        "score": result.score,
        "human_normalized": None if normalized is None else float(normalized.mean()),
        "cleanba_200m_frames": aggregates.cleanba_score(result.task) if aggregates.is_score(metric) else None,
    }


def write_csv_files(results: list[Result], pools: list[Pool], metric: str, out: Path) -> None:
    """A file of results, one of single runs and, if there are pools, one of aggregates."""
    _write_csv(out / "scores.csv", [score_row(result, metric) for result in results])
    runs = [
        {"task": result.title, "method": result.method, "seed": curve.record["run"]["seed"], "finished": curve.finished}
        | {"step": int(curve.steps[-1]), "seconds": curve.seconds[-1], "score": curve.values[-1]}
        | {"folder": str(curve.folder)}
        for result in results
        for curve in result.curves
    ]
    _write_csv(out / "runs.csv", runs)
    if pools:
        rows = [{"pool": p.title, "tasks": "; ".join(p.tasks), **vars(row)} for p in pools for row in p.aggregates]
        _write_csv(out / "aggregates.csv", rows)


def scores_as_markdown(results: list[Result], metric: str) -> str:
    """A table with a line for each result."""
    return markdown_table([shown_row(result, metric) for result in results])


def shown_row(result: Result, metric: str) -> dict[str, str]:
    """A result as text, by its column's heading."""
    row = score_row(result, metric)
    seeds = str(row["seeds"])
    if not result.finished:
        seeds += ", unfinished"
    elif row["unfinished_seeds"]:
        seeds += f" (+{row['unfinished_seeds']} unfinished)"
    human, cleanba = row["human_normalized"], row["cleanba_200m_frames"]
    return {
        "task": result.title,
        "method": result.method,
        "seeds": seeds,
        "steps": f"{row['step']:,}",
        "seconds": f"{row['seconds']:,.0f}",
        metric.replace("_", " "): _show(row["score"]),
        "human-normalised": "" if human is None else f"{human:.1%}",
        "Cleanba at 200M frames": "" if cleanba is None else show_number(cleanba),
    }


def pool_as_markdown(pool: Pool) -> str:
    """A section with the pool's tasks and a table of its methods."""
    rows = [
        {
            "method": row.label,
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
    """At least three significant digits."""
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
