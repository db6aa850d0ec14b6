"""`oribi search`."""

import functools

from oribi.experiments.cli import COMMANDS
from oribi.experiments.cli.workers import search_worker
from oribi.experiments.extras import require_extra
from oribi.experiments.search.search_file import read_search
from oribi.experiments.settings.flags import Parser
from oribi.experiments.storage.run_folder import locked
from oribi.experiments.sweeps.scheduler import run_all
from oribi.settings import PositiveCount, Settings


class SearchFlags(Settings):
    """The command's own flags."""

    jobs: PositiveCount | None = None
    """Runs at a time. By default one for each GPU or, without any, for each core."""

    @classmethod
    def _title(cls) -> str:
        return "The search"


def run(words: list[str]) -> None:
    """Carries out the command."""
    parser = Parser("search", COMMANDS["search"])
    parser.add_argument("file", help="A sweep file of one agent and one env, with ranges under [vary].")
    parser.add_argument("--out", help="The search's folder. By default, the file's out, or runs/NAME for NAME.toml.")
    values = parser.read(words, {"search": SearchFlags})
    file, out = values.pop("file"), values.pop("out")
    train_all = functools.partial(run_all, at_a_time=SearchFlags(**values).jobs, worker=search_worker.__name__)
    search = read_search(file, out)
    require_extra("search", "oribi search", "optuna", "tomli_w")
    from oribi.experiments.search import loop, report, study

    study.keep_quiet()
    method = loop.METHODS[search.settings.method](search)
    report.refuse_to_replace(search)
    with locked(search.root, "search"):
        trials = loop.run_trials(method, train_all)
        winner = loop.find_winner(method, trials)
        report.write_best(search, winner)
        fresh_scores = loop.train_again(search, winner, train_all)
        report.write_report(method, trials, winner, fresh_scores)
    print(report.summary(search, winner, fresh_scores))
    print(f"The report is {search.root / report.PAGE_FILE}. To train it again: {report.command_to_repeat(search)}")
