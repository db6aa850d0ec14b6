"""`oribi check`."""

from oribi.experiments.cli.train import read_run
from oribi.experiments.training.check import check


def run(words: list[str]) -> None:
    """Carries out the command."""
    env, (agent, network, settings) = read_run("check", words)
    check(agent, env, network, settings)
