"""Evaluation episodes, and their raw returns."""

import dataclasses
import logging
import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from oribi.envs.batched import BatchedEnv
from oribi.errors import OribiError
from oribi.experiments.evaluation.settings import EvaluationSettings
from oribi.runtime.serving.player import Player, TrainedModel

_log = logging.getLogger("oribi")


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns.

    Attributes:
        returns: the raw return of each episode. In a game of several players, each player has an episode. Only whole
            games count, so there may then be more than were asked for.
        lengths: the steps of each episode.
        capped: how many episodes were stopped at `max_steps`.
        info: for each of `info_keys`, its last value in each episode, or 0 in one that gave none. A key that no episode
            gave has no values, unless it is "is_success".
        tasks: on several tasks, the evaluation of each by its name. The other attributes then hold all their episodes.
    """

    returns: list[float]
    lengths: list[int]
    capped: int
    info: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    tasks: dict[str, "Evaluation"] = dataclasses.field(default_factory=dict)

    @property
    def mean(self) -> float:
        """The mean of the returns or, on several tasks, of the tasks' means."""
        return float(np.mean([task.mean for task in self.tasks.values()] or self.returns))


class Episode(NamedTuple):
    """One episode of an evaluation, or one full game where Atari's lives end episodes."""

    total_reward: float
    length: int
    is_capped: bool
    info: dict[str, float]  # the last value of each key that it gave


def summarize(by_task: dict[str, list[Episode]], info_keys: Iterable[str], known_keys: set[str]) -> Evaluation:
    """The evaluation of one or more tasks. Of `info_keys`, those that are not known to exist get no values."""

    def of(episodes: list[Episode], tasks: dict[str, Evaluation]) -> Evaluation:
        returns, lengths, capped, infos = map(list, zip(*episodes, strict=True))
        info = {key: [each.get(key, 0.0) for each in infos] if key in known_keys else [] for key in info_keys}
        return Evaluation(returns, lengths, sum(capped), info, tasks)

    tasks = {name: of(episodes, {}) for name, episodes in by_task.items()} if len(by_task) > 1 else {}
    return of([episode for episodes in by_task.values() for episode in episodes], tasks)


def info_means(evaluation: Evaluation) -> dict[str, float]:
    """The mean of each key of `info` that has values. Several tasks count alike."""
    parts = list(evaluation.tasks.values()) or [evaluation]
    keys = [key for key, values in evaluation.info.items() if values]
    return {key: statistics.fmean(statistics.fmean(part.info[key]) for part in parts) for key in keys}


def as_data(evaluation: Evaluation) -> dict[str, Any]:
    """An evaluation for JSON, with its mean and without what does not apply."""
    tasks = {name: as_data(own) for name, own in evaluation.tasks.items()}
    data = {"mean": evaluation.mean, **vars(evaluation), "tasks": tasks}
    return {name: value for name, value in data.items() if value != {}}


class Match:
    """A policy's episodes on one task. `task` is the index that a policy of several tasks is told."""

    def __init__(
        self, trained: TrainedModel, settings: EvaluationSettings, max_restarts: int, task: int | None
    ) -> None:
        self.episodes: list[Episode] = []
        self._player, self._settings, self._task = Player(trained, settings.seed), settings, task
        self._max_restarts, self._restarts = max_restarts, 0
        self._warned_of: set[str] = set()

    def play_wave(self, envs: BatchedEnv, watch: Callable[[], object] = lambda: None) -> None:
        """Plays one game in each env that is needed. Taking the first games to finish would favour short ones.

        A game is one episode, or those of all its players. `watch` is called at each moment of the first game.
        """
        rows, settings, player = envs.num_envs, self._settings, self._player
        players = envs.width if envs.are_players else 1

        def anywhere_in_game(flags: np.ndarray) -> np.ndarray:
            return np.repeat(flags.reshape(-1, players).any(1), players)

        playing = np.arange(rows) < math.ceil((settings.episodes - len(self.episodes)) / players) * players
        returns, lengths, game_steps = np.zeros(rows), np.zeros(rows, int), np.zeros(rows, int)
        infos: list[dict[str, float]] = [{} for _ in range(rows)]
        finished: list[list[Episode]] = [[] for _ in range(rows)]
        task = None if self._task is None else np.full(rows, self._task, np.int32)
        player.reset()
        step = envs.reset()
        watch()
        while playing.any():
            under_way = (lengths > 0) & ~(step.terminated | step.truncated)
            player.reset(step.first)
            step = envs.step(player.act(step._replace(task=task), settings.greedy))
            counted, was_reset = playing & ~step.first, ~anywhere_in_game(~step.first)
            returns += step.reward * counted
            lengths += counted
            game_steps += anywhere_in_game(counted)
            self._read_events(envs, counted, infos)
            if counted[:players].any():
                watch()
            for row in np.flatnonzero(playing & was_reset & anywhere_in_game(under_way)):  # Its env was restarted.
                returns[row], lengths[row], game_steps[row], infos[row], finished[row] = 0, 0, 0, {}, []
            ended, at_cap = counted & step.game_over, game_steps >= settings.max_steps
            for row in np.flatnonzero(ended | (at_cap & (lengths > 0))):
                finished[row].append(Episode(float(returns[row]), int(lengths[row]), not ended[row], infos[row]))
                returns[row], lengths[row], infos[row] = 0, 0, {}
            # A player may join as the last one leaves, so only the reset shows that a game of several is over.
            playing &= ~(at_cap | (was_reset & (game_steps > 0) if envs.are_players else ended))
        for first in range(0, rows, players):
            if len(self.episodes) < settings.episodes:
                self.episodes += [episode for own in finished[first : first + players] for episode in own]

    def _read_events(self, envs: BatchedEnv, counted: np.ndarray, infos: list[dict[str, float]]) -> None:
        events = envs.take_events()
        for text in set(events.warnings) - self._warned_of:
            self._warned_of.add(text)
            _log.warning(text)
        for fault in events.faults:
            self._restarts += 1
            if self._restarts > self._max_restarts:
                raise OribiError(f"Envs have failed more than max_restarts={self._max_restarts} times. {fault}")
            _log.warning(f"An env of the evaluation was restarted, and its episode begins again: {fault}")
        for key, values in events.info.items():
            for row, value in zip(events.info_rows[key], values, strict=True):
                if counted[row]:
                    infos[row][key] = value
