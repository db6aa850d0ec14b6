"""`oribi eval` and `oribi export`, the commands that use the policy of a stored run."""

import contextlib
import json
from pathlib import Path
from typing import Any

from oribi.agents import Agent
from oribi.envs.lookup import list_tasks
from oribi.errors import OribiError, RunFailed
from oribi.experiments.cli import COMMANDS
from oribi.experiments.evaluation import Evaluation, EvaluationSettings, evaluate, info_means
from oribi.experiments.export.export import Destination, ExportSettings, export_to
from oribi.experiments.export.program import FORMATS
from oribi.experiments.flags import Parser, find_agent
from oribi.experiments.start import compilation_cache
from oribi.experiments.storage.loading import Which, open_policy
from oribi.experiments.storage.run_folder import EVALUATION_FILE, METRICS_FILE, RunFolder, refuse_links, replacing
from oribi.experiments.storage.stored_evaluation import StoredEvaluation, last_logged, read_evaluation
from oribi.experiments.storage.training_env import StoredEnv
from oribi.experiments.storage.trust import Trust
from oribi.experiments.terminal import say

_EARLIER_FILE = "evaluation.earlier.json"
_FOR_ONE_RUN = ("video", "env_kwargs", "wrappers", "backend", "atari_protocol", "action_repeat", "opponents")
NAME_THE_ENV = "Name it with --env module:Class, or call oribi.evaluate from Python."


def eval_command(argv: list[str]) -> None:
    """`oribi eval`: evaluates one run, or every run below a folder."""
    parser = Parser("eval", COMMANDS["eval"])
    parser.add_argument("run", help="A run's folder, or one with runs below it, whose results are then stored.")
    parser.add_argument("--env", help="By default, the env that it was trained on. Put commas between several.")
    _add_policy_flags(parser)
    parser.add_argument("--json", action="store_true", help="Print one JSON object for each run.")
    settings = parser.read(argv, {"evaluation": EvaluationSettings})
    path, env, as_json = (settings.pop(name) for name in ("run", "env", "json"))
    which, agent = _pop_policy_flags(settings)
    EvaluationSettings(**settings)  # A bad flag is refused before any run is loaded.
    folder = RunFolder(path)
    below = [] if folder.holds_a_run() else sorted(found.parent for found in folder.path.rglob(METRICS_FILE))
    if below:
        _evaluate_all(below, folder.path, env, which, settings, as_json, agent)
        return
    env = env or trusted_env(folder, folder.path, NAME_THE_ENV)
    policy, _ = open_policy(folder, which, folder.path, agent=agent)
    evaluation = evaluate(policy, env, **settings)
    print(json.dumps(_as_dict(evaluation)) if as_json else _summary(env, evaluation))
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
    """Evaluates each run and stores the result. A report takes that to be of the run's own task, so none may change."""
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
            trained_until = last_logged(path)  # A live run may go on while it is evaluated.
            own_env = env or trusted_env(folder, root, NAME_THE_ENV)
            policy, step = open_policy(folder, which, root, agent=own_agent)
            evaluation = evaluate(policy, own_env, **settings)
            _store(path, settings, step=step, checkpoint=which, last_report=trained_until, **_as_dict(evaluation))
        except OribiError as error:
            failed += 1
            say(f"oribi: {folder.path} is left out. {error}")
        else:
            result = {"run": str(path), **_as_dict(evaluation)}
            print(json.dumps(result) if as_json else _summary(path, evaluation), flush=True)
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


def _as_dict(evaluation: Evaluation) -> dict[str, Any]:
    """An evaluation for JSON, with its mean and without the entries that do not apply."""
    tasks = {name: _as_dict(own) for name, own in evaluation.tasks.items()}
    data = {"mean": evaluation.mean, **vars(evaluation), "tasks": tasks}
    return {name: value for name, value in data.items() if value not in ({}, [])}


def _summary(subject: object, evaluation: Evaluation) -> str:
    if evaluation.opponents:
        subject = f"{subject} against {' and '.join(evaluation.opponents)}"
    spread = f"from {min(evaluation.returns):,.2f} to {max(evaluation.returns):,.2f}"
    info = "".join(f", mean {key} {mean:,.3g}" for key, mean in info_means(evaluation).items())
    info += f"; {evaluation.capped} were stopped at max_steps" if evaluation.capped else ""
    tasks = "".join(f"\n  {_summary(name, own)}" for name, own in evaluation.tasks.items())
    return (
        f"{subject}: mean return {evaluation.mean:,.2f} over {len(evaluation.returns)} episodes, {spread}{info}{tasks}"
    )


def export_command(argv: list[str]) -> None:
    """`oribi export`: writes a run's policy to a file, and prints the file's inputs and outputs."""
    parser = Parser("export", COMMANDS["export"])
    parser.add_argument("run", help="A run's folder.")
    parser.add_argument("file", help=f"The file to write, which ends in {' or '.join(FORMATS)}.")
    _add_policy_flags(parser)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--env", help="The env that the file is for. By default, the one that it was trained on.")
    where.add_argument("--no-env", action="store_true", help="Check on random observations, and make no env.")
    values = parser.read(argv, {"export": ExportSettings})
    destination, folder = Destination(values.pop("file")), RunFolder(values.pop("run"))
    which, agent = _pop_policy_flags(values)
    env, no_env = values.pop("env"), values.pop("no_env")
    settings = ExportSettings(**values)
    if env is None and not no_env:
        remedy = "Name it with --env module:Class, or check on random observations with --no-env."
        env = trusted_env(folder, folder.path, remedy)
    with compilation_cache.held():  # jax2onnx compiles for many seconds as it is imported.
        policy, step = open_policy(folder, which, folder.path, agent=agent)
        exported = export_to(destination, policy, env, settings)
    print(f"{destination.path} holds the policy of step {step:,}.")
    for kind, arrays in (("input", exported.program.inputs), ("output", exported.program.outputs)):
        for name, array in arrays.items():
            print(f"  {kind:<7}{name:<24} {array.dtype} [{', '.join(map(str, array.shape))}]")
    observed = "random observations" if env is None else env
    print(f"Over {exported.steps} steps of {observed}, it is within {exported.difference:.1g} of the policy.")


def _add_policy_flags(parser: Parser) -> None:
    parser.add_argument("--checkpoint", default="latest", help="latest, best, or the step of one that is kept.")
    parser.add_argument("--agent", help="module:Class, for an agent of yours that the run needs and cannot import.")


def _pop_policy_flags(values: dict[str, Any]) -> tuple[Which, type[Agent] | None]:
    """Takes --checkpoint and --agent out of the parsed values."""
    which, agent = values.pop("checkpoint"), values.pop("agent")
    return int(which) if which.replace("_", "").isdecimal() else which, find_agent(agent) if agent else None


def trusted_env(folder: RunFolder, untrusted: Path, remedy: str) -> str:
    """The name of a stored run's env, if that very env may be made from it. No code is imported from `untrusted`."""
    record = folder.read()
    try:
        StoredEnv(record, Trust.for_run(record, untrusted)).check_name()
    except OribiError as error:
        raise OribiError(f"The run's env {record.env.name} is not made from its record: {error}. {remedy}") from None
    return record.env.name
