"""One table in each of its formats."""

from pathlib import Path

from oribi.experiments.reports.tables import Estimate, Marked, Table

ROWS = [
    {"name": "=a_", "steps": 12000, "score": Estimate(-1.5, -2.0, 1234.5), "unused": None},
    {"name": "b|c", "steps": None, "score": Estimate(0.12345), "unused": None},
]


def test_markdown_shows_numbers_and_leaves_out_an_empty_column():
    assert Table.of(ROWS).markdown().splitlines() == [
        "| name | steps | score |",
        "| --- | --- | --- |",
        r"| =a\_ | 12,000 | -1.5 (-2 to 1,234) |",
        r"| b\|c |  | 0.123 |",
    ]


def test_csv_keeps_every_digit_and_is_not_written_without_rows():
    Table.of(iter(ROWS)).write_csv(Path("full.csv"))
    Table.of([]).write_csv(Path("empty.csv"))
    assert not Path("empty.csv").exists()
    assert Path("full.csv").read_text().splitlines() == [
        "name,steps,score,score_low,score_high,unused",
        "'=a_,12000,-1.5,-2.0,1234.5,",
        "b|c,,0.12345,,,",
    ]


def test_latex_marks_cells_and_keeps_columns_with_one_heading():
    table = Table(["Task", "Task", "PPO"], [["a_b", Marked(Estimate(-1.0, -2.0, 0.0), "dagger"), None]])
    assert table.latex().splitlines()[2:5] == [
        r"Task & Task & PPO \\",
        r"\midrule",
        r"a\_b & $-$1 [$-$2, 0]$^\dagger$ & -- \\",
    ]
