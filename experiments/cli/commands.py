"""What each command does with its words."""

import json
import re
from typing import Any, cast

import flax.linen as nn

from oribi.agents import A3C, PPO, R2D2, Agent, Impala
from oribi.envs.user_modules import import_user_module
from oribi.errors import OribiError, suggestion
from oribi.experiments.cli import COMMANDS
from oribi.experiments.evaluation.games import EvaluationSettings, evaluate
from oribi.experiments.settings import arguments
from oribi.experiments.settings.run import RunSettings
from oribi.experiments.storage.loading import load
from oribi.experiments.storage.records import is_complete
from oribi.experiments.storage.run_folder import RunFolder
from oribi.experiments.training.check import check
from oribi.experiments.training.trainer import train
from oribi.networks import Network

AGENTS: dict[str, type[Agent]] = {"impala": Impala, "r2d2": R2D2, "a3c": A3C, "ppo": PPO}


def run_train(words: list[str]) -> None:
    agent, env, network, settings = read_run("train", words)
    label = re.sub(r"[^\w.-]+", "-", f"{type(agent).__name__.lower()}-{env}")
    seed = RunSettings(**settings).seed
    train(agent, env, network=network, **{"out": f"runs/{label}-seed{seed}"} | settings)


def run_check(words: list[str]) -> None:
    agent, env, network, settings = read_run("check", words)
    check(agent, env, network, **settings)


def run_eval(words: list[str]) -> None:
    parser = arguments.Parser("eval", COMMANDS["eval"])
    parser.add_argument("run", help="The run's folder.")
    parser.add_argument("--env", help="By default, the env that it was trained on, with the same env_kwargs.")
    parser.add_argument("--checkpoint", choices=["latest", "best"], default="latest")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    groups: arguments.Groups = {"evaluation": EvaluationSettings}
    parser.add_settings(groups)
    values = parser.read(words, groups)
    run, env, checkpoint, as_json = (values.pop(name) for name in ("run", "env", "checkpoint", "json"))
    EvaluationSettings(**values)
    stored = RunFolder(run).read()
    if env in (None, stored["env"]["name"]):
        env = stored["env"]["name"]
        values["env_kwargs"] = stored["env_kwargs"] | (values.get("env_kwargs") or {})
        if env.startswith("__main__:") or "<" in env or not is_complete(values["env_kwargs"]):
            raise OribiError(
                f"The run's env {env} was put together in a script. Name it with --env module:Class and "
                "--env-kwargs, or call oribi.evaluate from Python."
            )
    result = evaluate(load(run, checkpoint=checkpoint), env, **values)
    if as_json:
        print(json.dumps({"mean": result.mean, **vars(result)}))
    else:
        spread = f"from {min(result.returns):,.2f} to {max(result.returns):,.2f}"
        print(f"{env}: mean return {result.mean:,.2f} over {len(result.returns)} episodes, {spread}")
        if values.get("video"):
            print(f"The first game, with a return of {result.returns[0]:,.2f}, is in {values['video']}.")


def setting_groups(agent: str | None) -> arguments.Groups:
    return {"agent": Agent if agent is None else _find_agent(agent), "network": Network, "run": RunSettings}


def read_run(command: str, words: list[str]) -> tuple[Agent, str, Network, dict[str, Any]]:
    parser = arguments.Parser(command, COMMANDS[command])
    parser.usage = f"oribi {command} AGENT --env ENV [--config FILE] [settings]"
    parser.add_argument("agent", help=f"{', '.join(AGENTS)} or module:Class. With --help, it lists its own settings.")
    parser.add_argument("--env", help="An id from envpool or gymnasium, module:Id-v0, or module:ClassOrFactory.")
    parser.add_argument("--config", help="A TOML file of settings. Flags win over it.")
    named = bool(words) and not words[0].startswith("-")
    if not named and not {"-h", "--help"} & set(words):
        parser.error(f"name an agent first: {', '.join(AGENTS)} or module:Class")
    groups = setting_groups(words[0] if named else None)
    parser.add_settings(groups)
    flags = parser.read(words, groups)
    _, env, config_file = (flags.pop(name) for name in ("agent", "env", "config"))
    config = arguments.read_config(config_file) if config_file else {}
    config_env = config.pop("env", None)
    if not isinstance(env := env or config_env, str):
        parser.error("name an env, as in --env CartPole-v1")
    below, above = (
        arguments.sort_into_groups(config, groups, f"{config_file}: "),
        arguments.sort_into_groups(flags, groups),
    )
    agent, network, run = (below[title] | above[title] for title in groups)
    if all(isinstance(layer["run"].get("env_kwargs"), dict) for layer in (below, above)):
        run["env_kwargs"] = below["run"]["env_kwargs"] | above["run"]["env_kwargs"]
    built_agent, built_network = build_agent_and_network(groups, agent, network)
    return built_agent, env, built_network, run


def build_agent_and_network(
    groups: arguments.Groups, agent: dict[str, Any], network: dict[str, Any]
) -> tuple[Agent, Network]:
    """From settings as typed, in which module:attribute names a part of the network."""
    parts = {
        part: _import_attribute(path) if part == "head" else _make_module(path)
        for part in ("torso", "memory", "head")
        if isinstance(path := network.get(part), str) and ":" in path
    }
    return cast(Agent, groups["agent"](**agent)), Network(**network | parts)


def _find_agent(name: str) -> type[Agent]:
    found = _import_attribute(name) if ":" in name else AGENTS.get(name.lower())
    if not (isinstance(found, type) and issubclass(found, Agent)):
        raise OribiError(
            f"{name!r} is not an agent.{suggestion(name, AGENTS)} Choose {', '.join(AGENTS)} or module:Class."
        )
    return found


def _make_module(path: str) -> Any:
    found = _import_attribute(path)
    try:
        return found if isinstance(found, nn.Module) else found()
    except TypeError as error:
        raise OribiError(f"{path} must be a Flax module, or make one without arguments: {error}.") from None


def _import_attribute(path: str) -> Any:
    module_name, _, name = path.partition(":")
    module = import_user_module(module_name)
    if not hasattr(module, name):
        raise OribiError(f"The module {module_name} has no {name!r}.{suggestion(name, dir(module))}")
    return getattr(module, name)
