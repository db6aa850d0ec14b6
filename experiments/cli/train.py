"""`oribi train` and `oribi check`, which take the same flags."""

import re

from oribi.envs.multitask import SEPARATOR
from oribi.errors import OribiError
from oribi.experiments.cli import COMMANDS, tune_allocator
from oribi.experiments.config import OF_THE_FOLDER, Config, RunSettings
from oribi.experiments.flags import AGENTS, Parser, Schema, read_toml
from oribi.experiments.storage.record import digest
from oribi.experiments.trainer import ConfigTrainer
from oribi.settings import fill_in, given_values

_MAX_LABEL = 200


def train_command(argv: list[str]) -> None:
    """Carries out `oribi train`."""
    env, config = read_run("train", argv)
    label = re.sub(r"[^\w.-]+", "-", f"{type(config.agent).__name__.lower()}-{env}")
    if len(label) > _MAX_LABEL:  # as for many tasks
        label = f"{label[: _MAX_LABEL // 2]}-{digest(label)}"
    run = fill_in(config.run, {"out": f"runs/{label}-seed{config.run.seed}"})
    tune_allocator(env, run.backend)
    with ConfigTrainer(config._replace(run=run), env) as trainer:
        for _ in trainer:
            pass


def check_command(argv: list[str]) -> None:
    """Carries out `oribi check`."""
    from oribi.experiments.check import check

    env, config = read_run("check", argv)
    ignored = () if config.run.out else OF_THE_FOLDER  # `oribi train` would choose a folder for these.
    run = RunSettings(**{name: value for name, value in given_values(config.run).items() if name not in ignored})
    check(config._replace(run=run), env)


def read_run(command: str, argv: list[str]) -> tuple[str, Config]:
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
    agent = argv[0] if argv and not argv[0].startswith("-") else None
    if agent is None and not {"-h", "--help"} & set(argv):
        parser.error(f"name an agent first: {', '.join(AGENTS)} or module:Class")
    schema = Schema.for_agent(agent)
    flags = parser.read(argv, schema.owners)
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
        from_file = schema.read_table(tables, other_keys=["env"])
    except OribiError as error:
        raise OribiError(f"{path}: {error}") from None
    return env, schema.build_config(schema.merge(from_file, flags))
