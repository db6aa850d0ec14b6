"""`oribi export`."""

import jax

from oribi.experiments.cli import COMMANDS
from oribi.experiments.cli.stored_policy import add_policy_flags, read_policy_flags
from oribi.experiments.evaluation import trusted_env
from oribi.experiments.export.checks import ExportSettings
from oribi.experiments.export.export import FORMATS, Destination, export_to
from oribi.experiments.flags import Parser
from oribi.experiments.start import compilation_cache
from oribi.experiments.storage.loading import open_policy
from oribi.experiments.storage.run_folder import RunFolder


def run(words: list[str]) -> None:
    """Carries out the command."""
    values = _parser().read(words, {"export": ExportSettings})
    destination, folder = Destination(values.pop("file")), RunFolder(values.pop("run"))
    which, agent = read_policy_flags(values)
    env, no_env = values.pop("env"), values.pop("no_env")
    settings = ExportSettings(**values)
    if env is None and not no_env:
        remedy = "Name it with --env module:Class, or check on random observations with --no-env."
        env = trusted_env(folder, folder.path, remedy)
    with compilation_cache.held():  # jax2onnx compiles for many seconds as it is imported.
        policy, step = open_policy(folder, which, folder.path, agent=agent)
        exported = export_to(destination, policy, env, settings)
    print(f"{destination.path} holds the policy of step {step:,}.")
    _print_arrays("input", exported.program.inputs)
    _print_arrays("output", exported.program.outputs)
    observed = "random observations" if env is None else env
    print(f"Over {exported.steps} steps of {observed}, it is within {exported.difference:.1g} of the policy.")


def _parser() -> Parser:
    parser = Parser("export", COMMANDS["export"])
    parser.add_argument("run", help="A run's folder.")
    parser.add_argument("file", help=f"The file to write, which ends in {' or '.join(FORMATS)}.")
    add_policy_flags(parser)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--env", help="The env that the file is for. By default, the one that it was trained on.")
    where.add_argument("--no-env", action="store_true", help="Check on random observations, and make no env.")
    return parser


def _print_arrays(kind: str, arrays: dict[str, jax.ShapeDtypeStruct]) -> None:
    for name, array in arrays.items():
        print(f"  {kind:<7}{name:<24} {array.dtype} [{', '.join(map(str, array.shape))}]")
