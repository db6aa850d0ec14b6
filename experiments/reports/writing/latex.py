"""scores.tex: tables to `\\input` into a paper that loads booktabs."""

from oribi.experiments.reports.findings import Findings
from oribi.experiments.reports.results import Result, by_task
from oribi.experiments.reports.statistics import Estimate
from oribi.experiments.reports.text import show_number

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
