"""The envs on which a policy is evaluated."""

import contextlib
import dataclasses
import logging
import math

from oribi.envs.batched import BatchedEnv, EnvOptions
from oribi.envs.source import EnvSource, env_seeds
from oribi.errors import OribiError
from oribi.experiments.evaluation.games import Episode, Evaluation, Match, summarize
from oribi.experiments.evaluation.settings import EvaluationSettings
from oribi.experiments.evaluation.video import filming
from oribi.runtime.keys import Stream
from oribi.runtime.serving.player import TrainedModel
from oribi.specs import Spec
from oribi.trees import leaves

_log = logging.getLogger("oribi")


class Arena:
    """The envs of an evaluation, which stay open until `close`. Their indices count on from `first_index`.

    `workers` is the count for all tasks together. With `isolated`, a task has at most so many Python envs at once, each
    in a process of its own.
    """

    def __init__(
        self,
        source: EnvSource,
        settings: EvaluationSettings,
        options: EnvOptions,
        workers: int,
        first_index: int,
        isolated: int | None,
    ) -> None:
        self.tasks = source.tasks or {source.name: source}
        # The keys of `info` that are known not to be misspelt. Many envs give is_success only when it is true.
        self.known_keys = {"is_success"}
        self._settings, self._first_index, self._isolated = settings, first_index, isolated
        self._options = dataclasses.replace(options, info_keys=settings.info_keys, from_any_thread=False)
        self._workers = max(1, workers // len(self.tasks)) if workers else 0
        self._open: dict[str, BatchedEnv] = {}
        self.own_specs: dict[str, Spec] = {}  # the spaces of each task that has been opened, as its env declares them
        if settings.video and source.tasks:
            raise OribiError(f"A video shows one task, but there are {len(self.tasks)}. Evaluate on one to film it.")

    def play(self, trained: TrainedModel, *entropy: int) -> Evaluation:
        """Evaluates on every task. Envs that are opened for this take their seeds from `entropy` too."""
        settings = self._settings
        if "max_steps" not in settings.model_fields_set:  # The cap is only for envs that never end.
            settings = settings.replace(max_steps=max(settings.max_steps, 2 * trained.longest_episode))
        by_task = {name: self._play_task(name, trained, settings, entropy) for name in self.tasks}
        self.known_keys |= {key for episodes in by_task.values() for episode in episodes for key in episode.info}
        evaluation = summarize(by_task, settings.info_keys, self.known_keys)
        if evaluation.capped:
            _log.warning(
                f"{evaluation.capped} of {len(evaluation.returns)} episodes were stopped at the cap of "
                f"max_steps={settings.max_steps:,}."
            )
        return evaluation

    def envs(self, name: str, spec: Spec, *entropy: int) -> BatchedEnv:
        """The envs of a task, for a policy with that spec. A mask that the policy never saw is passed on to it too."""
        if name not in self._open:
            envs = self._open[name] = self._open_task(name, entropy)
            if differences := spec.differences(envs.spec) or _actions_out_of_reach(spec, envs.spec):
                raise OribiError(f"The policy was trained for other spaces than {name}'s: {'; '.join(differences)}.")
            mask_source = spec.mask_source or envs.spec.mask_source
            self.own_specs[name] = envs.spec
            envs.conform_to(dataclasses.replace(spec, tasks=(), mask_source=mask_source))
        return self._open[name]

    def task_index(self, name: str, trained: TrainedModel) -> int | None:
        """The index that a policy of several tasks is told on one of these."""
        if not trained.model.spec.tasks:
            return None
        position: int | None = trained.env.position_of(self.tasks[name])
        if position is None and trained.serving.action_reads("task", self._settings.greedy):
            raise OribiError(
                f"The policy acts by its task, and was not trained on {name}. Name tasks of training as they were "
                f"named then: {', '.join(trained.model.spec.tasks)}."
            )
        return position or 0

    def close(self) -> None:
        """Closes all envs. Another `play` would open new ones."""
        with contextlib.ExitStack() as closing:
            while self._open:
                closing.callback(self._open.popitem()[1].close)

    def _play_task(
        self, name: str, trained: TrainedModel, settings: EvaluationSettings, entropy: tuple[int, ...]
    ) -> list[Episode]:
        match = Match(trained, settings, self._options.max_restarts, self.task_index(name, trained))
        envs = self.envs(name, trained.model.spec, *entropy)
        if settings.video:
            with filming(envs, settings.video, settings.video_frames, settings.video_fps) as film:
                match.play_wave(envs, film.shoot)
        while len(match.episodes) < settings.episodes:
            match.play_wave(envs)
        return match.episodes

    def _open_task(self, name: str, entropy: tuple[int, ...]) -> BatchedEnv:
        """As many envs as play the episodes in the fewest waves of equal size, with seeds that training never uses."""
        source, settings = self.tasks[name], self._settings
        most, workers = source.most_evaluation_envs, self._workers
        if self._isolated and source.backend == "gymnasium":
            workers = workers and self._isolated
            most = min(most, source.width * (1 if settings.video else self._isolated))  # A video needs this process.
        waves = math.ceil(settings.episodes / most)
        count = math.ceil(settings.episodes / waves / source.width) * source.width
        own_seeds = env_seeds(range(count), settings.seed, Stream.EVALUATION, *entropy).values()
        seeds = dict(enumerate(own_seeds, self._first_index + list(self.tasks).index(name) * count))
        return (source.open_to_film if settings.video else source.open)(seeds, workers, self._options)


def isolated_envs(objects: int, workers: int, tasks: int) -> int | None:
    """How many envs each task had in training if no two shared a process, as some simulators require, or else None."""
    return max(1, objects // tasks) if objects <= max(workers, 1) else None


def _actions_out_of_reach(spec: Spec, own: Spec) -> list[str]:
    """A line for each part of the action in which clipping would turn all of the policy's values into one."""
    return [
        f"an action was {trained} and is now {leaf}"
        for trained, leaf in zip(leaves(spec.action), leaves(own.action), strict=True)
        if (((leaf.low >= trained.high) | (leaf.high <= trained.low)) & (leaf.low < leaf.high)).any()
    ]
