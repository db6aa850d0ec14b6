"""report.md."""

import re

from oribi.experiments.reports.aggregates import Pool
from oribi.experiments.reports.differences import differing_settings
from oribi.experiments.reports.findings import Findings
from oribi.experiments.reports.reading.curves import STORED_EVALUATION
from oribi.experiments.reports.reading.episodes import RECENT_SHARE, USUAL_WINDOW
from oribi.experiments.reports.results import Result, by_task
from oribi.experiments.reports.statistics import Estimate
from oribi.experiments.reports.text import show_number
from oribi.experiments.reports.writing.tables import score_row

HEADING = "# Oribi report"


def page(findings: Findings, pictures: dict[str, str]) -> str:
    """The whole text. `pictures` has the caption of each figure by its name."""
    parts = [HEADING, _introduction(findings), scores_as_markdown(findings.results, findings.metric)]
    parts.append(_hardware(findings.results))
    if findings.notes:
        parts += ["## Notes", "\n".join(f"- {escape(note)}" for note in findings.notes)]
    parts += _differences(findings.results) + _published(findings)
    parts += [*map(_pool, findings.pools), *_improvements(findings)]
    parts += ["## Figures", *(f"![{caption}]({name}.png)" for name, caption in pictures.items())]
    return "\n\n".join(parts) + "\n"


def scores_as_markdown(results: list[Result], metric: str) -> str:
    """A table with a line for each result."""
    return markdown_table([shown_row(result, metric) for result in results])


def shown_row(result: Result, metric: str) -> dict[str, str]:
    """A result as text, by its column's heading."""
    row = score_row(result, metric)
    seeds = str(row["seeds"])
    if diverged := sum(curve.run.diverged for curve in result.counted):
        seeds += f" ({diverged} diverged)"
    if not result.finished:
        seeds += ", before the end" if any(curve.finished for curve in result.counted) else ", unfinished"
    if uncounted := len(result.curves) - len(result.counted):
        seeds += f" (+{uncounted} unfinished)"
    human, cleanba = row["human_normalized"], row["cleanba_200m_frames"]
    return {
        "task": result.title,
        "method": result.method,
        "seeds": seeds,
        "steps": f"{row['step']:,}",
        "seconds": f"{row['seconds']:,.0f}",
        metric.replace("_", " "): show_estimate(row["score"]),
        "human-normalised": "" if human is None else f"{human:.1%}",
        "Cleanba at 200M frames": "" if cleanba is None else show_number(cleanba),
    }


def show_estimate(estimate: Estimate) -> str:
    """The value, with any interval in brackets."""
    value, low, high = estimate
    return show_number(value) + ("" if low is None or high is None else f" ({show_number(low)} to {show_number(high)})")


def markdown_table(rows: list[dict[str, str]]) -> str:
    """Leaves out columns that are empty."""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    return _grid(names, [[row[name] for name in names] for row in rows])


def escape(text: str) -> str:
    """Text that Markdown shows as it is. An underscore inside a word needs no help."""
    return re.sub(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _grid(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(escape, line))} |" for line in lines)


def _introduction(findings: Findings) -> str:
    interval = "as a mean over seeds with a 95% bootstrap interval"
    if findings.metric == STORED_EVALUATION:
        return f"Each figure is the return that `oribi eval` stored, {interval}."
    text = (
        f"Each figure is the last {escape(findings.metric)}, {interval}. Where no seed is finished, it is taken at "
        "the last step that all have reached. Thin lines are unfinished seeds."
    )
    if any(curve.from_log for result in findings.results for curve in result.curves):
        text += f" A point is the mean of {findings.window or USUAL_WINDOW:,} episodes, as many from each env"
        text += "." if findings.window else f", or of fewer if fewer end in the last {RECENT_SHARE:.0%} of its steps."
    return text


def _hardware(results: list[Result]) -> str:
    kinds = {curve.run.hardware for result in results for curve in result.curves}
    warning = " It differs between runs, so their times do not compare." if len(kinds) > 1 else ""
    return escape(f"Hardware of a run: {'; '.join(sorted(kinds))}.{warning}")


def _differences(results: list[Result]) -> list[str]:
    """Tasks on which the methods differ in the same way share a table."""
    titles_by_table: dict[str, list[str]] = {}
    for rivals in by_task(results).values():
        methods, rows = [result.method for result in rivals], []
        for setting, choices in differing_settings(rivals).items():
            cells = {
                method: choice.value + (" (preset)" if choice.source == "preset" else "")
                for method, choice in choices.items()
            }
            rows.append([setting, *(cells.get(method, "") for method in methods)])
        if rows:
            titles_by_table.setdefault(_grid(["setting", *methods], rows), []).append(rivals[0].title)
    if not titles_by_table:
        return []
    return [
        "## Settings in which the methods differ",
        "A value marked (preset) was not given: it is the preset's, or the default where the preset has none.",
        *(f"On {escape('; '.join(titles))}:\n\n{table}" for table, titles in titles_by_table.items()),
    ]


def _published(findings: Findings) -> list[str]:
    if not findings.published:
        return []
    rows = [[one.title, one.label, f"{one.step:,}", show_number(one.score)] for one in findings.published]
    return [
        "## Published scores",
        "Each is taken as near to the runs' last step as the source reaches, on a straight line between its points.",
        _grid(["task", "method", "steps", "score"], rows),
        *map(escape, dict.fromkeys(one.baseline.credit for one in findings.published)),
    ]


def _pool(pool: Pool) -> str:
    rows = [[row.label, show_estimate(row.interquartile_mean), show_estimate(row.median)] for row in pool.aggregates]
    table = _grid(["method", "interquartile mean", "median"], rows)
    return f"## {escape(pool.title)}\n\nOn {escape('; '.join(pool.tasks))}:\n\n{table}"


def _improvements(findings: Findings) -> list[str]:
    if not findings.improvements:
        return []
    rows = [
        {
            "method": one.method,
            "rival": one.rival,
            "protocol": one.protocol,
            "tasks": f"{one.tasks}{'' if one.finished else ', unfinished'}",
            "probability": show_estimate(one.probability),
        }
        for one in findings.improvements
    ]
    return [
        "## Probability of improvement",
        "The chance that a run of the method beats a run of the rival, on one of the tasks that both have run on.",
        markdown_table(rows),
    ]
