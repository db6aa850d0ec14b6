"""Opening a stored run's policy."""

import os
from typing import Literal

from oribi.errors import OribiError
from oribi.experiments.storage.checkpoints import Checkpoints
from oribi.experiments.storage.records import stored_network
from oribi.experiments.storage.run_folder import RunFolder
from oribi.networks import Network
from oribi.networks.built_model import BuiltModel
from oribi.runtime.acting.policy import Policy
from oribi.specs import Spec
from oribi.trees import Tree

Which = Literal["latest", "best"]


def load(path: str | os.PathLike[str], network: Network | None = None, *, checkpoint: Which = "latest") -> Policy:
    """The policy of the run in `path`. It needs no env, and `network` only for modules that cannot be imported."""
    folder = RunFolder(path)
    stored = folder.read()
    model = BuiltModel(stored_network(stored, network), Spec.from_json(stored["spaces"]), stored["outputs"])
    return Policy(model, read_params(folder, model, checkpoint), stored["env"])


def read_params(folder: RunFolder, model: BuiltModel, which: Which = "latest") -> Tree:
    if which not in ("latest", "best"):
        raise OribiError(f"checkpoint={which!r} is not valid. Choose 'latest' or 'best'.")
    checkpoints = Checkpoints(folder.path)
    best = checkpoints.best_step() if which == "best" else None
    checkpoint = checkpoints.read_latest() if best is None else checkpoints.read(best)
    if checkpoint is None:
        raise OribiError(f"The run at {folder.path} has no checkpoint yet. Let it train for longer.")
    return checkpoint.fill({"params": model.param_shapes}, f"The run at {folder.path}")["params"]
