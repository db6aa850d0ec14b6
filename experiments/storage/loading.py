"""Opening a stored run's policy."""

import os
from typing import Literal

from oribi.errors import OribiError
from oribi.experiments.storage.checkpoints import Checkpoints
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
    stored = folder.read()
    model = BuiltModel(stored_network(stored, network), Spec.from_json(stored["spaces"]), stored["outputs"])
    return Policy(TrainedModel(model, read_params(folder, model, checkpoint), stored["env"]))


def read_params(folder: RunFolder, model: BuiltModel, which: Which = "latest") -> Tree:
    """The parameters in one of the run's checkpoints, which must fit the model."""
    if which not in ("latest", "best"):
        raise OribiError(f"checkpoint={which!r} is not valid. Choose 'latest' or 'best'.")
    checkpoints = Checkpoints(folder.path)
    best = checkpoints.best_step() if which == "best" else None
    checkpoint = checkpoints.read_latest() if best is None else checkpoints.read(best)
    if checkpoint is None:
        raise OribiError(f"The run at {folder.path} has no checkpoint yet. Let it train for longer.")
    return checkpoint.fill({"params": model.param_shapes}, f"The run at {folder.path}")["params"]
