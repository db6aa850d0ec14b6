"""The keywords of `train`, `Trainer` and `evaluate`, for editors and type checkers.

Counts are typed as floats, because 1e6 is accepted for one. A test holds these to the settings' own definitions.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict

from oribi.runtime.serving.policy import Policy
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
