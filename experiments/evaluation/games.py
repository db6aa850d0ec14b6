"""Unbiased, capped evaluation on raw whole-game returns."""

import dataclasses
import logging
from collections.abc import Callable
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
        returns: the raw score of each game.
        lengths: the steps of each game.
        capped: how many games were stopped at `max_steps`.
        info: for each of `info_keys`, its last value in each game that gave one.
        tasks: on several tasks, the evaluation of each by its name. The other attributes then hold all their games.
    """

    returns: list[float]
    lengths: list[int]
    capped: int
    info: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    tasks: dict[str, "Evaluation"] = dataclasses.field(default_factory=dict)

    @property
    def mean(self) -> float:
        """The mean of the returns."""
        return float(np.mean(self.returns))


def as_data(games: Evaluation) -> dict[str, Any]:
    """For JSON, with its mean and without what does not apply."""
    data = {"mean": games.mean, **vars(games), "tasks": {name: as_data(own) for name, own in games.tasks.items()}}
    return {name: value for name, value in data.items() if value != {}}


def join_tasks(by_task: dict[str, Evaluation]) -> Evaluation:
    """One evaluation from those of one or more tasks."""
    parts = list(by_task.values())
    if len(parts) == 1:
        return parts[0]
    return Evaluation(
        returns=[score for part in parts for score in part.returns],
        lengths=[length for part in parts for length in part.lengths],
        capped=sum(part.capped for part in parts),
        info={key: [value for part in parts for value in part.info[key]] for key in parts[0].info},
        tasks=by_task,
    )


class _Game(NamedTuple):
    score: float
    length: int
    is_capped: bool
    info: dict[str, float]


class Match:
    """A policy's games on one batch of envs. `task` is the index that a policy of several tasks is told."""

    def __init__(
        self, trained: TrainedModel, envs: BatchedEnv, settings: EvaluationSettings, max_restarts: int, task: int | None
    ) -> None:
        self._player, self._envs, self._settings = Player(trained, settings.seed), envs, settings
        self._task = None if task is None else np.full(envs.num_envs, task, np.int32)
        self._max_restarts, self._restarts = max_restarts, 0
        self._warned_of: set[str] = set()

    def play(self, watch: Callable[[], object] = lambda: None) -> Evaluation:
        """Plays in waves, one game in each env. Taking the first games to finish instead would favour short ones.

        `watch` is called at each moment of the first game.
        """
        settings, games = self._settings, list[_Game]()
        while missing := settings.episodes - len(games):
            games += self._play_wave(missing, watch if not games else lambda: None)[:missing]
        capped = sum(game.is_capped for game in games)
        if capped:
            _log.warning(
                f"{capped} of {settings.episodes} episodes were stopped at the cap of max_steps={settings.max_steps:,}."
            )
        info = {key: [game.info[key] for game in games if key in game.info] for key in settings.info_keys}
        return Evaluation([game.score for game in games], [game.length for game in games], capped, info)

    def _play_wave(self, wanted: int, watch: Callable[[], object]) -> list[_Game]:
        """One game in each of the first `wanted` envs, or for every player who appears."""
        envs, player, max_steps = self._envs, self._player, self._settings.max_steps
        playing = (np.arange(envs.num_envs) < wanted) | envs.are_players
        scores, lengths = np.zeros(envs.num_envs), np.zeros(envs.num_envs, int)
        infos: list[dict[str, float]] = [{} for _ in range(envs.num_envs)]
        player.reset()
        step = envs.reset()
        watch()
        while (playing & (lengths < max_steps)).any():
            had_ended = step.terminated | step.truncated
            player.reset(step.first)
            step = envs.step(player.act(step._replace(task=self._task), self._settings.greedy))
            counted = playing & ~step.first & (lengths < max_steps)
            scores += step.reward * counted
            lengths += counted
            self._read_events(counted, infos)
            if counted[0]:
                watch()
            for row in np.flatnonzero(playing & step.first & ~had_ended):  # Its env was restarted.
                scores[row], lengths[row], infos[row] = 0, 0, {}
            playing &= ~(step.game_over & counted)
            if envs.are_players:
                playing &= (lengths > 0) | ~_in_a_finished_game(
                    playing & (lengths < max_steps), lengths > 0, envs.width
                )
        rows = np.flatnonzero(lengths).tolist()
        return [_Game(float(scores[row]), int(lengths[row]), bool(playing[row]), infos[row]) for row in rows]

    def _read_events(self, counted: np.ndarray, infos: list[dict[str, float]]) -> None:
        events = self._envs.take_events()
        for text in set(events.warnings) - self._warned_of:
            self._warned_of.add(text)
            _log.warning(text)
        for fault in events.faults:
            self._restarts += 1
            if self._restarts > self._max_restarts:
                raise OribiError(f"Envs have failed more than max_restarts={self._max_restarts} times. {fault}")
            _log.warning(f"An env of the evaluation was restarted, and its game begins again: {fault}")
        for key, values in events.info.items():
            for row, value in zip(events.info_rows[key], values, strict=True):
                if counted[row]:
                    infos[row][key] = value


def _in_a_finished_game(playing: np.ndarray, has_begun: np.ndarray, players: int) -> np.ndarray:
    """For each row, whether all who had begun in its game are done. A player who has not joined by then never will."""
    playing, has_begun = playing.reshape(-1, players), has_begun.reshape(-1, players)
    return np.repeat(has_begun.any(1) & ~(playing & has_begun).any(1), players)
