r"""The tables of a report as data: the rows of its CSV files, and of what `oribi.report` returns.

report.md.

scores.tex: tables to `\input` into a paper that loads booktabs.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from oribi.experiments.reports import aggregates
from oribi.experiments.reports.aggregates import Pool
from oribi.experiments.reports.curves import RECENT_SHARE, STORED_EVALUATION, USUAL_WINDOW, thinned
from oribi.experiments.reports.findings import Findings, differing_settings
from oribi.experiments.reports.results import MOST_POINTS, Result, by_task
from oribi.experiments.reports.statistics import Estimate
from oribi.experiments.reports.text import readable, show_number

Row = dict[str, Any]


def flat_rows(table: str, findings: Findings) -> Iterator[Row]:
    """The table's rows, with three columns for each estimate. They come one by one, as there may be millions."""
    for row in TABLES[table](findings):
        flat: Row = {}
        for name, value in row.items():
            if isinstance(value, Estimate):
                flat |= {name: value.value, f"{name}_low": value.low, f"{name}_high": value.high}
            else:
                flat[name] = value
        yield flat


def score_row(result: Result, metric: str) -> Row:
    """A line of scores.csv."""
    scale = aggregates.human_scale(result.task) if aggregates.is_score(metric) else None
    return {
        "task": result.title,
        "method": result.method,
        "seeds": len(result.counted),
        "unfinished_seeds": sum(not curve.finished for curve in result.curves),
        "step": result.step,
        "seconds": float(np.mean([np.interp(float(result.step), c.steps, c.seconds) for c in result.counted])),
        "score": result.score,
        "human_normalized": None if scale is None else float(scale.normalize(result.scores).mean()),
        "cleanba_200m_frames": aggregates.cleanba_score(result.task) if aggregates.is_score(metric) else None,
    }


def _scores(findings: Findings) -> Iterator[Row]:
    for result in findings.results:
        yield score_row(result, findings.metric)


def _runs(findings: Findings) -> Iterator[Row]:
    for result in findings.results:
        for curve in result.curves:
            yield {
                "task": result.title,
                "method": result.method,
                "seed": curve.run.seed,
                "finished": curve.finished,
                "step": int(curve.steps[-1]),
                "seconds": float(curve.seconds[-1]),
                "score": float(curve.values[-1]),
                "folder": readable(str(curve.run.folder)),
            }


def _curves(findings: Findings) -> Iterator[Row]:
    for result in findings.results:
        seeds = len(result.counted)
        for step, mean, low, high in np.transpose(result.mean_curve("steps")).tolist():
            score = Estimate(mean, low, high) if seeds > 1 else Estimate(mean)
            yield {"task": result.title, "method": result.method, "seeds": seeds, "step": int(step), "score": score}


def _run_curves(findings: Findings) -> Iterator[Row]:
    for result in findings.results:
        for curve in result.curves:
            names = {"task": result.title, "method": result.method, "seed": curve.run.seed}
            for index in thinned(len(curve.steps), MOST_POINTS):
                step, seconds, score = curve.steps[index], curve.seconds[index], curve.values[index]
                yield names | {"step": int(step), "seconds": float(seconds), "score": float(score)}


def _differences(findings: Findings) -> Iterator[Row]:
    for rivals in by_task(findings.results).values():
        for setting, choices in differing_settings(rivals).items():
            for method, choice in choices.items():
                yield {"task": rivals[0].title, "method": method, "setting": setting, **choice._asdict()}


def _baselines(findings: Findings) -> Iterator[Row]:
    for one in findings.published:
        for step, score in zip(one.baseline.steps.tolist(), one.baseline.scores.tolist(), strict=True):
            yield {
                "task": one.title,
                "method": one.label,
                "comparable": not one.caveat,
                "step": int(step),
                "score": score,
                "source": one.baseline.credit,
            }


def _aggregates(findings: Findings) -> Iterator[Row]:
    for pool in findings.pools:
        for row in pool.aggregates:
            yield _pool_columns(pool, row) | {"interquartile_mean": row.interquartile_mean, "median": row.median}


def _aggregate_curves(findings: Findings) -> Iterator[Row]:
    for pool in findings.pools:
        for row in pool.aggregates:
            for point in row.curve:
                yield _pool_columns(pool, row) | point._asdict()


