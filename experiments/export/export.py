"""`oribi.export`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from oribi.errors import OribiError, RunFailed, first_line
from oribi.experiments.export.checks import ExportSettings, check_file, steps_to_check
from oribi.experiments.export.formats import FileFormat, Onnx, StableHlo
from oribi.experiments.export.program import Program, trace_program
from oribi.experiments.storage.run_folder import replacing
from oribi.networks.built_model import BuiltModel
from oribi.runtime.policy import Policy, trained_model_of
from oribi.runtime.serving import Serving, TrainedModel

FORMATS: dict[str, type[FileFormat]] = {".onnx": Onnx, ".stablehlo": StableHlo}


class Exported(NamedTuple):
    """What was written, and how near it came to the policy."""

    program: Program
    steps: int
    difference: float


def export(
    policy: Policy,
    path: str | os.PathLike[str],
    env: Any,
    *,
    greedy: bool = False,
    wrapped: bool = False,
    wrappers: Sequence[Callable[..., Any] | str] | None = None,
    env_kwargs: dict[str, Any] | None = None,
) -> None:
    """Writes a policy as one file that runs without Oribi. docs/export.md lists its inputs and outputs.

    Args:
        policy: from `run.policy`, `trainer.policy` or `oribi.load`.
        path: a name that ends in .onnx or .stablehlo. It is written only once the file has acted as the policy does.
        env: the env that the file is for, named as for `evaluate`. With None, it is checked on random observations.
        greedy: take the most likely action. Otherwise the file samples, from an input named `noise`.
        wrapped: the file is for the env under the wrappers of training, which you then apply wherever it runs.
        wrappers: the file is for the env under these, in place of those of training.
        env_kwargs: arguments for the env, as for `evaluate`.

    Raises:
        OribiError: if the format cannot hold the policy, the file would not fit the env, or the check fails.
    """
    if not isinstance(policy, Policy):
        raise OribiError(f"export needs a policy, such as run.policy or oribi.load(folder), but got {policy!r}.")
    settings = ExportSettings(greedy=bool(greedy), wrapped=wrapped, wrappers=wrappers, env_kwargs=env_kwargs)  # type: ignore[arg-type]
    export_to(Destination(path), policy, env, settings)


class Destination:
    """A file to write. Making one refuses a name that could not be written, before any slow work."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path))
        if self.path.suffix.lower() not in FORMATS or os.path.isdir(self.path):
            raise OribiError(f"Cannot export to {path}. Name a file that ends in {' or '.join(FORMATS)}.")
        self.format = FORMATS[self.path.suffix.lower()]()

    def keep(self, contents: bytes) -> None:
        """Writes the file whole, or leaves any earlier one as it was."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path) as file:
                file.write(contents)
        except OSError as error:
            raise OribiError(f"Cannot write {self.path}: {error.strerror}.") from None


def export_to(destination: Destination, policy: Policy, env: Any, settings: ExportSettings) -> Exported:
    """`export`, with arguments that are validated already."""
    trained, greedy = _in_float32(trained_model_of(policy)), settings.greedy
    with jax.default_matmul_precision("float32"):  # A GPU would otherwise multiply with fewer digits.
        steps = steps_to_check(trained, env, settings)
        program = trace_program(trained, greedy)
        try:
            contents = destination.format.write(program)
            difference = check_file(destination.format.load(contents), trained, steps, greedy)
        except Exception as error:
            others = " or ".join(suffix for suffix in FORMATS if suffix != destination.path.suffix.lower())
            cause = first_line(error).rstrip(".")
            raise RunFailed(f"{destination.path} is not written: {cause}. Try {others} instead.") from error
    destination.keep(contents)
    return Exported(program, len(steps), difference)


def _in_float32(trained: TrainedModel) -> TrainedModel:
    """The parameters are float32 already. In bfloat16, no two runtimes round alike, and few can compute at all."""
    model, agent = trained.model, trained.serving.agent
    if model.network.compute_dtype == "float32":
        return trained
    network = model.network.replace(compute_dtype="float32", frozen=())
    rebuilt = BuiltModel(network, model.spec, model.outputs, model.needs, agent.own_parts)
    return trained._replace(serving=Serving(rebuilt, agent))
