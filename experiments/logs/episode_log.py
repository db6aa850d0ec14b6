"""The listener that writes a line for every game."""

from pathlib import Path

from oribi.experiments.storage.run_folder import EPISODES_FOLDER, append
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.monitoring.episodes import Episode, Episodes
from oribi.runtime.reporting import Listener, Report

_HEADER = "step,length,return,task,env\n"


class EpisodeLog(Listener):
    """Each host has a file of its own. A game's step is the run's count after the round in which it ended."""

    def __init__(self, run: Path, episodes: Episodes, layout: Layout) -> None:
        self._path = run / EPISODES_FOLDER / f"host-{layout.hosts.rank}.csv"
        self._first_env = layout.hosts.rank * layout.num_envs
        self._this_round: list[tuple[int, int, Episode]] = []
        self._lines: list[str] = []
        episodes.watch(lambda env, task, episode: self._this_round.append((env, task, episode)))

    def on_round(self, steps: int) -> None:
        self._lines += [
            f"{steps},{episode.length:.0f},{episode.score:.9g},{task},{self._first_env + env}\n"
            for env, task, episode in self._this_round
        ]
        self._this_round.clear()

    def on_report(self, report: Report, hosts: Hosts) -> None:
        self.on_round(report["step"])  # A failure may have cut the last round short.
        lines, self._lines = self._lines, []
        append(self._path, "".join(lines), header=_HEADER)
