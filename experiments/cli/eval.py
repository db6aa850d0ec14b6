"""`oribi eval`."""

import contextlib
import json
from pathlib import Path
from typing import Any

from oribi.agents import Agent
from oribi.envs.lookup import list_tasks
from oribi.errors import OribiError, RunFailed
from oribi.experiments.cli import COMMANDS
from oribi.experiments.cli.stored_policy import add_policy_flags, read_policy_flags
from oribi.experiments.evaluation import Evaluation, EvaluationSettings, as_data, evaluate_run, info_means
from oribi.experiments.flags import Parser
from oribi.experiments.reports.curves import EVALUATION_FILE, StoredEvaluation, last_report, read_evaluation
from oribi.experiments.storage.loading import Which
from oribi.experiments.storage.run_folder import METRICS_FILE, RunFolder, refuse_links, replacing
from oribi.experiments.terminal import say

_EARLIER_FILE = "evaluation.earlier.json"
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
    env, _, evaluation = evaluate_run(folder, env, which, settings, folder.path, agent)
    print(_as_json(evaluation) if as_json else _in_words(env, evaluation))
    if settings.get("video") and not as_json:
        print(f"The first episode, with a return of {evaluation.returns[0]:,.2f}, is in {settings['video']}.")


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
            if env and list_tasks(env) != list_tasks(stored.env.name):
                raise OribiError(
                    f"It was trained on {stored.env.name}, and only a result on that env is stored. Leave out --env, "
                    f"or name this run alone to evaluate it on {env}."
                )
            own_agent = agent if agent and agent.__name__ == stored.algorithm else None
            trained_until = last_report(path)  # A live run may go on while it is evaluated.
            _, step, evaluation = evaluate_run(folder, env, which, settings, root, own_agent)
            _store(path, settings, step=step, checkpoint=which, last_report=trained_until, **as_data(evaluation))
        except OribiError as error:
            failed += 1
            say(f"oribi: {folder.path} is left out. {error}")
        else:
            print(_as_json(evaluation, run=str(path)) if as_json else _in_words(path, evaluation), flush=True)
    if failed:
        raise RunFailed(f"{failed} of {len(runs)} runs were not evaluated.")
    say(f"Each result is in its run's {EVALUATION_FILE}, for oribi report.")


def _store(folder: Path, settings: dict[str, Any], **contents: Any) -> None:
    """Writes a result into its run's folder. An earlier one that was made in another way is kept beside it."""
    resolved, path = EvaluationSettings(**settings), folder / EVALUATION_FILE
    contents["settings"] = {name: getattr(resolved, name) for name in ("episodes", "greedy", "seed", "max_steps")}
    new, earlier = StoredEvaluation.model_validate(contents), None
    with contextlib.suppress(OribiError):  # A damaged one is not worth keeping.
        earlier = read_evaluation(folder)
    try:
        with replacing(path) as file:
            file.write(json.dumps(contents).encode() + b"\n")
            if earlier and (earlier.checkpoint, earlier.settings) != (new.checkpoint, new.settings):
                path.replace(folder / _EARLIER_FILE)
                say(f"oribi: {folder} had a result with other settings, which is now in {_EARLIER_FILE}.")
    except OSError as error:
        raise OribiError(f"Cannot write {path}: {error.strerror}.") from None


def _as_json(evaluation: Evaluation, **more: str) -> str:
    return json.dumps({**more, **as_data(evaluation)})


def _in_words(subject: object, evaluation: Evaluation) -> str:
    spread = f"from {min(evaluation.returns):,.2f} to {max(evaluation.returns):,.2f}"
    info = "".join(f", mean {key} {mean:,.3g}" for key, mean in info_means(evaluation).items())
    info += f"; {evaluation.capped} were stopped at max_steps" if evaluation.capped else ""
    tasks = "".join(f"\n  {_in_words(name, own)}" for name, own in evaluation.tasks.items())
    return (
        f"{subject}: mean return {evaluation.mean:,.2f} over {len(evaluation.returns)} episodes, {spread}{info}{tasks}"
    )
