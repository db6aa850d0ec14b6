"""Settings that cannot act in a run, because the part that they belong to is off.

A given one is refused. It gets only a warning if the user has switched that part off in the same run, as a comparison
does, or if it concerns something that never comes up, as a limit that cannot be reached does.
"""

from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from oribi.agents import R2D2, SAC, Impala
from oribi.agents.replay.sizes import replayed_unrolls
from oribi.errors import OribiError
from oribi.experiments.settings.owners import Config, full_name
from oribi.experiments.settings.run import OF_THE_FOLDER
from oribi.networks import Network, torsos
from oribi.networks.memory import MEMORIES
from oribi.runtime.steering import agent_at
from oribi.specs import Spec
from oribi.trees import leaves

_CARRIED = "beside init_from, whose learned value takes its place"
# With these values, or None, a setting asks for nothing.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("burn_in", "learning_rate_hold", "importance_exponent", "actor_devices"), 0),
    **dict.fromkeys(("n_step", "memory_layers"), 1),
    **dict.fromkeys(("stored_state", "double_q", "normalize_layers", "normalize_images"), False),
    **dict.fromkeys(("normalize_observations", "checkpoint_replay", "init_partial"), False),
    **dict.fromkeys(("dense", "head_dense"), ()),
    **dict.fromkeys(("torso", "image_layout"), "auto"),
    **{name: Network.model_fields[name].default for name in ("convolution_activation", "initial_log_std")},
    **{"compute_dtype": "float32", "init_checkpoint": "latest", "remote_resources": {}},
}


class _Rule(NamedTuple):
    applies: object
    names: str  # of the settings that then have no effect, with spaces between them
    reason: str
    remedy: str = ""  # what would make them act. Without one, they are never refused.
    switches: str = ""  # the settings with which a user switches the part off, with their owners


def idle_settings(config: Config, spec: Spec) -> dict[str, str]:
    """The reason for each setting of a resolved config that cannot act, whether given or not, by its full name."""
    fields = type(config.agent).model_fields
    return {full_name(owner, name, fields): rule.reason for owner, name, rule in _idle(config, spec, {})}


def check_idle_settings(
    given: Config, config: Config, spec: Spec, of_the_env: dict[str, str], tolerated: Container[str]
) -> dict[str, str]:
    """Refuses the given settings that cannot act, or returns a warning for each by its owner and name.

    `config` is `given` once resolved, and `of_the_env` has the reasons of the env's backend. `tolerated` has the
    settings that are never refused, as in "run.keep_checkpoints".
    """
    chosen = {f"{owner}.{name}" for owner, settings in given._asdict().items() for name in settings.model_fields_set}
    warnings = {}
    for owner, name, rule in _idle(config, spec, of_the_env):
        value = getattr(getattr(given, owner), name)
        if f"{owner}.{name}" not in chosen or value is None or value == _NEUTRAL.get(name):
            continue
        if rule.remedy and f"{owner}.{name}" not in tolerated and not chosen & set(rule.switches.split()):
            raise OribiError(f"{name} has no effect {rule.reason}. {rule.remedy}, or leave {name} out.")
        warnings[f"{owner}.{name}"] = f"{name} has no effect {rule.reason}."
    return warnings


def _idle(config: Config, spec: Spec, of_the_env: dict[str, str]) -> Iterator[tuple[str, str, _Rule]]:
    rules = _agent_rules(config, spec), _network_rules(config, spec), _run_rules(config, of_the_env)
    for owner, owners_rules in zip(Config._fields, rules, strict=True):
        for rule in owners_rules:
            yield from ((owner, name, rule) for name in rule.names.split() if rule.applies)


