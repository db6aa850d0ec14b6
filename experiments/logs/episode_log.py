"""The listener that writes a line for every game."""

from pathlib import Path

import numpy as np

from oribi.experiments.storage.run_folder import EPISODES_FOLDER, append
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.monitoring.episodes import Episodes, Games
from oribi.runtime.reporting import Listener, Report

_HEADER = "step,length,return,task,env\n"
_LINE = "%d,%d,%.9g,%d,%d\n"


class EpisodeLog(Listener):
    """Each host has a file of its own. A game's step is the run's count after the round in which it ended."""

    def __init__(self, run: Path, episodes: Episodes, layout: Layout) -> None:
        self._path = run / EPISODES_FOLDER / f"host-{layout.hosts.rank}.csv"
        self._first_env = layout.hosts.rank * layout.num_envs
        self._unwritten: list[Games] = []
        episodes.watch(self._unwritten.append)

    def on_report(self, report: Report, hosts: Hosts) -> None:
        text = "".join(map(self._lines, self._unwritten))
        self._unwritten.clear()
        append(self._path, text, header=_HEADER)

    def _lines(self, games: Games) -> str:
        columns = games.run_steps, games.lengths, games.scores, games.tasks, self._first_env + games.envs
        return _LINE * len(games.envs) % tuple(np.column_stack(columns).ravel().tolist())
