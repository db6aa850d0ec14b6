"""A run's config: the settings of its agent, of its network and of the run itself.

These three are the *owners* of settings. Flags, files and messages use one flat namespace for them all. A user's agent
may have a setting with the name of another owner's, which then gets a *full name* such as `network.memory_size`.
"""

import os
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

import pydantic

from oribi.agents import Agent
from oribi.errors import OribiError
from oribi.networks import Network
from oribi.runtime.hyperparameters import float_names, structure_of
from oribi.runtime.policy import Policy
from oribi.runtime.settings import RuntimeSettings
from oribi.settings import Count, NonNegative, PositiveCount, given_values
from oribi.specs import Role

Backend = Literal[
    "auto",
    "envpool",
    "gymnasium",
    "jax",
    "gymnax",
    "jumanji",
    "xminigrid",
    "craftax",
    "brax",
    "playground",
    "pgx",
    "jaxmarl",
]
AtariProtocol = Literal["impala", "r2d2", "machado", "dopamine", "envpool", "ale"]
PathLike = str | os.PathLike[str]


class Config(NamedTuple):
    """All settings of a run, by their owner."""

    agent: Agent
    network: Network
    run: "RunSettings"


class RunSettings(RuntimeSettings):
    """The settings of a run other than its agent's and its network's. List a new one in `RunKeywords` too."""

    out: Path | None = None
    """The run's folder. A run that is already there is resumed. By default only `oribi train` makes one, in runs/."""
    preset: str | None = None
    """Where settings that are left out come from: the env's family, or atari_small, atari_gpu or paper."""
    env_kwargs: dict[str, Any] = pydantic.Field(default_factory=dict)
    """Keyword arguments for the env. Each env gets its own copy of them."""
    wrappers: tuple[Callable[..., Any] | str, ...] = ()
    """gymnasium wrappers for any env, innermost first: classes, partials, functions of an env, or module:name."""
    observe_as: dict[str, Role] = pydantic.Field(default_factory=dict)
    """Take the observation, or its part with a key, as an image, a grid of symbols or a vector: observation=image."""
    backend: Backend = "auto"
    """Library that makes an env id. auto prefers envpool. A JAX env needs its suite, or jax for a function."""
    atari_protocol: AtariProtocol | None = None
    """Sticky actions, no-ops, lives and action set for envpool's Atari games."""
    action_repeat: PositiveCount = 1
    """Steps of the env for each action, whose rewards are summed. `steps` counts the agent's steps."""
    opponents: tuple[str | Path | Policy, ...] = ()
    """Who plays the other seats of a game, in turn: self, past, random, a run's folder or, in Python, a policy."""
    players: tuple[str, ...] = ()
    """The players of a game who learn. By default, all of them."""
    init_from: Path | Policy | dict[str, Any] | None = None
    """What a new run's weights start from: another run or, in Python, a policy or its params."""
    init_checkpoint: Literal["latest", "best"] | Count = "latest"
    """Checkpoint of init_from to start from: latest, best or a step."""
    init_partial: bool = False
    """Take just those parts of init_from that fit, and say which. Without it, all must fit."""
    demonstrations: Path | Any = None
    """Episodes that replay also draws from: a Minari dataset, its id or its folder, or the result of oribi.record."""
    report_every: PositiveCount | None = None
    """Steps between reports. By default a hundredth of the run, up to 10,000 (JAX envs: a million) in most runs."""
    evaluate_every: PositiveCount | None = None
    """Steps between evaluations on envs of their own."""
    evaluation_episodes: PositiveCount = 10
    """Episodes in each evaluation of evaluate_every."""
    greedy_evaluation: bool = False
    """Take the most likely action in the evaluations of evaluate_every, instead of sampling."""
    evaluation_env_kwargs: dict[str, Any] = pydantic.Field(default_factory=dict)
    """Arguments for the envs of evaluate_every, which add to env_kwargs or replace some of them."""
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

    @pydantic.field_validator("opponents", "players", mode="before")
    @classmethod
    def _one_or_several(cls, entries: Any) -> Any:
        return (entries,) if isinstance(entries, str | Path | Policy) else entries

    @classmethod
    def _title(cls) -> str:
        return "The run"

    @classmethod
    def _hint(cls, name: str) -> str:
        from oribi import A3C, PPO, PQN, QRDQN, R2D2, SAC, Impala, Network, SimbaV2

        owners = Network, Impala, R2D2, PPO, A3C, SAC, QRDQN, PQN, SimbaV2
        owner = next((kind for kind in owners if name in kind.model_fields), None)
        return f" Give it to its owner, as in oribi.{owner.__name__}({name}=...)." if owner else super()._hint(name)