def _agent_rules(config: Config, spec: Spec) -> Iterator[_Rule]:
    agent = agent_at(config.agent, 0)
    anneal = "Set anneal_learning_rate", "agent.anneal_learning_rate"
    yield _Rule(not agent.anneal_learning_rate, "learning_rate_hold", "without annealing", *anneal)
    if isinstance(agent, Impala):
        replay, switch_on = agent.replay(), ("Set replay_fraction", "agent.replay_fraction")
        yield _Rule(not replay, "replay_capacity trust_region", "without replay", *switch_on)
        none_replayed = replay and replay.fraction and not replayed_unrolls(agent, agent.batch_size)
        yield _Rule(none_replayed, "replay_fraction", "where it is less than one unroll", "Raise it or batch_size")
        yield _Rule(spec.continuous_size, "lean_steps", "with continuous actions")
    if isinstance(agent, R2D2 | SAC):
        yield _Rule(agent.unroll_length == 1, "n_step", "with unroll_length=1")
    yield _Rule(isinstance(agent, SAC) and _takes_all_weights(config), "initial_temperature", _CARRIED)
    if isinstance(agent, R2D2):
        memory = 'Give the network one, such as memory="lstm"', "network.memory"
        yield _Rule(config.network.memory == "none", "burn_in stored_state", "without memory", *memory)
        scheduled = any(value is not None for value in (agent.epsilon_start, agent.epsilon_end, agent.epsilon_steps))
        yield _Rule(scheduled, "ladder_base ladder_spread", "beside an epsilon schedule")
        yield _Rule(agent.target_period == 1, "double_q", "without a target network")
        yield _Rule(dict(config.agent)["priority_exponent"] == 0, "importance_exponent", "without priorities")


def _network_rules(config: Config, spec: Spec) -> Iterator[_Rule]:
    network, observed = config.network, leaves(spec.observation)
    used = MEMORIES[network.memory].settings if isinstance(network.memory, str) else ()
    choose = "Choose a memory that has it, such as attention", "network.memory"
    yield _Rule(not used, "memory_size", "without a built-in memory", 'Set memory, as in memory="lstm"', choose[1])
    for name in ("memory_layers", "memory_window"):
        yield _Rule(name not in used, name, "with this memory" if used else "without a built-in memory", *choose)

    own_torso = not isinstance(network.torso, str)
    no_layers = own_torso or network.dense == ()
    yield _Rule(own_torso, "compute_dtype dense", "on a torso of your own")
    yield _Rule(no_layers, "normalize_layers", "without built-in dense layers")
    yield _Rule(no_layers and not network.head_dense, "activation", "without built-in dense layers")
    convolves = not own_torso and any(torsos.is_convolved(leaf, network) for leaf in observed)
    as_image = "Have observe_as take the observation as an image"
    names, reason = "convolution_activation image_layout", "without built-in convolutions"
    yield _Rule(not convolves, names, reason, as_image, "network.torso")
    flat = "on an observation with no height and width", "Give the env's observation those axes"
    yield _Rule(not convolves and not own_torso, "convolutions", *flat)
    yield _Rule(not convolves and network.torso in ("nature", "deep"), "torso", *flat)
    yield _Rule(all(leaf.role != "image" for leaf in observed), "normalize_images", "without an image")
    only_images = all(leaf.role == "image" for leaf in observed) and not network.normalize_images
    yield _Rule(only_images, "normalize_observations", "on images, which take normalize_images")

    yield _Rule(network.head is not None, "head_dense initial_log_std", "on a head of your own")
    yield _Rule(not spec.continuous_size, "initial_log_std", "without continuous actions", "Use an env that has them")
    is_squashed = agent_at(config.agent, 0).outputs() == "squashed_policy"
    yield _Rule(is_squashed, "initial_log_std", "where the deviation follows the state", "Use IMPALA, A3C or PPO")
    yield _Rule(_takes_all_weights(config), "initial_log_std", _CARRIED)


def _takes_all_weights(config: Config) -> bool:
    return config.run.init_from is not None and not config.run.init_partial


def _run_rules(config: Config, of_the_env: dict[str, str]) -> Iterator[_Rule]:
    run = config.run
    for switch, names in {
        "remote_actors": "ray_address remote_resources",
        "evaluate_every": "evaluation_episodes",
        "init_from": "init_partial init_checkpoint",
        "out": " ".join(OF_THE_FOLDER),
    }.items():
        yield _Rule(not getattr(run, switch), names, f"without {switch}", f"Set {switch}", f"run.{switch}")
    from_weights = run.init_from and not isinstance(run.init_from, Path)
    yield _Rule(from_weights, "init_checkpoint", "unless init_from is a run", "Give that run's folder")
    yield _Rule(not run.remote_actors, "remote_timeout", "without remote_actors")
    yield _Rule(run.remote_actors, "actors actor_devices", "beside remote_actors")
    yield _Rule(run.out and not agent_at(config.agent, 0).replay(), "checkpoint_replay", "without replay")
    yield from (_Rule(True, name, reason) for name, reason in of_the_env.items())
