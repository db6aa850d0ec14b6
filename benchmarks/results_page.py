"""Rewriting the tables of docs/results.md."""

import re
from pathlib import Path

from oribi.experiments.reports.tables import Table

DOCS = Path(__file__).resolve().parent.parent / "docs"


def replace_table(rows):
    """The table is found by the heading of its first column."""
    page, old_table = DOCS / "results.md", rf"^\| {next(iter(rows[0]))} \|.*\n(\|.*\n)*"
    table = Table.of(rows).markdown()
    page.write_text(re.sub(old_table, lambda _: table + "\n", page.read_text(), flags=re.M))
