"""Loading a stored run as a policy.

The network and the agent are rebuilt from the run's record, as far as `Trust` allows, and the weights come from one of
its checkpoints. No env is made.
"""

import os
from pathlib import Path
from typing import Literal

import flax.traverse_util
import jax
import numpy as np

from oribi.agents import Agent
from oribi.agents.agent import agent_classes, build_model
from oribi.errors import OribiError, first_line
from oribi.experiments.storage.checkpoints import Checkpoint, Checkpoints
from oribi.experiments.storage.record import PLAIN_AGENT, Record, is_complete
from oribi.experiments.storage.recording import import_path, rebuild_value
from oribi.experiments.storage.run_folder import RunFolder, changed_settings, read_changes
from oribi.experiments.storage.training_env import StoredEnv
from oribi.experiments.storage.trust import Trust
from oribi.networks import Network, normalizer
from oribi.networks.built_model import BuiltModel
from oribi.networks.model import Needs
from oribi.runtime.episodes import longest_stored_episode
from oribi.runtime.hyperparameters import Hyperparameters, agent_at
from oribi.runtime.learn import plain_reward_scale
from oribi.runtime.policy import Policy
from oribi.runtime.serving import BUILT_IN_AGENTS, PlainAgent, Serving, TrainedModel
from oribi.settings import fill_in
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
    """A stored run's policy, and the step of its checkpoint. No code is imported from inside `untrusted`."""
    stored = folder.read()
    trust = Trust.for_run(stored, untrusted)
    network, agent = _stored_network(stored, network, trust), _stored_agent(stored, agent, trust)
    model = _build_model(stored, network, agent_at(agent, 0), folder)
    checkpoint = read_checkpoint(folder, which)
    step, whose = checkpoint.progress["step"], f"The run at {folder.path}"
    changes = read_changes(folder.path, step)
    agent = agent.replace(**changed_settings(changes, type(agent)))
    moments = checkpoint.fill({"rewards": jax.eval_shape(normalizer.initial_moments)}, whose)["rewards"]
    # The agent that acts may be another than the one that learned, whose settings gave the values their scale.
    settings = stored.agent | changed_settings(changes, Agent)
    scaling = Agent(**{name: settings[name] for name in ("normalize_rewards", "reward_multiplier") if name in settings})
    scale = plain_reward_scale(agent_at(scaling, step), moments)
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
    """A run's latest checkpoint, its best, or that of a step. Raises if it has none such."""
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
    network = network.replace(frozen=())  # `frozen` may name parts that the policy's agent does not have.
    try:
        return build_model(agent, network, Spec.from_json(stored.spaces), Needs(**stored.needs))
    except OribiError:
        raise
    except Exception as error:
        raise OribiError(f"The spaces stored in {folder.path} are damaged: {first_line(error)}.") from error


def _params(checkpoint: Checkpoint, model: BuiltModel, whose: str) -> Tree:
    """The checkpoint's parameters. Those of parts that the policy does not act with, such as critics, are unchecked."""
    if "parts" in model.param_shapes:
        return checkpoint.fill({"params": model.param_shapes}, whose)["params"]
    parts = {name.removeprefix(_PARTS): x for name, x in checkpoint.arrays.items() if name.startswith(_PARTS)}
    others = {name: x for name, x in checkpoint.arrays.items() if not name.startswith(_PARTS)}
    params = Checkpoint({}, others).fill({"params": model.param_shapes}, whose)["params"]
    return params | {"parts": flax.traverse_util.unflatten_dict(parts, sep=":")} if parts else params


def _stored_network(stored: Record, given: Network | None, trust: Trust) -> Network:
    """The run's network. Settings of `given` replace the stored ones."""
    given = given or Network()
    settings = dict(stored.network)
    for name in ("torso", "memory", "head"):
        if name not in given.model_fields_set:
            try:
                settings[name] = rebuild_value(settings[name], trust)
            except (OribiError, TypeError, ValueError) as error:
                raise OribiError(
                    f"The run's {name} cannot be rebuilt: {error}. Pass network=oribi.Network({name}=...) to load."
                ) from None
    if head := settings["head"]:  # The record holds the head itself, and the setting is a function that makes it.
        settings["head"] = lambda num_outputs: head
    return fill_in(given, settings)


def _stored_agent(stored: Record, given: Agent | type[Agent] | None, trust: Trust) -> Agent:
    """The agent that the run's policy acts with, with the run's settings. `given` replaces it, or its class."""
    name = stored.policy_agent
    if isinstance(given, Agent):
        return given
    if given is not None and not (isinstance(given, type) and issubclass(given, Agent)):
        raise OribiError(f"agent must be an agent or its class, but it is {given!r}.")
    if given is None and name == PLAIN_AGENT:
        return PlainAgent(meaning=stored.outputs)
    kind = given or BUILT_IN_AGENTS.get(name) or _users_class(name, trust)
    settings = {name: value for name, value in stored.agent.items() if name in kind.model_fields}
    if objects := [name for name, value in settings.items() if not is_complete(value)]:
        raise OribiError(
            f"The run's {', '.join(objects)} is not stored as data. Pass agent={kind.__name__}(...) to load."
        )
    return kind(**settings)


def _users_class(path: str, trust: Trust) -> type[Agent]:
    """The agent class with that path: one that this process has defined, as in a notebook, or else an imported one."""
    if defined := [kind for kind in agent_classes() if import_path(kind) == path]:
        return defined[-1]
    try:
        return trust.find_class(path, lambda found: isinstance(found, type) and issubclass(found, Agent), "an agent")
    except OribiError as error:
        raise OribiError(
            f"The run's policy acts as {path} does, but {error}. "
            "Pass that class with load(folder, agent=...), or to oribi eval as --agent module:Class."
        ) from None
