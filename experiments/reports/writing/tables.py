"""The tables of a report as data: the rows of its CSV files, and of what `oribi.report` returns."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from oribi.experiments.reports import aggregates
from oribi.experiments.reports.differences import differing_settings
from oribi.experiments.reports.findings import Findings
from oribi.experiments.reports.reading.curves import thinned
from oribi.experiments.reports.results import MOST_POINTS, Result, by_task
from oribi.experiments.reports.statistics import Estimate
from oribi.experiments.reports.text import readable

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
