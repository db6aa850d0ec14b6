"""What a user says about an evaluation."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import pydantic

from oribi.experiments.settings.keywords import Backend
from oribi.runtime.settings import MOST_THREADS
from oribi.settings import Count, Positive, PositiveCount, Settings


class EvaluationSettings(Settings):
    """The keywords of `evaluate`, and the flags of `oribi eval`."""

    episodes: PositiveCount = 20
    """Episodes to play, on each task. With several players, it is rounded up to whole games."""
    greedy: bool = False
    """Take the most likely action instead of sampling."""
    seed: Count = 0
    """Seed of the envs and of sampling."""
    max_steps: PositiveCount = 30_000  # just above Atari's own limit of 27,000
    """Steps after which an episode is stopped. The default rises to twice the longest recent episode of training."""
    env_kwargs: dict[str, Any] | None = None
    """Arguments for the env. On the env of training they add to those of training, and an empty dict removes those."""
    wrappers: tuple[Callable[..., Any] | str, ...] | None = None
    """Wrappers for the env. By default, as in training."""
    workers: Annotated[Count, pydantic.Field(le=MOST_THREADS)] | None = None
    """Processes for Python envs, or threads for envpool. By default, only the env of training gets processes."""
    info_keys: tuple[str, ...] = ()
    """Keys of the env's info whose last value in each episode is kept, such as is_success. It is 0 where none came."""
    backend: Backend | None = None
    """Who runs an id. By default, as in training."""
    atari_protocol: str | None = None
    """By default, as in training."""
    video: Path | None = None
    """Film the first episode to this .gif or .mp4 file."""
    video_frames: PositiveCount = 3_000
    """Frames after which the video stops. A GIF's frames are all held in memory."""
    video_fps: Positive | None = None
    """Frames a second. By default, the env's own rate."""

    @pydantic.field_validator("video")
    @classmethod
    def _known_format(cls, path: Path | None) -> Path | None:
        if path and (path.suffix.lower() not in (".gif", ".mp4") or path.expanduser().is_dir()):
            raise ValueError("it should name a file that ends in .gif or .mp4")
        return path

    @classmethod
    def _title(cls) -> str:
        return "Evaluation"
