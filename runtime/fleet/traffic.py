"""What a fleet's actors have done, for reports and for the profile."""

import statistics
import time
from collections import Counter

from oribi.errors import format_bytes
from oribi.runtime.fleet.remote_rollout import RemoteRollout
from oribi.runtime.hardware.hosts import Hosts


class Traffic:
    """It reads the rollouts in that list, which is filled as they are opened. Rates run from the first round."""

    def __init__(self, rollouts: list[RemoteRollout]) -> None:
        self._rollouts = rollouts
        self._first = self._reported = time.monotonic(), Counter[str]()
        self._unrolls = self._sum_of_lags = self._longest_lag = self._longest_unreported_lag = 0

    def add_round(self, lags: list[int]) -> None:
        """Hears by how many updates each of a round's unrolls is behind the learner."""
        if not self._unrolls:
            self._first = self._reported = self._now()
        self._unrolls += len(lags)
        self._sum_of_lags += sum(lags)
        self._longest_unreported_lag = max([self._longest_unreported_lag, *lags])
        self._longest_lag = max(self._longest_lag, self._longest_unreported_lag)

    def take_metrics(self, hosts: Hosts) -> dict[str, float]:
        """Over all of `hosts`, which call this together."""
        rates, self._reported = self._rates(self._reported), self._now()
        lag, self._longest_unreported_lag = self._longest_unreported_lag, 0
        by_host = hosts.gather(
            actors=sum(rollout.envs.is_open for rollout in self._rollouts),
            restarts=sum(rollout.envs.restarts for rollout in self._rollouts),
            received=rates["received"],
            sent=rates["sent"],
            lag=lag,
        )
        return {
            "fleet/actors": int(by_host["actors"].sum()),
            "fleet/restarts": int(by_host["restarts"].sum()),
            "fleet/bytes_received_per_second": float(by_host["received"].sum()),
            "fleet/bytes_sent_per_second": float(by_host["sent"].sum()),
            "fleet/longest_lag": int(by_host["lag"].max()),
        }

    def profile(self) -> dict[str, str]:
        """Rows about this host's actors, or none if no unroll has come."""
        pace = {rollout: _seconds_for_an_unroll(rollout) for rollout in self._rollouts if rollout.counts["unrolls"]}
        if not (pace and self._unrolls):
            return {}
        rates, slowest = self._rates(self._first), max(pace, key=pace.__getitem__)
        restarts = sum(rollout.envs.restarts for rollout in self._rollouts)
        return {
            "fleet": f"{len(pace)} of {len(self._rollouts)} actors have acted, with {restarts} restart(s)",
            "traffic": f"{format_bytes(rates['received'])}/s of unrolls in, "
            f"{format_bytes(rates['sent'])}/s of parameters out, {rates['unrolls']:,.1f} calls/s",
            "lag": f"{self._sum_of_lags / self._unrolls:,.1f} updates on average, and at most {self._longest_lag:,}",
            "slowest": f"{slowest.envs.name} takes {pace[slowest]:.3g} s for an unroll, "
            f"and the median actor {statistics.median(pace.values()):.3g} s",
        }

    def _now(self) -> tuple[float, Counter[str]]:
        return time.monotonic(), sum((rollout.counts for rollout in self._rollouts), Counter())

    def _rates(self, since: tuple[float, Counter[str]]) -> dict[str, float]:
        (then, before), (now, counts) = since, self._now()
        return {name: (counts[name] - before[name]) / max(now - then, 1e-9) for name in ("unrolls", "received", "sent")}


def _seconds_for_an_unroll(rollout: RemoteRollout) -> float:
    seconds = rollout.seconds()
    return (seconds.total() - seconds["wait"] - seconds["starting"]) / rollout.counts["unrolls"]
