"""`oribi check`."""

from oribi.experiments.check import check
from oribi.experiments.cli.train import read_run
from oribi.experiments.config import OF_THE_FOLDER, RunSettings
from oribi.settings import given_values


def run(words: list[str]) -> None:
    """Carries out the command."""
    env, (agent, network, settings) = read_run("check", words)
    of_the_folder = () if settings.out else OF_THE_FOLDER  # `oribi train` would choose a folder for these.
    kept = {name: value for name, value in given_values(settings).items() if name not in of_the_folder}
    check(agent, env, network, RunSettings(**kept))
