"""Unbiased, capped evaluation on raw whole-game returns."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic

from oribi.envs.batched import BatchedEnv
from oribi.envs.lookup import find_env
from oribi.envs.source import env_seeds
from oribi.envs.spaces.actions import clip_to_space
from oribi.errors import OribiError
from oribi.experiments.evaluation.video import filming
from oribi.runtime.acting.policy import Policy
from oribi.runtime.placement import usable_cores
from oribi.settings import Count, Positive, PositiveCount, Settings
from oribi.trees import map_tree

MAX_STEPS = 30_000  # just above Atari's own limit of 27,000
_STREAM = 4  # apart from every stream of training
_MOST_ENVS = {"envpool": 50, "gymnasium": 10}
_log = logging.getLogger("oribi")


@dataclasses.dataclass(frozen=True)
class Evaluation:
    returns: list[float]
    lengths: list[int]
    capped: int  # how many episodes were stopped at max_steps

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))


class EvaluationSettings(Settings):
    episodes: PositiveCount = 20
    """Games to play."""
    greedy: bool = False
    """Take the most likely action instead of sampling."""
    seed: Count = 0
    """Seed of the envs and of sampling."""
    max_steps: PositiveCount = MAX_STEPS
    """Steps after which a game is stopped."""
    env_kwargs: dict[str, Any] | None = None
    """Arguments for the env."""
    backend: Literal["auto", "envpool", "gymnasium"] | None = None
    """Who runs an id. By default, as in training."""
    atari_protocol: str | None = None
    """By default, as in training."""
    video: Path | None = None
    """Film the first game to this .gif or .mp4 file."""
    video_frames: PositiveCount = 3_000
    """Frames after which the video stops. A GIF's frames are all held in memory."""
    video_fps: Positive | None = None
    """Frames a second. By default, the env's own rate."""

    @pydantic.field_validator("video")
    @classmethod
    def _known_format(cls, path: Path | None) -> Path | None:
        if path and (path.suffix.lower() not in (".gif", ".mp4") or path.expanduser().is_dir()):
            raise ValueError("it should name a file that ends in .gif or .mp4")
        return path

    @classmethod
    def _title(cls) -> str:
        return "Evaluation"


def evaluate(policy: Policy, env: Any, episodes: int = 20, **settings: Any) -> Evaluation:
    """Plays whole games. docs/settings.md lists the settings, such as greedy, seed, env_kwargs and video."""
    if not isinstance(policy, Policy):
        raise OribiError(f"evaluate needs a policy, such as run.policy or oribi.load(folder), but got {policy!r}.")
    options = EvaluationSettings(episodes=episodes, **settings)
    trained = policy._env
    backend = options.backend or (trained["backend"] if env == trained["name"] else "auto")
    source = find_env(env, options.env_kwargs or {}, backend, options.atari_protocol)
    if source.backend == trained["backend"] and source.atari_protocol and not options.atari_protocol:
        source = dataclasses.replace(source, atari_protocol=trained["atari_protocol"] or source.atari_protocol)
    workers = source.default_workers(usable_cores()) if source.backend == "envpool" else 0
    seeds = evaluation_seeds(options.episodes, source.backend, options.seed)
    with contextlib.closing(
        source.open_to_film(seeds, workers) if options.video else source.open(seeds, workers)
    ) as envs:
        if differences := policy._spec.differences(envs.spec):
            raise OribiError(f"The policy was trained for other spaces than {source.name}'s: {'; '.join(differences)}.")
        if not options.video:
            return play(policy, envs, options)
        with filming(envs, options.video, options.video_frames, options.video_fps) as film:
            return play(policy, envs, options, watch=film.shoot)


def evaluation_seeds(episodes: int, backend: str, *stream: int) -> dict[int, int]:
    waves = math.ceil(episodes / _MOST_ENVS[backend])
    return env_seeds(range(math.ceil(episodes / waves)), stream[0], _STREAM, *stream[1:])


def play(
    policy: Policy,
    envs: BatchedEnv,
    options: EvaluationSettings,
    give_up: Callable[[], Any] = bool,
    watch: Callable[[], Any] = bool,
) -> Evaluation:
    """Plays in waves, one game in each env. Taking the first games to finish instead would favour short ones.

    `watch` is called at each moment of the first game.
    """
    player = Policy(policy._model, policy.params, policy._env, options.seed)
    returns: list[float] = []
    lengths: list[int] = []
    capped = 0
    while len(returns) < options.episodes:
        wanted = np.arange(envs.num_envs) < options.episodes - len(returns)
        playing, scores, counts = wanted.copy(), np.zeros(envs.num_envs), np.zeros(envs.num_envs, int)
        player.reset()
        step = envs.reset()
        if not returns:
            watch()
        while (playing & (counts < options.max_steps)).any():
            if give_up():
                raise InterruptedError
            ended = step.terminated | step.truncated
            player.reset(step.first)
            mask = step.action_mask if policy._spec.mask_source else None
            actions = player._act(step._replace(action_mask=mask), options.greedy)
            step = envs.step(map_tree(clip_to_space, envs.spec.action, actions))
            counted = playing & ~step.first & (counts < options.max_steps)
            scores, counts = scores + step.reward * counted, counts + counted
            if counted[0] and not returns:
                watch()
            restarted = playing & step.first & ~ended
            scores[restarted] = counts[restarted] = 0
            playing &= ~(step.game_over & counted)
        returns += scores[wanted].tolist()
        lengths += counts[wanted].tolist()
        capped += int(playing.sum())
    if capped:
        _log.warning(
            f"{capped} of {options.episodes} episodes were stopped at the cap of max_steps={options.max_steps:,}."
        )
    return Evaluation(returns, lengths, capped)
