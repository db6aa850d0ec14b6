"""`oribi match`, which plays stored runs against each other."""

import dataclasses
import json

from oribi.errors import OribiError
from oribi.experiments.cli import COMMANDS
from oribi.experiments.cli.policy import NAME_THE_ENV, trusted_env
from oribi.experiments.evaluation import EvaluationSettings
from oribi.experiments.flags import Parser
from oribi.experiments.games import split_entry
from oribi.experiments.match import GAMES_PER_PAIR, SET_BY_A_MATCH, match
from oribi.experiments.storage.run_folder import RunFolder
from oribi.settings import PositiveCount


class _MatchSettings(EvaluationSettings):
    """The flags of `oribi match`."""

    episodes: PositiveCount = GAMES_PER_PAIR
    """Games for each pair of entries."""


def match_command(argv: list[str]) -> None:
    """`oribi match`: prints the wins, draws and losses of every pair of entries, and their ratings."""
    parser = Parser("match", COMMANDS["match"])
    parser.add_argument("entries", nargs="+", help="Runs, and random. RUN@STEP or RUN@best names a checkpoint.")
    parser.add_argument("--env", help="The game. By default, the one that the first run was trained on.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    settings = parser.read(argv, {"evaluation": _MatchSettings}, hidden=SET_BY_A_MATCH)
    entries, env, as_json = (settings.pop(name) for name in ("entries", "env", "json"))
    if not (runs := [RunFolder(split_entry(entry)[0]) for entry in entries if entry != "random"]):
        raise OribiError("A match needs at least one run.")
    result = match(entries, env or trusted_env(runs[0], runs[0].path, NAME_THE_ENV), **settings)
    print(json.dumps(dataclasses.asdict(result)) if as_json else result)
