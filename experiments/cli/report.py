"""The command `oribi report` and its flags."""

import sys
from pathlib import Path

from oribi.experiments.cli import COMMANDS
from oribi.experiments.flags import Parser
from oribi.experiments.reports.report import ReportSettings, gather, scores_table, write_report


def report_command(argv: list[str]) -> None:
    """`oribi report`: writes the report's files, and prints its table of scores."""
    values = _parser().read(argv, {})
    out = Path(values.pop("out") or Path(values["folders"][0], "report"))
    values["labels"] = dict(values["labels"])
    settings = ReportSettings(**values)
    findings = gather(settings)
    write_report(findings, out, settings.folders)
    encoding = sys.stdout.encoding or "utf-8"  # An ASCII terminal cannot show every name.
    table = scores_table(findings).markdown()
    print(table.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    print(f"The curves and tables are in {out}. Begin with report.md.", file=sys.stderr)


def _parser() -> Parser:
    parser = Parser("report", COMMANDS["report"])
    parser.add_argument("folders", nargs="+", help="Runs, or folders with runs anywhere below them.")
    parser.add_argument("--out", help="Where the report goes. By default, report/ in the first folder.")
    parser.add_argument(
        "--metric",
        default="episode_return",
        help="A key of metrics.jsonl, such as evaluation_return, or stored_evaluation for what oribi eval stored.",
    )
    parser.add_argument(
        "--window",
        metavar="EPISODES",
        help="Episodes in each point of episode_return. By default 100, or fewer if fewer have ended recently.",
    )
    repeated = parser.add_argument_group("flags that may be repeated")
    repeated.add_argument(
        "--baseline",
        dest="baselines",
        action="append",
        default=[],
        metavar="FILE",
        help="A CSV file of published scores, or dopamine for Dopamine's DQN, Rainbow and IQN on Atari.",
    )
    repeated.add_argument(
        "--label",
        dest="labels",
        action="append",
        default=[],
        nargs=2,
        metavar=("NAME", "LABEL"),
        help="Your own name for a method or a task.",
    )
    for flag, text in (
        ("--only", "Keep the runs with this env, agent, seed or setting. A * stands for anything."),
        ("--exclude", "Leave such runs out."),
    ):
        repeated.add_argument(flag, action="append", default=[], metavar="NAME=VALUE", help=text)
    return parser
