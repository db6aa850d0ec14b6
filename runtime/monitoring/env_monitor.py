"""What envs report besides their steps: restarts, and the values of `info`."""

import enum
import logging
from collections import defaultdict

import numpy as np

from oribi.envs.batched import EnvEvents
from oribi.errors import RunFailed
from oribi.runtime.component import Component, State, StoredState
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.monitoring.tally import Tally, sum_over_hosts
from oribi.steps import Array, Trajectory

INFO_SUMS = 5  # the length of the last axis from `sum_info`
_ALWAYS_AN_OUTCOME = "is_success"  # Gymnasium's robots give it on every step, and its last value is what counts.
_log = logging.getLogger("oribi")


def sum_info(values: Array, latest: Array, valid: Array, ends: Array) -> Array:
    """The sums behind `info/KEY`, as `[N, keys, INFO_SUMS]`. It takes NumPy's arrays or JAX's.

    `values` is `[T, N, keys]`, with NaN where a step gave none. `latest` has the last one given in the episode so far.
    The sums are of the values and their count, of the outcomes and their count, and of nonzero values before an end.
    """
    xp = values.__array_namespace__()
    valid, ends = valid[..., None], (valid & ends)[..., None]
    given, ended = valid & ~xp.isnan(values), xp.broadcast_to(ends, values.shape)
    outcomes = xp.where(ended & ~xp.isnan(latest), latest, 0)
    terms = xp.where(given, values, 0), given, outcomes, ended, given & ~ended & (values != 0)
    return xp.stack([term.astype(values.dtype).sum(0) for term in terms], axis=-1)


class _Seen(enum.IntEnum):
    """The most that a key of `info` has shown so far in the run."""

    NOTHING = 0
    ZEROS = 1
    OUTCOMES = 2  # values that are not zero, but only on the last step of an episode
    STEP_VALUES = 3


class EnvMonitor(Component):
    """Counts restarts and averages `info`. `max_restarts` is a budget for this host and this start of the run.

    A key's mean is over the steps that gave it. A key that is zero or absent except on an episode's last step is an
    outcome. Its mean is over the episodes that ended, and one that did not give it counts as 0.
    """

    def __init__(self, info_keys: tuple[str, ...], max_restarts: int) -> None:
        self._info_keys, self._max_restarts = info_keys, max_restarts
        self._budget_used = 0
        self._warned_of: set[str] = set()
        self._restarts = Tally()
        self._info_sums = np.zeros((len(info_keys), INFO_SUMS))  # since the last report
        self._seen = dict.fromkeys(info_keys, _Seen.NOTHING)
        self._latest_info: dict[int, np.ndarray] = defaultdict(lambda: np.full(len(info_keys), np.nan))  # by env

    def add(self, events: EnvEvents) -> None:
        """Logs each restart and each new warning, and raises at a restart beyond the budget."""
        for text in events.warnings:
            if text not in self._warned_of:
                self._warned_of.add(text)
                _log.warning(text)
        for fault in events.faults:
            if self._budget_used >= self._max_restarts:
                raise RunFailed(f"Envs have failed more than max_restarts={self._max_restarts} times. {fault}")
            self._budget_used += 1
            self._restarts.add(1)
            _log.warning(f"Restart {self._budget_used} of at most {self._max_restarts}: {fault}")

    def read_info(self, envs: np.ndarray, trajectory: Trajectory, events: EnvEvents, begins_anew: bool) -> None:
        """Adds the values of `info` at the valid steps of an unroll. The arguments are the fields of `Unroll`."""
        if not self._info_keys:
            return
        valid, ends = trajectory.valid, trajectory.steps.game_over[1:]
        values = np.full((*valid.shape, len(self._info_keys)), np.nan)
        for index, key in enumerate(self._info_keys):
            values.reshape(valid.size, -1)[events.info_rows[key], index] = events.info[key]
        latest, carried = np.empty_like(values), np.stack([self._latest_info[env] for env in envs.tolist()])
        if begins_anew:
            carried[:] = np.nan
        for time, given in enumerate(values):
            latest[time] = np.where(np.isnan(given), carried, given)
            carried = np.where((valid[time] & ~ends[time])[:, None], latest[time], np.nan)
        self._latest_info.update(zip(envs.tolist(), carried, strict=True))
        self.add_info_sums(sum_info(values, latest, valid, ends).sum(0))

    def add_info_sums(self, sums: Array) -> None:
        """Adds sums from `sum_info`, of all envs together."""
        self._info_sums += sums

    def get_state(self) -> State:
        return State({"env_restarts": self._restarts.total, "info_seen": dict(self._seen)})

    def set_state(self, stored: StoredState) -> None:
        self._restarts = Tally(stored.numbers["env_restarts"])
        seen = dict(stored.numbers.get("info_seen", {}))
        self._seen = {key: _Seen(seen.get(key, _Seen.NOTHING)) for key in self._info_keys}

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        metrics: dict[str, float] = {"env_restarts": self._restarts.sync(hosts)}
        sums, self._info_sums = sum_over_hosts(hosts, self._info_sums), np.zeros_like(self._info_sums)
        for key, (total, steps, outcomes, episodes, before_ends) in zip(self._info_keys, sums.tolist(), strict=True):
            signs = {_Seen.ZEROS: steps, _Seen.OUTCOMES: outcomes, _Seen.STEP_VALUES: before_ends}
            seen = self._seen[key] = max([self._seen[key], *(level for level, sign in signs.items() if sign)])
            if seen == _Seen.OUTCOMES or key == _ALWAYS_AN_OUTCOME or (seen == _Seen.ZEROS and not steps):
                total, steps = outcomes, episodes
            if seen and steps:
                metrics[f"info/{key}"] = total / steps
        return metrics
