"""The listener that writes a line for every game."""

from pathlib import Path

import numpy as np

from oribi.experiments.logs.log_file import LogFile
from oribi.experiments.storage.run_folder import EPISODES_FOLDER
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.layout import Layout
from oribi.runtime.monitoring.episodes import Episodes, Games
from oribi.runtime.reporting import Listener, Report

_HEADER = b"step,length,return,task,env\n"
_LINE = "%d,%d,%.9g,%d,%d\n"


class EpisodeLog(Listener):
    """Each host has a file of its own. A game's step is the run's count after the round in which it ended."""

    def __init__(self, run: Path, episodes: Episodes, layout: Layout) -> None:
        self._file = LogFile(run / EPISODES_FOLDER / f"host-{layout.hosts.rank}.csv", _HEADER)
        self._first_env = layout.hosts.rank * layout.num_envs
        episodes.watch(self._add)

    def on_report(self, report: Report, hosts: Hosts) -> None:
        self._file.flush()

    def on_stop(self, last_report: Report, alone: bool) -> None:
        self._file.flush_or_warn()

    def _add(self, games: Games) -> None:
        columns = games.run_steps, games.lengths, games.scores, games.tasks, self._first_env + games.envs
        self._file.add((_LINE * len(games.envs) % tuple(np.column_stack(columns).ravel().tolist())).encode())
