"""The keywords of `train`, `Trainer` and `evaluate`, for editors and type checkers.

Counts are typed as floats, because 1e6 is accepted for one. A test holds these to the settings' own definitions.

The settings of a run, beside those of its agent and its network.

The three owners of a run's settings. A user's agent may give a setting the same name as one of the others'.

Which runs can be trained together in one compiled program.
"""

import os
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

import pydantic

from oribi.agents import Agent
from oribi.networks import Network
from oribi.runtime.hyperparameters import float_names, structure_of
from oribi.runtime.policy import Policy
from oribi.runtime.settings import RuntimeSettings
from oribi.settings import Count, NonNegative, PositiveCount, given_values
from oribi.specs import Role

Backend = Literal["auto", "envpool", "gymnasium", "jax", "gymnax", "jumanji", "xminigrid", "craftax", "brax"]
AtariProtocol = Literal["impala", "r2d2", "machado", "dopamine", "envpool", "ale"]
PathLike = str | os.PathLike[str]


class RunKeywords(TypedDict, total=False):
    """docs/settings.md explains each."""

    steps: float
    seed: int
    num_envs: int
    workers: int | None
    actors: int | None
    devices: int | None
    actor_devices: int
    pacing: Literal["fixed", "free"]
    lag: int
    info_keys: Sequence[str]
    max_restarts: int
    env_timeout: float
    jit: bool
    deterministic: bool
    coordinator: str | None
    num_hosts: int | None
    rank: int | None
    host_timeout: float
    remote_actors: int
    ray_address: str | None
    remote_resources: dict[str, float]
    remote_timeout: float
    out: PathLike | None
    preset: str | None
    env_kwargs: dict[str, Any]
    wrappers: Sequence[Callable[..., Any] | str]
    observe_as: dict[str, Role]
    backend: Backend
    atari_protocol: AtariProtocol | None
    init_from: PathLike | Policy | dict[str, Any] | None
    init_checkpoint: Literal["latest", "best"] | int
    init_partial: bool
    report_every: float | None
    evaluate_every: float | None
    evaluation_episodes: int
    checkpoint_seconds: float
    keep_checkpoints: int
    checkpoint_replay: bool
    wandb_project: str | None
    quiet: bool
    profile: bool
    compilation_cache: bool


class EvaluationKeywords(TypedDict, total=False):
    """docs/settings.md explains each."""

    greedy: bool
    seed: int
    max_steps: float
    env_kwargs: dict[str, Any] | None
    wrappers: Sequence[Callable[..., Any] | str] | None
    workers: int | None
    info_keys: Sequence[str]
    backend: Backend | None
    atari_protocol: AtariProtocol | None
    video: PathLike | None
    video_frames: int
    video_fps: float | None


class RunSettings(RuntimeSettings):
    """The keywords of `train`. A new one is also listed in `RunKeywords`."""

    out: Path | None = None
    """Folder for settings, metrics and checkpoints. A run that is already there is resumed."""
    preset: str | None = None
    """Where settings that are left out come from: the env's family, or atari_small, atari_gpu or paper."""
    env_kwargs: dict[str, Any] = pydantic.Field(default_factory=dict)
    """Arguments for the env. Each copy of it gets a copy of them."""
    wrappers: tuple[Callable[..., Any] | str, ...] = ()
    """gymnasium wrappers for any env, innermost first: classes, partials, functions of an env, or module:name."""
    observe_as: dict[str, Role] = pydantic.Field(default_factory=dict)
    """Take the observation, or its part with a key, as an image, a grid of symbols or a vector: observation=image."""
    backend: Backend = "auto"
    """Who runs an id. auto prefers envpool. A JAX env needs its suite, or jax for a function that makes one."""
    atari_protocol: AtariProtocol | None = None
    """Sticky actions, no-ops, lives and action set for envpool's Atari games."""
    init_from: Path | Policy | dict[str, Any] | None = None
    """What a new run's weights start from: another run or, in Python, a policy or its params."""
    init_checkpoint: Literal["latest", "best"] | Count = "latest"
    """Which of that run's checkpoints: latest, best or a step."""
    init_partial: bool = False
    """Take just those parts of init_from that fit, and say which. Without it, all must fit."""
    report_every: PositiveCount | None = None
    """Steps between reports. By default a hundredth of the run, up to 10,000 (JAX envs: a million) in most runs."""
    evaluate_every: PositiveCount | None = None
    """Steps between evaluations on envs of their own."""
    evaluation_episodes: PositiveCount = 10
    """Episodes in each of those evaluations."""
    checkpoint_seconds: NonNegative = 300.0
    """Seconds between checkpoints. One is also written whenever the run ends or stops."""
    keep_checkpoints: PositiveCount = 2
    """Newest checkpoints that are kept, besides the best. With 2, one is left if the newest is damaged."""
    checkpoint_replay: bool = True
    """Save replay with each checkpoint. Without it, a resumed run refills its replay first."""
    wandb_project: str | None = None
    """Send reports to this Weights & Biases project too. It needs the extra `wandb`."""
    quiet: bool = False
    """Print nothing but warnings."""
    profile: bool = False
    """At the end, print where the time went and what to change."""
    compilation_cache: bool = True
    """Keep compiled code under ~/.cache/oribi, unless JAX has a cache folder or hosts differ in theirs."""

    @classmethod
    def _title(cls) -> str:
        return "The run"

    @classmethod
    def _hint(cls, name: str) -> str:
        from oribi import A3C, PPO, R2D2, SAC, Impala, Network

        owner = next((kind for kind in (Network, Impala, R2D2, PPO, A3C, SAC) if name in kind.model_fields), None)
        return f" Give it to its owner, as in oribi.{owner.__name__}({name}=...)." if owner else super()._hint(name)