def _profiles(findings: Findings) -> Iterator[Row]:
    for pool in findings.pools:
        for row, shares in zip(pool.aggregates, pool.profiles, strict=True):
            for threshold, share in zip(pool.thresholds.tolist(), shares, strict=True):
                yield _pool_columns(pool, row) | {"threshold": threshold, "share_above": share}


def _pool_columns(pool: aggregates.Pool, row: aggregates.Aggregate) -> Row:
    return {"pool": pool.title, "tasks": "; ".join(pool.tasks), "method": row.method, "finished": row.finished}


def _improvements(findings: Findings) -> Iterator[Row]:
    for improvement in findings.improvements:
        yield improvement._asdict()


def _notes(findings: Findings) -> Iterator[Row]:
    for note in findings.notes:
        yield {"note": note}


TABLES: dict[str, Callable[[Findings], Iterator[Row]]] = {
    "scores": _scores,
    "runs": _runs,
    "curves": _curves,
    "run_curves": _run_curves,
    "differences": _differences,
    "baselines": _baselines,
    "aggregates": _aggregates,
    "aggregate_curves": _aggregate_curves,
    "profiles": _profiles,
    "improvements": _improvements,
    "notes": _notes,
}


HEADING = "# Oribi report"


def page(findings: Findings, pictures: dict[str, str]) -> str:
    """The whole text. `pictures` has the caption of each figure by its name."""
    parts = [HEADING, _introduction(findings), scores_as_markdown(findings.results, findings.metric)]
    parts.append(_hardware(findings.results))
    if findings.notes:
        parts += ["## Notes", "\n".join(f"- {escape(note)}" for note in findings.notes)]
    parts += _differences_section(findings.results) + _published(findings)
    parts += [*map(_pool, findings.pools), *_improvements_section(findings)]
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


def _differences_section(results: list[Result]) -> list[str]:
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


def _improvements_section(findings: Findings) -> list[str]:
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


_PREAMBLE = (
    "% Needs \\usepackage{booktabs}. Means over seeds, with 95% bootstrap intervals in brackets.\n"
    "% A dagger marks unfinished runs, and a double dagger a published score at another step.\n"
)
_UNFINISHED = r"$^\dagger$"
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # A line of a table that begins with one of these would be read as an argument of the line break before it.
    | {character: "{" + character + "}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def latex_tables(findings: Findings) -> str:
    """One with a row for each task and a column for each method, and one for each pool."""
    methods = list(dict.fromkeys(result.method for result in findings.results))
    baselines = list(dict.fromkeys(one.label for one in findings.published))
    rows = []
    for task, rivals in by_task(findings.results).items():
        ours = {result.method: _result(result) for result in rivals}
        theirs = {
            one.label: _number(one.score) + ("" if one.has_same_budget else r"$^\ddagger$")
            for one in findings.published
            if one.task == task
        }
        cells = [ours.get(method, "--") for method in methods] + [theirs.get(label, "--") for label in baselines]
        rows.append([_escape(rivals[0].title), *cells])
    tables = [_tabular(["Task", *methods, *baselines], rows)]
    for pool in findings.pools:
        rows = [
            [_escape(row.label), _estimate(row.interquartile_mean), _estimate(row.median)] for row in pool.aggregates
        ]
        tables.append(_tabular([pool.title, "Interquartile mean", "Median"], rows))
    sources = "".join(f"% {credit}\n" for credit in dict.fromkeys(one.baseline.credit for one in findings.published))
    return _PREAMBLE + sources + "\n\\bigskip\n".join(tables)


def _tabular(headings: list[str], rows: list[list[str]]) -> str:
    header, *body = (" & ".join(cells) + r" \\" for cells in [list(map(_escape, headings)), *rows])
    columns = "l" + "r" * (len(headings) - 1)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def _result(result: Result) -> str:
    return _estimate(result.score) + ("" if result.finished else _UNFINISHED)


def _estimate(estimate: Estimate) -> str:
    value, low, high = estimate
    return _number(value) + ("" if low is None or high is None else f" [{_number(low)}, {_number(high)}]")


def _number(value: float) -> str:
    return show_number(value).replace("-", "$-$")


def _escape(text: str) -> str:
    return text.translate(_ESCAPES)
