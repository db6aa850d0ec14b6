"""A film of an evaluation's first game."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from oribi.envs.batched import BatchedEnv
from oribi.errors import OribiError
from oribi.process import SharedChange, default_variable

_FASTEST_GIF = 50  # Viewers slow a faster one down.
# imageio shields ffmpeg from Ctrl-C by a fork, which is not safe beside JAX's threads.
_ffmpeg_without_fork = SharedChange(lambda: default_variable("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1"))
_log = logging.getLogger("oribi")


class Film:
    """A video of the first env, which is being written."""

    def __init__(self, envs: BatchedEnv, writer: Any, most_frames: int) -> None:
        self._envs, self._writer, self._most_frames = envs, writer, most_frames
        self._shape: tuple[int, ...] = ()
        self._frames = 0

    def shoot(self) -> None:
        """Adds the env's current picture."""
        self._frames += 1
        if self._frames > self._most_frames:
            if self._frames == self._most_frames + 1:
                _log.warning(f"The video stops at video_frames={self._most_frames:,}, before the game ends.")
            return
        frame = self._envs.render()
        self._shape = self._shape or frame.shape
        if frame.shape != self._shape:
            raise OribiError(f"The env's pictures changed from {self._shape} to {frame.shape}. Keep them one size.")
        height, width, _ = frame.shape
        even_sides = [(0, height % 2), (0, width % 2), (0, 0)]  # H.264 takes no others.
        self._writer.append_data(np.pad(frame, even_sides, "edge"))


@contextlib.contextmanager
def filming(envs: BatchedEnv, path: Path, most_frames: int, fps: float | None) -> Iterator[Film]:
    """The file takes the place of `path` only once it is whole."""
    import imageio.v2 as imageio

    path, fps = path.expanduser(), fps or envs.frames_per_second
    partial = path.with_name(f".partial-{os.getpid()}{path.suffix.lower()}")
    options: dict[str, Any] = {"fps": fps, "macro_block_size": 1}
    if partial.suffix == ".gif":
        options = {"duration": 1000 / min(fps, _FASTEST_GIF), "loop": 0}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except OSError as error:
        raise OribiError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        with _ffmpeg_without_fork.held(), imageio.get_writer(partial, **options) as writer:
            yield Film(envs, writer, most_frames)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
