"""What the host tells compiled code about a run at each call, and the clock that follows from it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oribi.runtime.monitoring.progress import Clock, Progress
from oribi.runtime.steering import FloatSettings
from oribi.schedules import Schedule
from oribi.steps import Array

_PLENTY = 2**31 - 1  # of steps left
_LOW = 2**20  # JAX has no 64-bit integers, so a count of steps comes in two parts.
_FEWEST_POINTS = 16  # Longer schedules compile anew, at each doubling.


class Orders(NamedTuple):
    """Scalars, apart from the schedules."""

    high_steps: Array
    low_steps: Array
    total_steps: Array
    steps_left: Array  # 0 for a run that is over
    min_size: Array  # as in `Occasion`
    schedules: Array  # [settings, points, 2]: steps and values, ending in repeats of the last point

    def clock(self, taken: Array, names: tuple[str, ...]) -> Clock:
        """After so many further steps. It has the same bits wherever the call began."""
        carried, low = jnp.divmod(self.low_steps + taken, _LOW)
        steps = (self.high_steps + carried).astype(jnp.float32) * _LOW + low.astype(jnp.float32)
        values = jax.vmap(lambda points: _interpolate(points, steps))(self.schedules)
        return Clock(steps, steps / self.total_steps, FloatSettings(names, values))


def make_orders(progress: Progress, schedules: list[Schedule], points: int, min_size: float, stopped: bool) -> Orders:
    """`points` is from `room_for`."""
    padded = [[*schedule, *[schedule[-1]] * (points - len(schedule))] for schedule in schedules]
    steps_left = 0 if stopped else min(progress.total_steps - progress.steps, _PLENTY)
    return Orders(
        high_steps=np.int32(progress.steps // _LOW),
        low_steps=np.int32(progress.steps % _LOW),
        total_steps=np.float32(progress.total_steps),
        steps_left=np.int32(steps_left),
        min_size=np.float32(min_size),
        schedules=np.array(padded, np.float32).reshape(len(schedules), points, 2),
    )


def room_for(schedules: list[Schedule]) -> int:
    """The points to which they are all padded."""
    return 2 ** math.ceil(math.log2(max([_FEWEST_POINTS, *map(len, schedules)])))


def _interpolate(points: Array, step: Array) -> Array:
    passed = (points[:, 0] <= step).sum()
    (start, before), (end, after) = points[jnp.maximum(passed - 1, 0)], points[jnp.minimum(passed, len(points) - 1)]
    return before + (after - before) * (step - start) / jnp.maximum(end - start, 1)
