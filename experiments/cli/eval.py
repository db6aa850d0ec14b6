"""`oribi eval`."""

import json

from oribi.errors import OribiError
from oribi.experiments.cli import COMMANDS
from oribi.experiments.evaluation.evaluate import evaluate
from oribi.experiments.evaluation.settings import EvaluationSettings
from oribi.experiments.settings.flags import Parser
from oribi.experiments.storage.loading import load
from oribi.experiments.storage.records import is_complete
from oribi.experiments.storage.run_folder import RunFolder


def run(words: list[str]) -> None:
    """Carries out the command."""
    parser = Parser("eval", COMMANDS["eval"])
    parser.add_argument("run", help="The run's folder.")
    parser.add_argument("--env", help="By default, the env that it was trained on, with the same env_kwargs.")
    parser.add_argument("--checkpoint", choices=["latest", "best"], default="latest")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    values = parser.read(words, {"evaluation": EvaluationSettings})
    folder, env, checkpoint, as_json = (values.pop(name) for name in ("run", "env", "checkpoint", "json"))
    EvaluationSettings(**values)  # A bad flag is refused before the run is loaded.
    stored = RunFolder(folder).read()
    if env in (None, stored["env"]["name"]):
        env = stored["env"]["name"]
        values["env_kwargs"] = stored["env_kwargs"] | (values.get("env_kwargs") or {})
        importable = not env.startswith("__main__:") and "<" not in env  # as in <locals> and <lambda>
        if not (importable and is_complete(values["env_kwargs"])):
            raise OribiError(
                f"The run's env {env} was put together in a script. Name it with --env module:Class and "
                "--env-kwargs, or call oribi.evaluate from Python."
            )
    result = evaluate(load(folder, checkpoint=checkpoint), env, **values)
    if as_json:
        print(json.dumps({"mean": result.mean, **vars(result)}))
        return
    spread = f"from {min(result.returns):,.2f} to {max(result.returns):,.2f}"
    print(f"{env}: mean return {result.mean:,.2f} over {len(result.returns)} episodes, {spread}")
    if values.get("video"):
        print(f"The first game, with a return of {result.returns[0]:,.2f}, is in {values['video']}.")