# These decide what is learned, so a resumed run must keep them. The others may change from one start to the next.
FIXED_FOR_A_RUN = ("seed", "num_envs", "pacing", "lag", "preset")
# These need an `out`.
OF_THE_FOLDER = ("checkpoint_seconds", "keep_checkpoints", "checkpoint_replay")
# These follow the machine that a run is started on. A resumed run keeps every other setting that is left out.
OF_THE_MACHINE = (
    "workers",
    "actors",
    "devices",
    "actor_devices",
    "coordinator",
    "num_hosts",
    "rank",
    "remote_actors",
    "ray_address",
    "remote_resources",
    "out",
    "compilation_cache",
)


class Config(NamedTuple):
    """All settings of a run, by their owner."""

    agent: Agent
    network: Network
    run: RunSettings


def full_name(owner: str, name: str, agents_names: Container[str]) -> str:
    """A setting's name among those of all owners, as in `network.memory_size` if the agent has a `memory_size` too."""
    return f"{owner}.{name}" if owner != "agent" and name in agents_names else name


def flatten(by_owner: Mapping[str, Mapping[str, Any]], agents_names: Container[str]) -> dict[str, Any]:
    """The settings of several owners in one dict, under their full names."""
    return {
        full_name(owner, name, agents_names): value
        for owner, settings in by_owner.items()
        for name, value in settings.items()
    }


def given_names(config: Config) -> set[str]:
    """The full names of the settings that were not left out."""
    given = {owner: given_values(settings) for owner, settings in config._asdict().items()}
    return set(flatten(given, type(config.agent).model_fields))


# The env's settings count through its record, since a resumed run may leave them out.
OF_THE_ENV = ("env_kwargs", "wrappers", "backend", "atari_protocol", "observe_as")
_OF_EACH_RUN = ("seed", "out", "init_from", "init_checkpoint", "init_partial")


def program_key(config: Config, env: Any, fixed_floats: Container[str] = ()) -> Hashable:
    """Resolved runs with equal keys differ only in their seeds, folders, first weights and traced float settings.

    `env` describes the env and its spaces, and `fixed_floats` names the float settings that the program builds in.
    """
    agent = config.agent
    traced = [name for name in float_names(agent) if name not in fixed_floats]
    settings = {name: "traced" if name in traced else getattr(agent, name) for name in type(agent).model_fields}
    run = {name: value for name, value in config.run if name not in OF_THE_ENV + _OF_EACH_RUN}
    return type(agent), structure_of(agent), as_key([settings, dict(config.network), run, env])


def as_key(value: Any) -> Hashable:
    """Plain data is compared by value, and any other object by identity."""
    if isinstance(value, dict):
        return tuple((name, as_key(entry)) for name, entry in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(as_key, value))
    return repr(value) if isinstance(value, str | int | float | Path | None) else id(value)
