"""The listener that says where a run's time went, and what to change."""

from collections import Counter

from oribi.experiments.logs.display import format_rows
from oribi.experiments.terminal import say
from oribi.runtime.components import Components
from oribi.runtime.reporting import Listener, Report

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
    "learn": "The learner sets the pace. Add devices, use a smaller network or fewer passes, or try bfloat16 on a GPU.",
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


class Profile(Listener):
    """It leaves out the first round, which includes compiling."""

    def __init__(self, components: Components) -> None:
        self._components, self._seconds = components, components.seconds
        self._after_first_round: dict[str, Counter[str]] | None = None

    def on_round(self, steps: int) -> None:
        if self._after_first_round is None:
            self._after_first_round = self._seconds()

    def on_stop(self, last_report: Report, alone: bool) -> None:
        now = self._seconds()
        before = self._after_first_round or now
        fleet = {label: text for component in self._components for label, text in component.profile().items()}
        say(_describe({role: now[role] - before[role] for role in now}, fleet))


def _describe(seconds: dict[str, Counter[str]], fleet: dict[str, str]) -> str:
    if not all(seconds.values()):
        return "The run was too short to profile."
    rows = {
        role: ", ".join(f"{part / spent.total():.0%} {_name(name, role)}" for name, part in spent.most_common())
        for role, spent in seconds.items()
    }
    busiest = min(seconds.values(), key=lambda spent: spent["wait"] / spent.total())
    advice = _ADVICE | _ADVICE_FOR_A_FLEET if fleet else _ADVICE
    longest = next((name for name, _ in busiest.most_common() if name in advice), None)
    return format_rows(rows | fleet | ({"advice": advice[longest]} if longest else {}))


def _name(activity: str, role: str) -> str:
    return _WAITING[role] if activity == "wait" else _ACTIVITIES[activity]
