"""The settings of a run, beside those of its agent and its network."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import pydantic

from oribi.experiments.settings.keywords import AtariProtocol, Backend
from oribi.runtime.serving.policy import Policy
from oribi.runtime.settings import RuntimeSettings
from oribi.settings import Count, NonNegative, PositiveCount
from oribi.specs import Role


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
