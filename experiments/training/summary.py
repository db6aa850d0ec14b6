"""What a run is about to do, in words."""

import flax.linen as nn
import jax

from oribi.envs.wrappers import name_of
from oribi.errors import format_bytes
from oribi.experiments.logs.display import format_rows
from oribi.experiments.training.setup import Experiment
from oribi.networks import torsos
from oribi.networks.built_model import BuiltModel
from oribi.specs import Leaf
from oribi.trees import named_leaves


def describe_experiment(experiment: Experiment) -> str:
    """A table of the agent, env, spaces, network, batch, devices and memory use."""
    agent, _, settings = experiment.config
    source, spec, layout = experiment.source, experiment.model.spec, experiment.layout
    placement = layout.placement
    protocol = f", protocol {source.atari_protocol}" if source.atari_protocol else ""
    name = f"{len(spec.tasks)} tasks ({', '.join(spec.tasks)})" if spec.tasks else source.name
    players = f" players, {source.width} in each game" if source.are_players else ""
    stepping = "on the cluster" if settings.remote_actors else source.describe(layout.workers)
    rows = {
        "agent": f"{type(agent).__name__}, preset {settings.preset}, {settings.steps:,} steps",
        "env": f"{name} x {settings.num_envs}{players}, {stepping}{protocol}",
    }
    if source.wrappers:
        rows["wrappers"] = ", ".join(map(name_of, source.wrappers))
    rows |= {path: _describe_observed(leaf) for path, leaf in named_leaves(spec.observation, "observation")}
    rows |= {path: str(leaf) for path, leaf in named_leaves(spec.action, "action")}
    if spec.mask_source:
        rows["action mask"] = f"from {spec.mask_origin}"
    devices = f"{len(placement.learner)} x {placement.learner[0].device_kind}"
    simulated = " (simulated on one CPU)" if placement.platform.simulated and len(placement.learner) > 1 else ""
    without_jit = "" if settings.jit else ", without jit"
    acting = "the CPU" if placement.acts_on_host else f"device {sorted({device.id for device in placement.actors})}"
    acting = f"{len(placement.actors)} on {acting}, {settings.pacing} pacing" + (
        ", envs stepping apart" if layout.steps_apart else ""
    )
    acting = "in the learner's compiled loop" if source.is_pure and settings.jit else acting
    batch_steps = experiment.components.batch_length + 1
    rows |= {
        "network": " -> ".join(_layers(experiment.model)),
        "parameters": _describe_parameters(experiment.model),
        "batch": f"[{batch_steps}, {agent.batch_size}, ...] as steps + 1, unrolls",
        "learner": f"{devices}{simulated} on each of {layout.hosts.count} host(s){without_jit}",
        "actors": f"{acting}, lag {settings.lag}",
        "memory use": ", ".join(f"{name} {format_bytes(size)}" for name, size in experiment.memory_use.items()),
    }
    for component in experiment.components:
        rows |= component.describe()
    if settings.out:
        rows["out"] = str(settings.out)
    return format_rows(rows)


def _describe_observed(leaf: Leaf) -> str:
    """What a Box of several axes holds can only be guessed."""
    is_open_to_doubt = leaf.kind == "box" and (len(leaf.shape) > 1 or leaf.taken_as)
    return f"{leaf}, taken as {leaf.role} (observe_as changes that)" if is_open_to_doubt else str(leaf)


def _layers(model: BuiltModel) -> list[str]:
    network = model.network
    if isinstance(network.torso, nn.Module):
        layers = [type(network.torso).__name__]
    else:
        inputs = named_leaves(model.spec.observation)
        layers = ["; ".join(f"{path} {torsos.describe_encoder(leaf, network)}".strip() for path, leaf in inputs)]
        layers += [f"dense {size} {network.activation}" for size in torsos.dense_widths(model.spec, network)]
    if network.previous_action:
        layers.append("with previous action")
    if network.previous_reward:
        layers.append("with previous reward")
    if isinstance(network.memory, nn.Module):
        layers.append(type(network.memory).__name__)
    elif network.memory != "none":
        layers.append(f"{network.memory} {network.memory_size}")
    return [*layers, type(model.tower.head).__name__]


def _describe_parameters(model: BuiltModel) -> str:
    notes = [f"{sum(x.size for x in jax.tree.leaves(model.trainable(model.param_shapes))):,}"]
    if model.own_parts.declared:
        notes.append(f"with the agent's {' and '.join(model.own_parts.declared)}")
    if model.network.frozen:
        notes.append(f"besides the frozen {' and '.join(model.network.frozen)}")
    if model.network.separate_value:
        notes.append("separate policy and value")
    if model.normalizer.active:
        notes.append("normalised input")
    return ", ".join(notes)
