"""Unbiased, capped evaluation on raw whole-game returns."""

import dataclasses
import logging
import math
from collections.abc import Callable

import numpy as np

from oribi.envs.batched import BatchedEnv
from oribi.envs.source import EnvSource, env_seeds
from oribi.envs.spaces.actions import clip_to_space
from oribi.experiments.evaluation.settings import EvaluationSettings
from oribi.runtime.keys import Stream
from oribi.runtime.serving.player import Player, TrainedModel
from oribi.trees import map_tree

_log = logging.getLogger("oribi")


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns.

    Attributes:
        returns: the raw score of each game.
        lengths: the steps of each game.
        capped: how many games were stopped at `max_steps`.
    """

    returns: list[float]
    lengths: list[int]
    capped: int

    @property
    def mean(self) -> float:
        """The mean of the returns."""
        return float(np.mean(self.returns))


def evaluation_seeds(source: EnvSource, episodes: int, seed: int, *entropy: int) -> dict[int, int]:
    """Seeds for as many envs as play those games in the fewest waves of equal size. Training never uses them."""
    waves = math.ceil(episodes / source.most_evaluation_envs)
    return env_seeds(range(math.ceil(episodes / waves)), seed, Stream.EVALUATION, *entropy)


def play(
    trained: TrainedModel,
    envs: BatchedEnv,
    settings: EvaluationSettings,
    watch: Callable[[], object] = lambda: None,
) -> Evaluation:
    """Plays in waves, one game in each env. Taking the first games to finish instead would favour short ones.

    `watch` is called at each moment of the first game.
    """
    player = Player(trained, settings.seed)
    returns: list[float] = []
    lengths: list[int] = []
    capped = 0
    while len(returns) < settings.episodes:
        games = min(envs.num_envs, settings.episodes - len(returns))
        wave = _play_wave(player, envs, games, settings, watch if not returns else lambda: None)
        returns += wave.returns
        lengths += wave.lengths
        capped += wave.capped
    if capped:
        _log.warning(
            f"{capped} of {settings.episodes} episodes were stopped at the cap of max_steps={settings.max_steps:,}."
        )
    return Evaluation(returns, lengths, capped)


def _play_wave(
    player: Player,
    envs: BatchedEnv,
    games: int,
    settings: EvaluationSettings,
    watch: Callable[[], object],
) -> Evaluation:
    """One game in each of the first `games` envs."""
    playing = np.arange(envs.num_envs) < games
    scores, lengths = np.zeros(envs.num_envs), np.zeros(envs.num_envs, int)
    player.reset()
    step = envs.reset()
    watch()
    while (playing & (lengths < settings.max_steps)).any():
        had_ended = step.terminated | step.truncated
        player.reset(step.first)
        # This env's bounds may be narrower than those that the policy was trained with.
        step = envs.step(map_tree(clip_to_space, envs.spec.action, player.act(step, settings.greedy)))
        counted = playing & ~step.first & (lengths < settings.max_steps)
        scores += step.reward * counted
        lengths += counted
        if counted[0]:
            watch()
        restarted = playing & step.first & ~had_ended
        scores[restarted] = lengths[restarted] = 0
        playing &= ~(step.game_over & counted)
    return Evaluation(scores[:games].tolist(), lengths[:games].tolist(), int(playing.sum()))
