"""`oribi report`."""

import sys
from pathlib import Path

from oribi.experiments.cli import COMMANDS
from oribi.experiments.reports.report import write_report
from oribi.experiments.reports.results import read_results
from oribi.experiments.reports.tables import scores_as_markdown
from oribi.experiments.settings.flags import Parser


def run(words: list[str]) -> None:
    """Carries out the command."""
    parser = Parser("report", COMMANDS["report"])
    parser.add_argument("folders", nargs="+", help="Runs, or folders with runs anywhere below them.")
    parser.add_argument("--out", help="Where the report goes. By default, report/ in the first folder.")
    parser.add_argument("--metric", default="episode_return", help="A key of metrics.jsonl, such as evaluation_return.")
    values = parser.read(words, {})
    folders = [Path(folder).expanduser() for folder in values["folders"]]
    out, metric = Path(values["out"] or folders[0] / "report").expanduser(), values["metric"]
    results = read_results(folders, metric)
    write_report(results, metric, out)
    print(scores_as_markdown(results, metric), flush=True)
    print(f"The curves and tables are in {out}. Begin with report.md.", file=sys.stderr)
