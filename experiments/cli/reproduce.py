"""`oribi reproduce`, which trains a published experiment as a sweep, and reports it beside the published scores."""

import textwrap

from oribi.errors import OribiError
from oribi.experiments.cli import COMMANDS
from oribi.experiments.cli.sweep import JobFlags, train_sweep
from oribi.experiments.flags import Parser
from oribi.experiments.jobs import leaving_gpus_alone, refuse_edits
from oribi.experiments.reports.report import ReportSettings, comparisons_table, gather, write_report
from oribi.experiments.reproduce import (
    FOLDER,
    Publication,
    PublishedExperiment,
    read_experiment,
    read_publication,
    shipped_experiments,
)
from oribi.experiments.terminal import say

_WRAPPER = textwrap.TextWrapper(110, subsequent_indent=" " * 13, break_on_hyphens=False)


def reproduce_command(argv: list[str]) -> None:
    """Carries out `oribi reproduce`."""
    parser = Parser("reproduce", COMMANDS["reproduce"])
    parser.add_argument(
        "name", nargs="?", help="An experiment, or a TOML file of your own. Without it, all are listed."
    )
    parser.add_argument("--out", help="The experiment's folder. By default, runs/NAME.")
    parser.add_argument("--seeds", nargs="+", metavar="SEED", help="These seeds, in place of the experiment's.")
    parser.add_argument("--envs", nargs="+", metavar="ENV", help="Only these of the experiment's envs.")
    parser.add_argument("--no-train", action="store_true", help="Compare the runs as far as they have come.")
    values = parser.read(argv, {"experiment": JobFlags})
    name, out, only_compare = (values.pop(key) for key in ("name", "out", "no_train"))
    replaced = {key: given for key in ("seeds", "envs") if (given := values.pop(key))}
    at_a_time = JobFlags(**values).jobs
    if name is None:
        for own_name, path in shipped_experiments().items():
            print(_describe(own_name, read_publication(path), ()), end="\n\n")
        say(f"Train one with oribi reproduce NAME. Their files are in {FOLDER}.")
        return
    with leaving_gpus_alone():
        experiment = read_experiment(name, out, replaced)
    say(_describe(name, experiment.publication, experiment.publication.departures))
    if not only_compare:
        train_sweep(experiment.root, experiment.jobs, at_a_time)
    _compare(experiment)


def _describe(name: str, publication: Publication, departures: tuple[str, ...]) -> str:
    facts = [("source", publication.source), ("protocol", publication.protocol), ("cost", publication.cost)]
    has_curves = any(len(points) > 1 for points in publication.scores.values())
    published = "the learning curve" if has_curves else "the final score"
    lines = [f"{name}: {published} of {publication.agent} on {', '.join(publication.scores)}"]
    for heading, text in facts + [("departure", departure) for departure in departures]:
        lines += _WRAPPER.wrap(f"  {heading:<11}{text}")
    return "\n".join(lines)


def _compare(experiment: PublishedExperiment) -> None:
    """Writes the report of the experiment's runs, and prints how they compare. Other runs in its folder are ignored."""
    root, jobs, publication = experiment
    if not (folders := tuple(job.out for job in jobs if job.out.is_dir())):
        raise OribiError(f"{root} holds no run of this experiment. Leave out --no-train, or give its --out.")
    refuse_edits(jobs)
    settings = ReportSettings(folders=folders, metric=publication.metric)
    findings = gather(settings, {publication.agent: publication.baselines()})
    write_report(findings, root / "report", [root])
    print(comparisons_table(findings).markdown(), flush=True)
    if any(len(points) == 1 for points in publication.scores.values()):
        say("Where only a final score is published, there is no verdict.")
    say(f"The curves are in {root / 'report' / 'steps.png'}, and the tables in report.md beside it.")
