"""`oribi.report`: what a report finds, and the files in which it says so.

`gather` reads the runs and compares them. Its `Findings` become the CSV files, report.md, scores.tex and the figures.
"""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic

from oribi.errors import OribiError
from oribi.experiments.config import PathLike
from oribi.experiments.reports.curves import (
    RECENT_SHARE,
    RETURN_METRICS,
    STORED_EVALUATION,
    TRAINING_RETURN,
    USUAL_WINDOW,
    WINDOWED_METRICS,
    read_curves,
    thinned,
)
from oribi.experiments.reports.figures import CAPTIONS, draw_figures, plan_figures
from oribi.experiments.reports.published import (
    Baseline,
    Comparison,
    MatchedBaseline,
    cleanba_score,
    compare,
    human_scale,
    match_baselines,
    read_baselines,
    scored_like_dopamine,
)
from oribi.experiments.reports.results import Result, by_task, differing_settings, make_results, note_cautions, relabel
from oribi.experiments.reports.runs import Notes, Task, find_runs, select
from oribi.experiments.reports.statistics import (
    MOST_POINTS,
    Aggregate,
    Improvement,
    Pool,
    compare_pairs,
    make_pools,
    mean_curve,
    mean_score,
)
from oribi.experiments.reports.tables import Estimate, Marked, Row, Table, escape, readable, show_estimate
from oribi.experiments.storage.run_folder import refuse_links, replacing
from oribi.settings import PositiveCount, Settings

