"""Opening a stored run's policy."""

import os
from pathlib import Path
from typing import Literal

from oribi.errors import OribiError, first_line
from oribi.experiments.storage.checkpoints import Checkpoint, Checkpoints
from oribi.experiments.storage.records import stored_network
from oribi.experiments.storage.run_folder import RunFolder
from oribi.networks import Network
from oribi.networks.built_model import BuiltModel
from oribi.runtime.acting.policy import Policy, TrainedModel
from oribi.specs import Spec
from oribi.trees import Tree

Which = Literal["latest", "best"]


def load(path: str | os.PathLike[str], network: Network | None = None, *, checkpoint: Which = "latest") -> Policy:
    """Opens the policy of a stored run. It needs neither the env nor the agent's class.

    Args:
        path: the run's folder, which was its `out`.
        network: needed only to pass modules of yours again that cannot be imported, or that hold more than data.
        checkpoint: "latest", or "best" for the kept one with the highest score.
    """
    folder = RunFolder(path)
    policy, _ = open_policy(folder, network, checkpoint, untrusted=folder.path)
    return policy


def open_policy(folder: RunFolder, network: Network | None, which: Which, untrusted: Path) -> tuple[Policy, int]:
    """The policy and its checkpoint's step. No code is imported from inside `untrusted`."""
    stored = folder.read()
    network = stored_network(stored, network, untrusted)
    try:
        model = BuiltModel(network, Spec.from_json(stored["spaces"]), stored["outputs"])
    except OribiError:
        raise
    except Exception as error:
        raise OribiError(f"The spaces stored in {folder.path} are damaged: {first_line(error)}.") from error
    checkpoint = _read_checkpoint(folder, which)
    return Policy(TrainedModel(model, _params(checkpoint, folder, model), stored["env"])), checkpoint.progress["step"]


def read_params(folder: RunFolder, model: BuiltModel) -> Tree:
    """The parameters in the run's latest checkpoint, which must fit the model."""
    return _params(_read_checkpoint(folder, "latest"), folder, model)


def _read_checkpoint(folder: RunFolder, which: Which) -> Checkpoint:
    if which not in ("latest", "best"):
        raise OribiError(f"checkpoint={which!r} is not valid. Choose 'latest' or 'best'.")
    checkpoints = Checkpoints(folder.path)
    checkpoint = checkpoints.read_best() if which == "best" else checkpoints.read_latest()
    if checkpoint is None:
        raise OribiError(f"The run at {folder.path} has no checkpoint yet. Let it train for longer.")
    return checkpoint


def _params(checkpoint: Checkpoint, folder: RunFolder, model: BuiltModel) -> Tree:
    return checkpoint.fill({"params": model.param_shapes}, f"The run at {folder.path}")["params"]
