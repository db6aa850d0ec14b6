"""`oribi search`."""

import functools

from oribi.errors import RunFailed
from oribi.experiments.cli import COMMANDS
from oribi.experiments.flags import Parser
from oribi.experiments.jobs import leaving_gpus_alone, run_all
from oribi.experiments.search.search_file import Search, read_search, refuse_idle_settings
from oribi.experiments.search.trials import TrainAll, load_trials, train_jobs
from oribi.experiments.storage.run_folder import locked
from oribi.experiments.terminal import require_extra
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
    train_all = functools.partial(run_all, at_a_time=SearchFlags(**values).jobs)
    with leaving_gpus_alone():
        run_search(read_search(file, out), train_all)


def run_search(search: Search, train_all: TrainAll) -> None:
    """Trains the trials and then the winner's fresh seeds. The report follows them, whatever ends the search."""
    require_extra("search", "oribi search", "optuna", "tomli_w")
    from oribi.experiments.search import methods as loop
    from oribi.experiments.search import methods as study
    from oribi.experiments.search import report

    study.keep_quiet()
    method = loop.METHODS[search.settings.method](search)
    report.refuse_to_replace(search)
    if not load_trials(search):
        refuse_idle_settings(search)
    with locked(search.root, "search"):
        trials = loop.run_trials(method, train_all, on_save=functools.partial(report.write_report, method))
        winner = loop.find_winner(method, trials)
        if not winner:
            raise RunFailed(f"No trial in {search.root} has finished. For a new search, choose another out.")
        try:
            train_jobs(search, list(winner.fresh_jobs.values()), train_all)
        finally:
            report.write_report(method, trials, with_figure=True)
    print(*report.findings(search, trials, winner), sep="\n")
    print(f"The report is {search.root / report.PAGE_FILE}. To train it again: {report.command_to_repeat(search)}")
    if None in loop.fresh_scores(search, winner).values():
        raise RunFailed("The winner has failed on a fresh seed. The same command tries it again.")