_PAGE_FILE, _LATEX_FILE = "report.md", "scores.tex"
_HEADING = "# Oribi report"
_LATEX_PREAMBLE = (
    "% Needs \\usepackage{booktabs}. Means over seeds, with 95% bootstrap intervals in brackets.\n"
    "% A dagger marks unfinished runs, and a double dagger a published score at another step.\n"
)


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
    """Compares stored runs, as `oribi report` does. docs/reference/reports.md explains the tables.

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
    settings = ReportSettings(
        folders=_as_sequence(folders),
        out=out,  # type: ignore[arg-type]
        metric=metric,
        window=window,
        baselines=_as_sequence(baselines),
        labels={} if labels is None else labels,  # type: ignore[arg-type]
        only=_as_sequence(only),
        exclude=_as_sequence(exclude),
    )
    findings = gather(settings)
    if settings.out is not None:
        write_report(findings, settings.out, settings.folders)
    return {name: list(Table.of(rows(findings)).records()) for name, rows in _CSV_FILES.items()}


def _as_sequence(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


class ReportSettings(Settings):
    """The arguments of `oribi.report`, which explains each."""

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
    """All that a report says, from which its files are made."""

    metric: str
    window: int | None  # the user's, if they chose one
    results: list[Result]
    published: list[MatchedBaseline]
    comparisons: list[list[Comparison]]  # those of each result with each comparable baseline
    pools: list[Pool]
    improvements: list[Improvement]
    notes: list[str]


def gather(settings: ReportSettings, reproduced: Mapping[str, list[Baseline]] | None = None) -> Findings:
    """Reads the runs and compares them. `reproduced` has further baselines, by the name of their source."""
    metric, window, notes = readable(settings.metric), settings.window, Notes()
    if window and metric not in WINDOWED_METRICS:
        raise OribiError(f"A window applies to {' and '.join(WINDOWED_METRICS)}, and not to {metric}.")
    if settings.baselines and metric not in RETURN_METRICS:
        raise OribiError(f"Baselines are returns, so they cannot stand beside {metric}.")
    baselines = {str(name): read_baselines(str(name)) for name in settings.baselines} | dict(reproduced or {})

    runs = find_runs([Path(os.path.expanduser(folder)) for folder in settings.folders], notes)
    runs = select(runs, settings.only, settings.exclude, notes)
    results = relabel(make_results(read_curves(runs, metric, window, notes), notes), settings.labels)
    note_cautions(results, window, notes)

    published = [one for name, found in baselines.items() for one in match_baselines(name, found, results, notes)]
    if len({(one.task, one.label) for one in published}) < len(published):
        raise OribiError("Two baseline files have scores for the same agent on the same env. Rename one agent.")
    rivals = by_task(results)
    comparisons = [compare(result, one) for one in published if not one.caveat for result in rivals[one.task]]
    pools = make_pools(results, published, notes) if metric in RETURN_METRICS else []
    improvements = compare_pairs(results, notes) if metric in RETURN_METRICS else []
    return Findings(metric, window, results, published, comparisons, pools, improvements, notes.lines)


def write_report(findings: Findings, out: Path, folders: Iterable[Path]) -> None:
    """Replaces any earlier report in `out`, and refuses to replace anything else.

    The `folders` of runs may come from anyone, so no link inside them may lead to `out`.
    """
    out = Path(os.path.expanduser(out))
    try:
        for folder in folders:
            refuse_links(Path(os.path.abspath(os.path.expanduser(folder))), Path(os.path.abspath(out)))
        _clear(out)
        figures = plan_figures(
            findings.metric, findings.results, findings.published, findings.pools, findings.improvements
        )
        for name, text in ((_PAGE_FILE, _page(findings, figures)), (_LATEX_FILE, _latex(findings))):
            with replacing(out / name) as file:
                file.write(text.encode())
        for name, rows in _CSV_FILES.items():
            Table.of(rows(findings)).write_csv(out / f"{name}.csv")
        draw_figures(figures, out)
    except OSError as error:
        raise OribiError(f"Cannot write {error.filename or out}: {error.strerror}.") from None


def _clear(out: Path) -> None:
    """Makes the folder, or removes an earlier report's files from it. Raises if other files have their names."""
    names = [_PAGE_FILE, _LATEX_FILE, *(f"{name}.csv" for name in _CSV_FILES)]
    names += [f"{name}.{kind}" for name in CAPTIONS for kind in ("png", "pdf")]
    earlier = out / _PAGE_FILE
    taken = [name for name in names if (out / name).exists() or (out / name).is_symlink()]
    is_report = earlier.is_file() and not earlier.is_symlink() and earlier.read_bytes().startswith(_HEADING.encode())
    if taken and not is_report:
        raise OribiError(f"{out / taken[0]} is not part of a report, and would be replaced. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    for name in taken:
        if name != _PAGE_FILE:  # The page stays, to mark the folder as a report's if writing fails.
            (out / name).unlink()


def _score_row(result: Result, metric: str) -> Row:
    is_return = metric in RETURN_METRICS
    scale = human_scale(result.task) if is_return else None
    like_dopamine = scored_like_dopamine(result) if is_return else None
    return {
        "task": result.title,
        "method": result.method,
        "seeds": len(result.counted),
        "unfinished_seeds": sum(not curve.finished for curve in result.curves),
        "step": result.step,
        "seconds": float(np.mean([np.interp(float(result.step), c.steps, c.seconds) for c in result.counted])),
        "score": mean_score(result),
        "human_normalized": None if scale is None else float(scale.normalize(result.scores).mean()),
        "cleanba_200m_frames": cleanba_score(result.task) if is_return else None,
        "last_250k_steps": None if like_dopamine is None else float(like_dopamine.mean()),
    }


def _run_rows(findings: Findings) -> Iterator[Row]:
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


def _curve_rows(findings: Findings) -> Iterator[Row]:
    for result in findings.results:
        seeds = len(result.counted)
        for step, mean, low, high in mean_curve(result, "steps").T.tolist():
            score = Estimate(mean, low, high) if seeds > 1 else Estimate(mean)
            yield {"task": result.title, "method": result.method, "seeds": seeds, "step": int(step), "score": score}


def _run_curve_rows(findings: Findings) -> Iterator[Row]:
    for result in findings.results:
        for curve in result.curves:
            names = {"task": result.title, "method": result.method, "seed": curve.run.seed}
            for index in thinned(len(curve.steps), MOST_POINTS):
                step, seconds, score = curve.steps[index], curve.seconds[index], curve.values[index]
                yield names | {"step": int(step), "seconds": float(seconds), "score": float(score)}


def _difference_rows(findings: Findings) -> Iterator[Row]:
    for rivals in by_task(findings.results).values():
        for setting, choices in differing_settings(rivals).items():
            for method, choice in choices.items():
                yield {"task": rivals[0].title, "method": method, "setting": setting, **choice._asdict()}


def _baseline_rows(findings: Findings) -> Iterator[Row]:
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


def _aggregate_rows(findings: Findings) -> Iterator[Row]:
    for pool in findings.pools:
        for row in pool.aggregates:
            yield _pool_columns(pool, row) | {
                "interquartile_mean": row.interquartile_mean,
                "median": row.median,
                "median_last_250k_steps": row.median_like_dopamine and row.median_like_dopamine.value,
            }


def _aggregate_curve_rows(findings: Findings) -> Iterator[Row]:
    for pool in findings.pools:
        for row in pool.aggregates:
            for point in row.curve:
                yield _pool_columns(pool, row) | point._asdict()


def _profile_rows(findings: Findings) -> Iterator[Row]:
    for pool in findings.pools:
        for row, shares in zip(pool.aggregates, pool.profiles, strict=True):
            for threshold, share in zip(pool.thresholds.tolist(), shares, strict=True):
                yield _pool_columns(pool, row) | {"threshold": threshold, "share_above": share}


def _pool_columns(pool: Pool, row: Aggregate) -> Row:
    return {"pool": pool.title, "tasks": "; ".join(pool.tasks), "method": row.method, "finished": row.finished}


# The rows of each CSV file. docs/reference/reports.md lists the files.
_CSV_FILES: dict[str, Callable[[Findings], Iterable[Row]]] = {
    "scores": lambda findings: (_score_row(result, findings.metric) for result in findings.results),
    "runs": _run_rows,
    "curves": _curve_rows,
    "run_curves": _run_curve_rows,
    "differences": _difference_rows,
    "baselines": _baseline_rows,
    "comparisons": lambda findings: (point._asdict() for points in findings.comparisons for point in points),
    "aggregates": _aggregate_rows,
    "aggregate_curves": _aggregate_curve_rows,
    "profiles": _profile_rows,
    "improvements": lambda findings: (improvement._asdict() for improvement in findings.improvements),
    "notes": lambda findings: ({"note": note} for note in findings.notes),
}


def _page(findings: Findings, figures: Iterable[str]) -> str:
    """The text of report.md, which shows the figures with those names."""
    parts = [_HEADING, _introduction(findings), scores_table(findings).markdown(), _hardware(findings.results)]
    if findings.notes:
        parts += ["## Notes", "\n".join(f"- {escape(note)}" for note in findings.notes)]
    parts += _differences_section(findings.results)
    if findings.published:
        rows = [[one.title, one.label, one.step, one.score] for one in findings.published]
        parts += [
            "## Published scores",
            "Each is taken as near to the runs' last step as the source reaches, on a straight line between its "
            "points.",
            Table(["task", "method", "steps", "score"], rows).markdown(),
            *map(escape, _credits(findings)),
        ]
    if findings.comparisons:
        parts += [
            "## Runs beside published scores",
            "The runs are scored as the source scores its own, at the last published point that they have reached. "
            "The gap is their return minus the published one, and there is none until they reach a point. "
            "The range beside a published score is the source's own spread.",
            comparisons_table(findings).markdown(),
        ]
    for pool in findings.pools:
        table = Table.of(map(_shown_aggregate, pool.aggregates))
        parts += [f"## {escape(pool.title)}", f"On {escape('; '.join(pool.tasks))}:", table.markdown()]
    if findings.improvements:
        parts += [
            "## Probability of improvement",
            "The chance that a run of the method beats a run of the rival, on one of the tasks that both have run on.",
            Table.of(map(_shown_improvement, findings.improvements)).markdown(),
        ]
    parts += ["## Figures", *(f"![{CAPTIONS[name]}]({name}.png)" for name in figures)]
    return "\n\n".join(parts) + "\n"


def scores_table(findings: Findings) -> Table:
    """The table of scores that report.md begins with, and that the command prints."""
    return Table.of(shown_score(result, findings.metric) for result in findings.results)


def shown_score(result: Result, metric: str) -> Row:
    """A result's row in the table of scores, with remarks on its seeds."""
    row = _score_row(result, metric)
    seeds = str(row["seeds"])
    if diverged := sum(curve.run.diverged for curve in result.counted):
        seeds += f" ({diverged} diverged)"
    if not result.finished:
        seeds += ", before the end" if any(curve.finished for curve in result.counted) else ", unfinished"
    if uncounted := len(result.curves) - len(result.counted):
        seeds += f" (+{uncounted} unfinished)"
    human = row["human_normalized"]
    return {
        "task": result.title,
        "method": result.method,
        "seeds": seeds,
        "steps": row["step"],
        "seconds": round(row["seconds"]),
        metric.replace("_", " "): row["score"],
        "over the last 250,000 steps": row["last_250k_steps"],
        "human-normalised": None if human is None else f"{human:.1%}",
        "Cleanba at 200M frames": row["cleanba_200m_frames"],
    }


def _shown_improvement(one: Improvement) -> Row:
    return {
        "method": one.method,
        "rival": one.rival,
        "protocol": one.protocol or None,
        "tasks": f"{one.tasks}{'' if one.finished else ', unfinished'}",
        "probability": one.probability,
    }


def comparisons_table(findings: Findings) -> Table:
    """The table of each result beside each comparable baseline, which `oribi reproduce` prints."""
    return Table.of(map(_shown_comparison, findings.comparisons))


def _shown_comparison(points: list[Comparison]) -> Row:
    last, within = points[-1], sum(point.verdict == "within" for point in points)
    published = show_estimate(Estimate(last.published, last.low, last.high))
    is_reached = last.published_step == last.step
    return {
        "task": last.task,
        "method": last.method,
        "seeds": last.seeds,
        "steps": last.step,
        "return": last.score,
        "source": last.baseline.removesuffix(", published"),
        "published": published if is_reached else f"{published} at {last.published_step:,} steps",
        "gap": last.score - last.published if is_reached else None,
        "verdict": last.verdict and f"{last.verdict} the spread; within it at {within} of {len(points)} points",
    }


def _shown_aggregate(row: Aggregate) -> Row:
    return {
        "method": row.label,
        "interquartile mean": row.interquartile_mean,
        "median": row.median,
        "median over the last 250,000 steps": row.median_like_dopamine,
    }


def _latex_pool(pool: Pool) -> Table:
    headings = [pool.title, "Interquartile mean", "Median"]
    return Table(headings, [[row.label, row.interquartile_mean, row.median] for row in pool.aggregates])


def _credits(findings: Findings) -> Iterable[str]:
    return dict.fromkeys(one.baseline.credit for one in findings.published)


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
    """The paragraphs on settings that differ. Tasks on which the methods differ in the same way share a table."""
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
            titles_by_table.setdefault(Table(["setting", *methods], rows).markdown(), []).append(rivals[0].title)
    if not titles_by_table:
        return []
    return [
        "## Settings in which the methods differ",
        "A value marked (preset) was not given: it is the preset's, or the default where the preset has none.",
        *(f"On {escape('; '.join(titles))}:\n\n{table}" for table, titles in titles_by_table.items()),
    ]


def _latex(findings: Findings) -> str:
    """The text of scores.tex: a table of tasks by methods, and a table for each pool."""
    ours, theirs = dict[tuple[Task, str], Any](), dict[tuple[Task, str], Any]()  # cells by task and column
    for result in findings.results:
        score = mean_score(result)
        ours[result.task, result.method] = score if result.finished else Marked(score, "dagger")
    for one in findings.published:
        theirs[one.task, one.label] = one.score if one.has_same_budget else Marked(one.score, "ddagger")
    methods, baselines = (dict.fromkeys(column for _, column in cells) for cells in (ours, theirs))
    rows = [
        [
            rivals[0].title,
            *(ours.get((task, name)) for name in methods),
            *(theirs.get((task, name)) for name in baselines),
        ]
        for task, rivals in by_task(findings.results).items()
    ]
    tables = [Table(["Task", *methods, *baselines], rows)]
    tables += map(_latex_pool, findings.pools)
    credits = "".join(f"% {credit}\n" for credit in _credits(findings))
    return _LATEX_PREAMBLE + credits + "\n\\bigskip\n".join(table.latex() for table in tables)
