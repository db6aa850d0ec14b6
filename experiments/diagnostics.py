"""Diagnostics, which tell the user why a run does not learn and where its time goes.

`Diagnosis` finds faults in a run's reports, both during training and for `oribi report`. The listeners from
`make_diagnostics` warn of those faults and of what never happened, and print the profile.
"""

import collections
import logging
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from oribi.experiments.loggers import format_rows
from oribi.experiments.terminal import say
from oribi.runtime.hosts import Hosts
from oribi.runtime.loop import TrainingLoop
from oribi.runtime.reporter import Listener, Report

if TYPE_CHECKING:
    from oribi.experiments.setup import Experiment

_QUIET_SHARE = 0.2  # of a run's steps, before which no fault gets a warning
_RECENT_REPORTS = 10
_FEWEST_STEPS = 20_000  # Before this step, any run may look stuck.
_FEWEST_EPISODES = 20
_NO_ENTROPY = 0.02
_STALE_KL = 0.3
_LONGEST_HORIZON = 10_000  # the horizon that a discount of 1 is taken to have
_EXPLORATION = ("entropy_weight", "ladder_base", "epsilon_end", "target_entropy")  # Higher values explore more.
_WATCHED = ("step", "episodes", "episode_return", "entropy", "kl", "policy_lag", "reward_rms", "value_rms")
_log = logging.getLogger("oribi")


def make_diagnostics(experiment: "Experiment", earlier: list[Report]) -> Iterator[Listener]:
    """This host's diagnostic listeners. `earlier` holds the reports of a resumed run's earlier starts."""
    settings, leads = experiment.config.run, experiment.layout.hosts.leads
    if settings.profile and leads:
        yield _Profile(experiment.loop)
    if leads:
        yield _FaultWarnings(f"Seed {settings.seed}", experiment.record.agent, settings.steps, earlier)
    yield _EndWarnings(settings.steps, settings.info_keys, earlier)


class Diagnosis:
    """Finds the usual reasons why a run does not learn, from a few numbers that it keeps of the run's reports."""

    def __init__(self) -> None:
        self._first: dict[str, float] = {}
        self._lowest: dict[str, float] = {}
        self._highest: dict[str, float] = {}
        self._recent = {name: collections.deque[float](maxlen=_RECENT_REPORTS) for name in _WATCHED}

    def add(self, report: Mapping[str, Any]) -> None:
        """Takes the run's next report. Any value that is not a number is passed over."""
        for name, recent in self._recent.items():
            value: Any = report.get(name)
            if type(value) in (int, float) and abs(value) < 1e40:
                recent.append(value)
                self._first.setdefault(name, value)
                self._lowest[name] = min(value, self._lowest.get(name, value))
                self._highest[name] = max(value, self._highest.get(name, value))

    def faults(self, settings: Mapping[str, Any]) -> dict[str, str]:
        """A message for each fault that the run shows now, by kind. `settings` are the agent's."""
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
        has_schedule = any(name.startswith("epsilon_") and value is not None for name, value in settings.items())
        in_use = settings.keys() - ({"ladder_base"} if has_schedule else set())  # A schedule replaces R2D2's ladder.
        explore = next((name for name in _EXPLORATION if name in in_use), None)
        remedy = "Check the env's rewards" + (f", or explore more with a higher {explore}." if explore else ".")
        if self._highest.get("reward_rms") == 0:
            can_lean = "lean_steps" in settings and settings["lean_steps"] is None
            leaning = " If it takes holding a discrete action down, set lean_steps." if can_lean else ""
            return f"No reward has been seen. {remedy}{leaning}"
        # A report has only a mean return, so it takes several to show that the returns are all equal.
        if len(self._recent["episode_return"]) < _RECENT_REPORTS or self._highest.get("episodes", 0) < _FEWEST_EPISODES:
            return None
        if (highest := self._highest["episode_return"]) == self._lowest["episode_return"]:
            return f"No reward has told one episode from another: all have had the return {highest:g}. {remedy}"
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
        """A metric's mean over the recent reports. Until there are enough it is NaN, for which no comparison holds."""
        recent = self._recent[name]
        return statistics.fmean(recent) if len(recent) == _RECENT_REPORTS else math.nan


class _FaultWarnings(Listener):
    """Warns once of each fault that `Diagnosis` finds.

    `settings` are the agent's, and `name` tells the run from any others that train beside it.
    """

    def __init__(self, name: str, settings: Mapping[str, Any], total_steps: int, earlier: list[Report]) -> None:
        self._name, self._settings, self._first_step = name, settings, _QUIET_SHARE * total_steps
        self._diagnosis, self._warned = Diagnosis(), set[str]()
        for report in earlier:
            self._diagnosis.add(report)

    def on_report(self, report: Report, hosts: Hosts) -> None:
        self._diagnosis.add(report)
        if report["step"] < self._first_step:
            return
        for kind, line in self._diagnosis.faults(self._settings).items():
            if kind not in self._warned:
                self._warned.add(kind)
                _log.warning(f"{self._name}, step {report['step']:,}: {line}")


