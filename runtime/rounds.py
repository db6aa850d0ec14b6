"""The start of each round: every host receives its unrolls, and all agree on what to do with them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from oribi.errors import RunFailed
from oribi.runtime import trajectories
from oribi.runtime.acting.collector import Unroll
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.steering import check_same_changes

if TYPE_CHECKING:
    from oribi.runtime.loop import ActorLoop


class Round(NamedTuple):
    """All but the unrolls is the same on every host."""

    unrolls: list[Unroll]
    steps: int  # valid transitions on all hosts
    ready: bool  # whether every host has enough to learn from
    report_wanted: bool
    signal: int  # 0 unless a host was told to stop
    failure: Exception | None = None  # of any host


def receive_round(components: "ActorLoop", hosts: Hosts, signal: Callable[[], int], report_wanted: bool) -> Round:
    """If any host has failed, every host hears of it here, while the learner's state is whole."""
    components.learner.stopwatch.lap("other")
    unrolls: list[Unroll] = []
    failure = None
    try:
        unrolls = components.collector.collect(give_up=lambda: bool(signal()))
        for unroll in unrolls:
            components.env_monitor.add(unroll.events)
            if unroll.begins_anew:
                components.episodes.cut(unroll.envs)
    except Exception as error:
        failure = error
    counts = [int(unroll.trajectory.valid.sum()) for unroll in unrolls]
    ready = components.batch_source.ready
    wishes = {"report": report_wanted, "signal": signal(), "changes": components.steering.checksum}
    by_host = hosts.gather(steps=sum(counts), ready=ready, failed=bool(failure), **wishes)
    components.learner.stopwatch.lap("wait")
    if by_host["failed"].any():
        failure = failure or RunFailed(f"The host of rank {by_host['failed'].argmax()} failed. Its output says why.")
    check_same_changes(by_host["changes"])

    # The run ends on its last step exactly. Hosts of lower rank get their steps in first.
    steps_left = components.progress.total_steps - components.progress.steps - int(by_host["steps"][: hosts.rank].sum())
    for index, (unroll, count) in enumerate(zip(unrolls, counts, strict=True)):
        if count > steps_left:
            unrolls[index] = unroll._replace(trajectory=trajectories.keep_first_steps(unroll.trajectory, steps_left))
        steps_left -= count
    return Round(
        unrolls,
        steps=int(by_host["steps"].sum()),
        ready=bool(by_host["ready"].all()),
        report_wanted=bool(by_host["report"].any()),
        signal=int(by_host["signal"].max()),
        failure=failure,
    )