class RunKeywords(TypedDict, total=False):
    """The fields of `RunSettings` as typed keywords, for editors and type checkers.

    Type checkers cannot derive keywords from a pydantic model, so a test keeps the two equal. Counts are typed as
    floats, because 1e6 is accepted for one.
    """

    steps: float
    seed: int
    num_envs: int
    workers: int | None
    actors: int | None
    devices: int | None
    actor_devices: int
    pacing: Literal["fixed", "free"]
    lag: int
    pool_size: int
    pool_every: float | None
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
    action_repeat: int
    opponents: Sequence[PathLike | Policy]
    players: Sequence[str]
    init_from: PathLike | Policy | dict[str, Any] | None
    init_checkpoint: Literal["latest", "best"] | int
    init_partial: bool
    demonstrations: PathLike | Any | None
    report_every: float | None
    evaluate_every: float | None
    evaluation_episodes: int
    greedy_evaluation: bool
    evaluation_env_kwargs: dict[str, Any]
    checkpoint_seconds: float
    keep_checkpoints: int
    checkpoint_replay: bool
    wandb_project: str | None
    quiet: bool
    profile: bool
    compilation_cache: bool


# Run settings that decide what is learned, so a resumed run must keep them. Others may change between its starts.
FIXED_FOR_A_RUN = ("seed", "num_envs", "pacing", "lag", "preset", "opponents", "players")
# Run settings that need an `out`.
OF_THE_FOLDER = ("checkpoint_seconds", "keep_checkpoints", "checkpoint_replay")
# Run settings that follow the machine. A resumed run inherits every setting that is left out, except for these.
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
# Run settings that decide which env is made.
OF_THE_ENV = ("env_kwargs", "wrappers", "backend", "atari_protocol", "observe_as", "evaluation_env_kwargs")
# Run settings that may differ between the runs of one compiled program.
_OF_EACH_RUN = ("seed", "out", "init_from", "init_checkpoint", "init_partial")


def make_config(agent: Agent, network: Network | None, run: RunSettings) -> Config:
    """The config from the arguments of `train`. Raises if one has the wrong type."""
    if not isinstance(agent, Agent):
        raise OribiError(f"The first argument must be an agent, such as oribi.Impala(), but it is {agent!r}.")
    if not isinstance(network, Network | None):
        raise OribiError(f"network must be an oribi.Network, such as oribi.Network(torso=...), but it is {network!r}.")
    return Config(agent, Network() if network is None else network, run)


def full_name(owner: str, name: str, agent_settings: Container[str]) -> str:
    """The name of a setting in the flat namespace: `owner.name` if the agent has that name too, and else `name`."""
    return f"{owner}.{name}" if owner != "agent" and name in agent_settings else name


def flatten(by_owner: Mapping[str, Mapping[str, Any]], agent_settings: Container[str]) -> dict[str, Any]:
    """The settings of several owners in one dict, by full name."""
    return {
        full_name(owner, name, agent_settings): value
        for owner, settings in by_owner.items()
        for name, value in settings.items()
    }


def flat_values(config: Config, *, only_given: bool = False) -> dict[str, Any]:
    """A config's settings by full name. `only_given` omits those that were left at their defaults."""
    by_owner = {owner: given_values(each) if only_given else dict(each) for owner, each in config._asdict().items()}
    return flatten(by_owner, type(config.agent).model_fields)


def program_key(config: Config, env: Any, fixed_floats: Container[str] = ()) -> Hashable:
    """A key that is equal for runs that can be trained together in one compiled program.

    Such runs differ only in their seeds, folders, first weights and traced float settings. `fixed_floats` names the
    float settings that the program builds in. `env` is plain data that identifies the env. It stands in for the
    settings in `OF_THE_ENV`, which a resumed run may leave out.
    """
    agent = config.agent
    traced = [name for name in float_names(agent) if name not in fixed_floats]
    settings = {name: "traced" if name in traced else getattr(agent, name) for name in type(agent).model_fields}
    run = {name: value for name, value in config.run if name not in OF_THE_ENV + _OF_EACH_RUN}
    return type(agent), structure_of(agent), as_key([settings, dict(config.network), run, env])


def as_key(value: Any) -> Hashable:
    """A hashable form of a value, which compares plain data by value and any other object by identity."""
    if isinstance(value, dict):
        return tuple((name, as_key(entry)) for name, entry in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(as_key, value))
    return repr(value) if isinstance(value, str | int | float | Path | None) else id(value)
