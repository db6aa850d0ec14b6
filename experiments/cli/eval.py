"""`oribi eval`."""

import json
import statistics
from pathlib import Path
from typing import Any

from oribi.agents import Agent
from oribi.errors import OribiError, RunFailed
from oribi.experiments.cli import COMMANDS
from oribi.experiments.cli.stored_policy import add_policy_flags, read_policy_flags
from oribi.experiments.evaluation.games import Evaluation, as_data
from oribi.experiments.evaluation.settings import EvaluationSettings
from oribi.experiments.evaluation.stored import EVALUATION_FILE, evaluate_run, store_evaluation
from oribi.experiments.settings.flags import Parser
from oribi.experiments.storage.loading import Which
from oribi.experiments.storage.run_folder import METRICS_FILE, RunFolder, refuse_links
from oribi.experiments.terminal import say

_FOR_ONE_RUN = ("video", "env_kwargs", "wrappers", "backend", "atari_protocol")


def run(words: list[str]) -> None:
    """Carries out the command."""
    parser = Parser("eval", COMMANDS["eval"])
    parser.add_argument("run", help="A run's folder, or one with runs below it, whose results are then stored.")
    parser.add_argument("--env", help="By default, the env that it was trained on. Put commas between several.")
    add_policy_flags(parser)
    parser.add_argument("--json", action="store_true", help="Print one JSON object for each run.")
    settings = parser.read(words, {"evaluation": EvaluationSettings})
    path, env, as_json = (settings.pop(name) for name in ("run", "env", "json"))
    which, agent = read_policy_flags(settings)
    EvaluationSettings(**settings)  # A bad flag is refused before any run is loaded.
    folder = RunFolder(path)
    below = [] if folder.holds_a_run() else sorted(found.parent for found in folder.path.rglob(METRICS_FILE))
    if below:
        _evaluate_all(below, folder.path, env, which, settings, as_json, agent)
        return
    env, _, games = evaluate_run(folder, env, which, settings, folder.path, agent)
    print(_as_json(games) if as_json else _in_words(env, games))
    if settings.get("video") and not as_json:
        print(f"The first game, with a return of {games.returns[0]:,.2f}, is in {settings['video']}.")


def _evaluate_all(
    runs: list[Path],
    root: Path,
    env: str | None,
    which: Which,
    settings: dict[str, Any],
    as_json: bool,
    agent: type[Agent] | None,
) -> None:
    """A report takes the results as scores on each run's own task, so nothing here may change the task."""
    for name in _FOR_ONE_RUN:
        if name in settings:
            raise OribiError(f"{name} applies to a single run, but {root} holds {len(runs)}. Name one of them.")
    failed = 0
    for path in runs:
        folder = RunFolder(path)
        try:
            refuse_links(root, path)
            stored = folder.read()
            own_env = env if env == stored.env.name else None
            own_agent = agent if agent and agent.__name__ == stored.algorithm else None
            _, step, games = evaluate_run(folder, own_env, which, settings, root, own_agent)
            store_evaluation(folder, step, which, games, settings)
        except OribiError as error:
            failed += 1
            say(f"oribi: {folder.path} is left out. {error}")
        else:
            print(_as_json(games, run=str(folder.path)) if as_json else _in_words(folder.path, games), flush=True)
    if failed:
        raise RunFailed(f"{failed} of {len(runs)} runs were not evaluated.")
    say(f"Each result is in its run's {EVALUATION_FILE}, for oribi report.")


def _as_json(games: Evaluation, **more: str) -> str:
    return json.dumps({**more, **as_data(games)})


def _in_words(subject: object, games: Evaluation) -> str:
    spread = f"from {min(games.returns):,.2f} to {max(games.returns):,.2f}"
    info = "".join(f", mean {key} {statistics.fmean(values):,.3g}" for key, values in games.info.items() if values)
    tasks = "".join(f"\n  {_in_words(name, own)}" for name, own in games.tasks.items())
    return f"{subject}: mean return {games.mean:,.2f} over {len(games.returns)} episodes, {spread}{info}{tasks}"
