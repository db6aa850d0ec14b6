"""`oribi train`."""

import re

from oribi.envs.multitask import SEPARATOR
from oribi.errors import OribiError
from oribi.experiments.cli import COMMANDS, allocator
from oribi.experiments.config import Config
from oribi.experiments.flags import AGENTS, Parser, build_config, by_full_name, groups_for, overlay, read_toml
from oribi.experiments.storage.encoding import digest
from oribi.experiments.trainer import train
from oribi.settings import given_values

_LONGEST_LABEL = 200


def run(words: list[str]) -> None:
    """Carries out the command."""
    env, (agent, network, settings) = read_run("train", words)
    label = re.sub(r"[^\w.-]+", "-", f"{type(agent).__name__.lower()}-{env}")
    if len(label) > _LONGEST_LABEL:  # as for many tasks
        label = f"{label[: _LONGEST_LABEL // 2]}-{digest(label)}"
    keywords = {"out": f"runs/{label}-seed{settings.seed}"} | given_values(settings)
    allocator.tune_for_env(env, settings.backend)
    train(agent, env, network=network, **keywords)  # type: ignore[arg-type]


def read_run(command: str, words: list[str]) -> tuple[str, Config]:
    """The env and the given settings, from the flags of `train` or `check` and any file that they name."""
    parser = Parser(command, COMMANDS[command])
    parser.usage = f"oribi {command} AGENT --env ENV [--config FILE] [settings]"
    parser.add_argument("agent", help=f"{', '.join(AGENTS)} or module:Class. With --help, it lists its own settings.")
    parser.add_argument(
        "--env",
        nargs="+",
        help="An id, module:Id-v0 or module:ClassOrFactory. Several of them, or a suite, train one policy.",
    )
    parser.add_argument("--config", help="A TOML file of settings. Flags win over it.")
    agent = words[0] if words and not words[0].startswith("-") else None
    if agent is None and not {"-h", "--help"} & set(words):
        parser.error(f"name an agent first: {', '.join(AGENTS)} or module:Class")
    groups = groups_for(agent)
    flags = parser.read(words, groups)
    del flags["agent"]
    env, path = flags.pop("env"), flags.pop("config")

    tables = read_toml(path) if path else {}
    env_in_file = tables.pop("env", None)
    env = env or env_in_file
    if isinstance(env, list) and env and all(isinstance(name, str) for name in env):
        env = SEPARATOR.join(env)
    if not isinstance(env, str):
        parser.error("name an env, as in --env CartPole-v1")
    try:
        from_file = by_full_name(tables, groups)
    except OribiError as error:
        raise OribiError(f"{path}: {error}") from None
    return env, build_config(overlay(groups, from_file, flags), groups)
