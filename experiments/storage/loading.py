"""Opening a stored run's policy."""

import os
from pathlib import Path
from typing import Literal

import flax.traverse_util
import jax
import numpy as np

from oribi.agents import Agent
from oribi.errors import OribiError, first_line
from oribi.experiments.storage import logs as changes
from oribi.experiments.storage.checkpoints import Checkpoint, Checkpoints
from oribi.experiments.storage.record import Record
from oribi.experiments.storage.recording import stored_agent, stored_network
from oribi.experiments.storage.run_folder import RunFolder
from oribi.experiments.storage.training_env import StoredEnv
from oribi.experiments.storage.trust import Trust
from oribi.networks import Network, normalizer
from oribi.networks.built_model import BuiltModel
from oribi.networks.model import Needs
from oribi.runtime.episodes import longest_stored_episode
from oribi.runtime.gradient import plain_reward_scale
from oribi.runtime.hyperparameters import agent_at
from oribi.runtime.metrics import Hyperparameters
from oribi.runtime.policy import Policy
from oribi.runtime.serving import Serving, TrainedModel
from oribi.specs import Spec
from oribi.types import Tree

Which = Literal["latest", "best"] | int
_PARTS = "params:parts:"


def load(
    path: str | os.PathLike[str],
    network: Network | None = None,
    *,
    checkpoint: Which = "latest",
    agent: Agent | type[Agent] | None = None,
) -> Policy:
    """Opens the policy of a stored run. It needs no env.

    Args:
        path: the run's folder, which was its `out`.
        network: needed only to pass modules of yours again that cannot be imported, or that hold more than data.
        checkpoint: "latest", "best" for the kept one with the highest score, or the step of one that is kept.
        agent: needed only for a class of yours that acts in a way of its own and cannot be imported.
    """
    folder = RunFolder(path)
    policy, _ = open_policy(folder, checkpoint, folder.path, network, agent)
    return policy


def open_policy(
    folder: RunFolder,
    which: Which,
    untrusted: Path,
    network: Network | None = None,
    agent: Agent | type[Agent] | None = None,
) -> tuple[Policy, int]:
    """The policy and its checkpoint's step. No code is imported from inside `untrusted`."""
    stored = folder.read()
    trust = Trust.for_run(stored, untrusted)
    network, agent = stored_network(stored, network, trust), stored_agent(stored, agent, trust)
    model = _build_model(stored, network, agent_at(agent, 0), folder)
    checkpoint = read_checkpoint(folder, which)
    step, whose = checkpoint.progress["step"], f"The run at {folder.path}"
    agent = agent.replace(**changes.changed_settings(changes.read_changes(folder.path, step), type(agent)))
    moments = checkpoint.fill({"rewards": jax.eval_shape(normalizer.initial_moments)}, whose)["rewards"]
    scale = plain_reward_scale(bool(stored.agent.get("normalize_rewards")), moments)
    # The run may have been extended since this checkpoint.
    planned_steps = next((start.steps for start in reversed(stored.starts) if start.step < step), stored.run["steps"])
    trained = TrainedModel(
        Serving(model, agent_at(agent, step)),
        _params(checkpoint, model, whose),
        Hyperparameters(np.float32(step), np.float32(step / max(planned_steps, step, 1))),
        scale if stored.knows_value_scale else None,
        StoredEnv(stored, trust),
        longest_stored_episode(checkpoint.progress, model.spec.tasks),
    )
    return Policy(trained), step


def read_checkpoint(folder: RunFolder, which: Which) -> Checkpoint:
    """The latest, the best, or that of a step."""
    checkpoints = Checkpoints(folder.path)
    if isinstance(which, int | np.integer) and not isinstance(which, bool):
        if which not in checkpoints.steps():
            kept = ", ".join(map(str, checkpoints.steps()[:10])) or "none"
            raise OribiError(f"The run at {folder.path} has no checkpoint of step {which}. It keeps {kept}.")
        return checkpoints.read(int(which))
    if which not in ("latest", "best"):
        raise OribiError(f"checkpoint={which!r} is not valid. Choose 'latest', 'best' or a step.")
    checkpoint = checkpoints.read_best() if which == "best" else checkpoints.read_latest()
    if checkpoint is None:
        raise OribiError(f"The run at {folder.path} has no checkpoint yet. Let it train for longer.")
    return checkpoint


def _build_model(stored: Record, network: Network, agent: Agent, folder: RunFolder) -> BuiltModel:
    network = network.replace(frozen=())  # It may name parts that a stand-in does not have.
    try:
        return BuiltModel(
            network, Spec.from_json(stored.spaces), stored.outputs, Needs(**stored.needs), agent.own_parts
        )
    except OribiError:
        raise
    except Exception as error:
        raise OribiError(f"The spaces stored in {folder.path} are damaged: {first_line(error)}.") from error


def _params(checkpoint: Checkpoint, model: BuiltModel, whose: str) -> Tree:
    """Parts that the policy's agent does not act with come along as plain arrays."""
    if "parts" in model.param_shapes:
        return checkpoint.fill({"params": model.param_shapes}, whose)["params"]
    parts = {name.removeprefix(_PARTS): x for name, x in checkpoint.arrays.items() if name.startswith(_PARTS)}
    others = {name: x for name, x in checkpoint.arrays.items() if not name.startswith(_PARTS)}
    params = Checkpoint({}, others).fill({"params": model.param_shapes}, whose)["params"]
    return params | {"parts": flax.traverse_util.unflatten_dict(parts, sep=":")} if parts else params
