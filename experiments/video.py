"""Writing what an env renders to a GIF or an MP4, one frame at a time."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from oribi.envs.batched import BatchedEnv
from oribi.errors import OribiError
from oribi.process import SharedChange, default_variable

_MAX_GIF_FPS = 50  # Viewers slow a faster GIF down.
# imageio shields ffmpeg from Ctrl-C by a fork, which is not safe beside JAX's threads.
_ffmpeg_without_fork = SharedChange(lambda: default_variable("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1"))
_log = logging.getLogger("oribi")


@contextlib.contextmanager
def video_writer(envs: BatchedEnv, path: Path, max_frames: int, fps: float | None) -> Iterator[Callable[[], None]]:
    """Yields a function that adds the first env's current frame. The video replaces `path` only once it is whole."""
    import imageio.v2 as imageio

    path, fps = path.expanduser(), fps or envs.frames_per_second
    partial = path.with_name(f".partial-{os.getpid()}{path.suffix.lower()}")
    options: dict[str, Any] = {"fps": fps, "macro_block_size": 1}
    if partial.suffix == ".gif":
        options = {"duration": 1000 / min(fps, _MAX_GIF_FPS), "loop": 0}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except OSError as error:
        raise OribiError(f"Cannot write {path}: {error.strerror}.") from None
    frames, shape = 0, tuple[int, ...]()

    def add_frame() -> None:
        nonlocal frames, shape
        frames += 1
        if frames == max_frames + 1:
            _log.warning(f"The video stops at video_frames={max_frames:,}, before the episode ends.")
        if frames > max_frames:
            return
        frame = envs.render()
        shape = shape or frame.shape
        if frame.shape != shape:
            raise OribiError(f"The env's pictures changed from {shape} to {frame.shape}. Keep them one size.")
        height, width, _ = frame.shape
        even_sides = [(0, height % 2), (0, width % 2), (0, 0)]  # H.264 takes no odd ones.
        writer.append_data(np.pad(frame, even_sides, "edge"))

    try:
        with _ffmpeg_without_fork.held(), imageio.get_writer(partial, **options) as writer:
            yield add_frame
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
