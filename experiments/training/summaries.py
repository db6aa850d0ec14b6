"""A run in words: what it is about to do, and where its time went."""

from collections import Counter

import flax.linen as nn
import jax

from oribi.errors import format_bytes
from oribi.experiments.training.plan import Plan
from oribi.networks import torsos
from oribi.networks.built_model import BuiltModel
from oribi.trees import named_leaves


def describe_plan(plan: Plan) -> str:
    blueprint, settings = plan.blueprint, plan.settings
    source, spec, placement = blueprint.source, blueprint.model.spec, blueprint.placement
    env = f"{source.name} x {settings.num_envs}, {source.describe(blueprint.workers)}"
    env += f", protocol {source.atari_protocol}" if source.atari_protocol else ""
    devices = f"{len(placement.learner)} x {placement.learner[0].device_kind}"
    simulated = " (simulated)" if placement.on_cpu and jax.local_device_count() > 1 else ""
    acting = ", ".join(sorted({str(device.id) for device in placement.actors}))
    rows = [
        ("agent", f"{type(blueprint.agent).__name__}, preset {settings.preset}, {settings.steps:,} steps"),
        ("env", env),
        *((path, str(leaf)) for path, leaf in spec.named_leaves().items()),
        *([("action mask", f"from the {spec.mask_source}")] if spec.mask_source else []),
        *_describe_network(blueprint.model),
        ("batch", f"[{blueprint.batch_length + 1}, {blueprint.agent.batch_size}, ...] as steps + 1, unrolls"),
        ("learner", f"{devices}{simulated} on each of {blueprint.hosts.count} host(s)"),
        ("actors", f"{len(placement.actors)} on device {acting}, {settings.pacing} pacing, lag {settings.lag}"),
        ("memory use", ", ".join(f"{name} {format_bytes(size)}" for name, size in blueprint.memory_estimate().items())),
        *([("out", str(settings.out))] if settings.out else []),
    ]
    return format_rows(rows)


def format_rows(rows: list[tuple[str, str]]) -> str:
    width = max(12, *(len(label) for label, _ in rows))
    return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)


def _describe_network(model: BuiltModel) -> list[tuple[str, str]]:
    network, spec = model.network, model.spec
    if isinstance(network.torso, nn.Module):
        parts = [type(network.torso).__name__]
    else:
        inputs = [
            f"{path} {torsos.describe_encoder(leaf, network)}".strip() for path, leaf in named_leaves(spec.observation)
        ]
        parts = [
            "; ".join(inputs),
            *(f"dense {width} {network.activation}" for width in torsos.dense_widths(spec, network)),
        ]
    parts += [
        f"with {name.replace('_', ' ')}" for name in ("previous_action", "previous_reward") if getattr(network, name)
    ]
    if network.memory != "none":
        named = isinstance(network.memory, str)
        parts.append(f"{network.memory} {network.memory_size}" if named else type(network.memory).__name__)
    parts.append(type(model.head).__name__)
    count = sum(x.size for x in jax.tree.leaves(model.param_shapes["weights"]))
    notes = ", separate policy and value" * network.separate_value + ", normalised input" * model.normalizer.active
    return [("network", " -> ".join(parts)), ("parameters", f"{count:,}{notes}")]


_ACTIVITIES = {
    "env": "stepping envs",
    "inference": "choosing actions",
    "scan": "envs and actions in one compiled call",
    "learn": "updating",
    "replay": "replay",
    "overlapped replay": "replay during an update",
    "other": "reports, evaluation and checkpoints",
    "wait": "waiting",
}
_ADVICE = {
    "env": "The envs set the pace. Give them more cores with workers, or overlap them with actors=2.",
    "inference": "Choosing actions sets the pace. Raise num_envs to serve more envs a call, or use actor_devices.",
    "scan": "The actors set the pace. Raise num_envs, or raise actors if there are idle cores.",
    "learn": "The learner sets the pace. Add devices, use a smaller network or fewer passes, or try bfloat16 on a GPU.",
    "replay": "Replay sets the pace. Use fewer and longer sequences, or lower replay_ratio.",
    "other": "Bookkeeping sets the pace. Raise report_every, evaluate_every or checkpoint_seconds.",
}


def describe_profile(seconds: dict[str, Counter[str]]) -> str:
    shares = {
        role: {name: t / spent.total() for name, t in spent.most_common()} for role, spent in seconds.items() if spent
    }
    if len(shares) < len(seconds):
        return "The run was too short to profile."
    rows = [
        (role, ", ".join(f"{share:.0%} {_ACTIVITIES[name]}" for name, share in by_name.items()))
        for role, by_name in shares.items()
    ]
    busiest = min(shares.values(), key=lambda by_name: by_name.get("wait", 0))
    return format_rows([*rows, ("advice", _ADVICE[next(name for name in busiest if name in _ADVICE)])])
