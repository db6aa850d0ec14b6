"""The usual reasons why a run does not learn, told from its reports."""

import collections
import math
import statistics
from collections.abc import Mapping
from typing import Any

_RECENT_REPORTS = 10
_FEWEST_STEPS = 20_000  # Before so many, any run may look stuck.
_FEWEST_GAMES = 20
_NO_ENTROPY = 0.02
_STALE_KL = 0.3
_LONGEST_HORIZON = 10_000  # stands in for that of a discount of 1
_WATCHED = ("step", "episodes", "episode_return", "entropy", "kl", "policy_lag", "reward_rms", "value_rms")


class Diagnosis:
    """It hears a run's reports in their order, and keeps only a few numbers of them."""

    def __init__(self) -> None:
        self._first: dict[str, float] = {}
        self._lowest: dict[str, float] = {}
        self._highest: dict[str, float] = {}
        self._recent = {name: collections.deque[float](maxlen=_RECENT_REPORTS) for name in _WATCHED}

    def add(self, report: Mapping[str, Any]) -> None:
        """Takes the next report. Whatever is not a number is passed over."""
        for name, recent in self._recent.items():
            value: Any = report.get(name)
            if type(value) in (int, float) and abs(value) < 1e40:
                recent.append(value)
                self._first.setdefault(name, value)
                self._lowest[name] = min(value, self._lowest.get(name, value))
                self._highest[name] = max(value, self._highest.get(name, value))

    def faults(self, settings: Mapping[str, Any]) -> dict[str, str]:
        """By kind, a line on each fault that the run shows now. `settings` are the agent's."""
        if self._highest.get("step", 0) < _FEWEST_STEPS:
            return {}
        found = {
            "reward": self._no_reward(settings),
            "entropy": self._collapsed_entropy(settings),
            "staleness": self._stale_data(),
            "values": self._exploding_values(settings),
        }
        return {kind: line for kind, line in found.items() if line}

    def _no_reward(self, settings: Mapping[str, Any]) -> str | None:
        explore = next((name for name in ("entropy_weight", "ladder_base", "target_entropy") if name in settings), None)
        remedy = "Check the env's rewards" + (f", or explore more with a higher {explore}." if explore else ".")
        if self._highest.get("reward_rms") == 0:
            can_lean = "lean_steps" in settings and settings["lean_steps"] is None
            leaning = " If it takes holding a discrete action down, set lean_steps." if can_lean else ""
            return f"No reward has been seen. {remedy}{leaning}"
        score = self._highest.get("episode_return")
        has_reports = len(self._recent["episode_return"]) == _RECENT_REPORTS  # Each has only a mean.
        if (
            has_reports
            and self._highest.get("episodes", 0) >= _FEWEST_GAMES
            and score == self._lowest["episode_return"]
        ):
            return f"No reward has told one game from another: all have scored {score:g}. {remedy}"
        return None

    def _collapsed_entropy(self, settings: Mapping[str, Any]) -> str | None:
        if "entropy_weight" not in settings or "entropy" not in self._first or not self._is_stuck():
            return None
        first, entropy = self._first["entropy"], self._mean("entropy")
        # A Gaussian's entropy has no floor at zero.
        if abs(entropy) < _NO_ENTROPY <= abs(first) or entropy < first - 3 * max(1, abs(first)):
            return (
                f"The policy's entropy has collapsed, from {first:.2g} to {entropy:.2g}, and its return is poor. "
                "Raise entropy_weight, or lower learning_rate."
            )
        return None

    def _stale_data(self) -> str | None:
        kl, lag = self._mean("kl"), self._mean("policy_lag")
        if kl > _STALE_KL and lag >= 1 and self._is_stuck():
            return (
                f"The data is too stale: it comes from {lag:.1f} updates ago, at a KL divergence of {kl:.2g} from the "
                "learner's policy. Lower lag or learning_rate."
            )
        return None

    def _exploding_values(self, settings: Mapping[str, Any]) -> str | None:
        discount = settings.get("discount")
        is_plain = isinstance(discount, float) and discount < 1 - 1 / _LONGEST_HORIZON  # It may be a schedule.
        horizon = 1 / (1 - discount) if is_plain else _LONGEST_HORIZON  # type: ignore[operator]
        possible, values = max(1, self._highest.get("reward_rms", 0)) * horizon, self._mean("value_rms")
        if values > 10 * possible:
            return (
                f"The values explode: they are about {values:.2g}, but the rewards allow about {possible:.2g}. "
                "Lower learning_rate."
            )
        return None

    def _is_stuck(self) -> bool:
        """Whether the return has hardly risen, or has lost half of what it gained."""
        if "episode_return" not in self._first:
            return False
        first = self._first["episode_return"]
        gain, best_gain = self._mean("episode_return") - first, self._highest["episode_return"] - first
        return gain <= max(0.1 * abs(first), 0.5 * best_gain)

    def _mean(self, name: str) -> float:
        """Over the recent reports. It is NaN, for which no comparison holds, until there are enough."""
        recent = self._recent[name]
        return statistics.fmean(recent) if len(recent) == _RECENT_REPORTS else math.nan