class _EndWarnings(Listener):
    """Warns at the end of a run if it made no update, or never saw one of its `info_keys`."""

    def __init__(self, total_steps: int, info_keys: tuple[str, ...], earlier: list[Report]) -> None:
        self._total_steps = total_steps
        self._unseen = [key for key in info_keys if not any(f"info/{key}" in report for report in earlier)]

    def on_report(self, report: Report, hosts: Hosts) -> None:
        self._unseen = [key for key in self._unseen if f"info/{key}" not in report]
        if report["step"] < self._total_steps:
            return
        if not report["updates"]:
            _log.warning("The run ended before its first update. Raise steps, or lower num_envs or replay_min_size.")
        for key in self._unseen:
            _log.warning(f"info_keys names {key!r}, but no step's info had that key, or no episode has ended.")


_ACTIVITIES = {
    "env": "stepping envs",
    "inference": "choosing actions",
    "scan": "envs and actions in one compiled call",
    "transfer": "sending and receiving",
    "starting": "starting or being replaced",
    "learn": "updating",
    "compiled": "acting and updating in one compiled loop",
    "batching": "making batches",
    "overlapped batching": "making batches during an update",
    "other": "reports, evaluation and checkpoints",
}
_WAITING = {"actor": "waiting for the learner", "learner": "waiting for unrolls"}
_ADVICE = {
    "env": "The envs set the pace. Give them more cores with workers, or overlap them with actors=2.",
    "inference": "Choosing actions sets the pace. Raise num_envs to serve more envs a call, or use actor_devices.",
    "scan": "The actors set the pace. Raise num_envs, or raise actors if there are idle cores.",
    "learn": "The learner sets the pace. Add devices, use a smaller network or fewer epochs, or try bfloat16 on a GPU.",
    "compiled": "The devices set the pace. Raise num_envs and batch_size together, or use a smaller network.",
    "batching": "Making batches sets the pace. Use fewer and longer unrolls, or lower any replay_ratio.",
    "other": "Bookkeeping sets the pace. Raise report_every, evaluate_every or checkpoint_seconds.",
}
_MORE_ACTORS = "Raise remote_actors and num_envs, or set pacing='free' if one actor is far slower than the median."
_ADVICE_FOR_A_FLEET = {
    "env": f"The envs set the pace. {_MORE_ACTORS}",
    "inference": f"Choosing actions sets the pace. {_MORE_ACTORS}",
    "scan": f"The actors set the pace. {_MORE_ACTORS}",
    "transfer": "Sending and receiving sets the pace. Make each call do more, with more envs or longer unrolls.",
    "starting": "Starting actors took the most time. Profile a longer run, and see the warnings if any were replaced.",
}


class _Profile(Listener):
    """Prints at the end where the run's time went, and what to change.

    The first round compiles, and is left out. So is the second if there are more, because an actor counts its wait for
    the compiler only when that wait ends.
    """

    def __init__(self, loop: TrainingLoop) -> None:
        self._loop = loop
        self._after_early_rounds: list[dict[str, Counter[str]]] = []

    def on_round(self, steps: int) -> None:
        if len(self._after_early_rounds) < 3:
            self._after_early_rounds.append(self._loop.seconds())

    def on_stop(self, last_report: Report, alone: bool) -> None:
        now = self._loop.seconds()
        before, *_ = self._after_early_rounds[-2:] or [now]
        fleet = {label: text for component in self._loop for label, text in component.profile().items()}
        say(_describe_profile({role: now[role] - before[role] for role in now}, fleet))


def _describe_profile(seconds: dict[str, Counter[str]], fleet: dict[str, str]) -> str:
    if not all(seconds.values()):
        return "The run was too short to profile."
    rows = {
        role: ", ".join(
            f"{part / spent.total():.0%} {_activity_text(name, role)}" for name, part in spent.most_common()
        )
        for role, spent in seconds.items()
    }
    busiest = min(seconds.values(), key=lambda spent: spent["wait"] / spent.total())
    advice = _ADVICE | _ADVICE_FOR_A_FLEET if fleet else _ADVICE
    longest = next((name for name, _ in busiest.most_common() if name in advice), None)
    return format_rows(rows | fleet | ({"advice": advice[longest]} if longest else {}))


def _activity_text(activity: str, role: str) -> str:
    return _WAITING[role] if activity == "wait" else _ACTIVITIES[activity]
