"""The envs on which a policy is evaluated."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

from oribi.envs.batched import BatchedEnv, EnvOptions
from oribi.envs.source import EnvSource, env_seeds
from oribi.errors import OribiError
from oribi.experiments.evaluation.games import Evaluation, Match, join_tasks
from oribi.experiments.evaluation.settings import EvaluationSettings
from oribi.experiments.evaluation.video import filming
from oribi.runtime.keys import Stream
from oribi.runtime.serving.player import TrainedModel
from oribi.specs import Spec


class Arena:
    """Each task has envs of its own, whose indices count on from `first_index`. They stay open until `close`."""

    def __init__(
        self, source: EnvSource, settings: EvaluationSettings, options: EnvOptions, workers: int, first_index: int
    ) -> None:
        self._tasks = source.tasks or {source.name: source}
        self._settings, self._first_index = settings, first_index
        self._options = dataclasses.replace(options, info_keys=settings.info_keys, from_any_thread=False)
        self._workers = max(1, workers // len(self._tasks)) if workers else 0
        self._open: dict[str, BatchedEnv] = {}
        self._closing = contextlib.ExitStack()
        if settings.video and source.tasks:
            raise OribiError(f"A video shows one task, but there are {len(self._tasks)}. Evaluate on one to film it.")

    def play(self, trained: TrainedModel, *entropy: int, max_steps: int | None = None) -> Evaluation:
        """The games of every task. Envs that are opened for this take their seeds from `entropy` too."""
        settings = self._settings if max_steps is None else self._settings.replace(max_steps=max_steps)
        spec, by_task = trained.model.spec, {}
        for name, envs in self.envs(spec, *entropy):
            match = Match(trained, envs, settings, self._options.max_restarts, _index_of_task(name, spec))
            if not settings.video:
                by_task[name] = match.play()
                continue
            with filming(envs, settings.video, settings.video_frames, settings.video_fps) as film:
                by_task[name] = match.play(watch=film.shoot)
        return join_tasks(by_task)

    def envs(self, spec: Spec, *entropy: int) -> Iterator[tuple[str, BatchedEnv]]:
        """Each task's name and envs, for a policy with that spec."""
        for position, name in enumerate(self._tasks):
            if name not in self._open:
                self._open[name] = self._open_task(name, position, spec, entropy)
            yield name, self._open[name]

    def close(self) -> None:
        """Closes all envs. Another `play` would open new ones."""
        self._open.clear()
        self._closing.close()

    def _open_task(self, name: str, position: int, spec: Spec, entropy: tuple[int, ...]) -> BatchedEnv:
        """As many envs as play the games in the fewest waves of equal size, with seeds that training never uses."""
        source, settings = self._tasks[name], self._settings
        waves = math.ceil(settings.episodes / source.most_evaluation_envs)
        count = math.ceil(settings.episodes / waves / source.width) * source.width
        own_seeds = env_seeds(range(count), settings.seed, Stream.EVALUATION, *entropy).values()
        seeds = dict(enumerate(own_seeds, self._first_index + position * count))
        opener = source.open_to_film if settings.video else source.open
        envs = self._closing.enter_context(contextlib.closing(opener(seeds, self._workers, self._options)))
        if differences := spec.differences(envs.spec):
            raise OribiError(f"The policy was trained for other spaces than {source.name}'s: {'; '.join(differences)}.")
        envs.conform_to(dataclasses.replace(spec, tasks=()))
        return envs


def _index_of_task(name: str, spec: Spec) -> int | None:
    """What a policy of several tasks is told. One that it has not met counts as its first."""
    if not spec.tasks:
        return None
    return spec.tasks.index(name) if name in spec.tasks else 0
