"""What a user says about an evaluation.

Evaluation episodes, and their raw returns.

The envs on which a policy is evaluated.

The public way to evaluate a policy.

The listener that evaluates during training.

Evaluating stored runs on the envs that they name.
"""

import contextlib
import dataclasses
import logging
import math
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Unpack

import numpy as np
import pydantic

from oribi.agents import Agent
from oribi.envs.batched import BatchedEnv, EnvOptions, EnvSource, env_seeds
from oribi.errors import OribiError
from oribi.experiments.config import Backend, EvaluationKeywords, RunSettings
from oribi.experiments.signals import Interrupted, StopSignals
from oribi.experiments.storage.loading import Which, open_policy
from oribi.experiments.storage.run_folder import RunFolder
from oribi.experiments.storage.training_env import StoredEnv, TrainingEnv
from oribi.experiments.storage.trust import Trust
from oribi.experiments.video import filming
from oribi.runtime.actors import env_options
from oribi.runtime.component import Stream
from oribi.runtime.devices import Layout
from oribi.runtime.hosts import Hosts
from oribi.runtime.loop import Components, Listener, Report
from oribi.runtime.machine import usable_cores
from oribi.runtime.policy import Policy, trained_model_of
from oribi.runtime.serving import Player, TrainedModel
from oribi.runtime.settings import MOST_THREADS
from oribi.settings import Count, Positive, PositiveCount, Settings
from oribi.specs import Spec
from oribi.types import leaves


class EvaluationSettings(Settings):
    """The keywords of `evaluate`, and the flags of `oribi eval`."""

    episodes: PositiveCount = 20
    """Episodes to play, on each task. With several players, it is rounded up to whole games."""
    greedy: bool = False
    """Take the most likely action instead of sampling."""
    seed: Count = 0
    """Seed of the envs and of sampling."""
    max_steps: PositiveCount = 30_000  # just above Atari's own limit of 27,000
    """Steps after which an episode is stopped. The default rises to twice the longest recent episode of training."""
    env_kwargs: dict[str, Any] | None = None
    """Arguments for the env. On the env of training they add to those of training, and an empty dict removes those."""
    wrappers: tuple[Callable[..., Any] | str, ...] | None = None
    """Wrappers for the env. By default, as in training."""
    workers: Annotated[Count, pydantic.Field(le=MOST_THREADS)] | None = None
    """Processes for Python envs, or threads for envpool. By default, only the env of training gets processes."""
    info_keys: tuple[str, ...] = ()
    """Keys of the env's info whose last value in each episode is kept, such as is_success. It is 0 where none came."""
    backend: Backend | None = None
    """Who runs an id. By default, as in training."""
    atari_protocol: str | None = None
    """By default, as in training."""
    video: Path | None = None
    """Film the first episode to this .gif or .mp4 file."""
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


_LIMITS = ("num_envs", "workers", "max_restarts", "env_timeout", "evaluate_every", "evaluation_episodes")


def evaluate(policy: Policy, env: Any, episodes: int = 20, **settings: Unpack[EvaluationKeywords]) -> Evaluation:
    """Plays whole episodes. It leaves the policy's own memory as it is.

    Args:
        policy: from `run.policy`, `trainer.policy` or `oribi.load`.
        env: named as for `train`. Its spaces must be those of training, apart from the bounds of a Box. It gets the
            wrappers of training and, if it is the env of training, the `env_kwargs` too.
        episodes: the number of episodes, on each task.
        **settings: such as `greedy`, `seed`, `info_keys` and `video`. docs/settings.md explains each.

    Returns:
        Each episode's raw return and length.
    """
    if not isinstance(policy, Policy):
        raise OribiError(f"evaluate needs a policy, such as run.policy or oribi.load(folder), but got {policy!r}.")
    options = EvaluationSettings(episodes=episodes, **settings)  # type: ignore[arg-type]
    return evaluate_model(trained_model_of(policy), env, options)


def evaluate_model(trained: TrainedModel, env: Any, options: EvaluationSettings) -> Evaluation:
    """`evaluate`, with settings that are validated already."""
    source, is_own_env = trained.env.source_for(
        env, options.env_kwargs, options.wrappers, options.backend, options.atari_protocol
    )
    with contextlib.closing(make_arena(trained, source, is_own_env, options)) as arena:
        evaluation = arena.play(trained)
    for key, values in evaluation.info.items():
        if not values:
            _log.warning(f"info_keys names {key!r}, but no step's info had that key.")
    return evaluation


def make_arena(trained: TrainedModel, source: EnvSource, is_own_env: bool, options: EvaluationSettings) -> Arena:
    """The envs for a model to play on, which run as those of training did. They open when they are first used."""
    training: TrainingEnv = trained.env
    source = source.for_policy(trained.model.spec)
    run = RunSettings(**{name: value for name, value in training.record.run.items() if name in _LIMITS})
    record, workers = training.record, options.workers
    hosts, cores = (record.hardware.hosts, record.hardware.cores) if record.hardware else (1, 0)
    objects, tasks = run.num_envs // hosts // record.env.width, len(trained.model.spec.tasks) or 1
    isolated = isolated_envs(objects, cores if run.workers is None else run.workers, tasks)
    if workers is None:  # What has run in a worker once is known to be fit for it.
        is_unchanged = not options.env_kwargs and options.wrappers is None
        needs_workers = is_own_env and run.workers != 0 and (is_unchanged or isolated)
        workers = (source.default_workers if needs_workers else source.evaluation_workers)(usable_cores())
    elif isolated and workers:
        isolated = max(1, workers // (len(source.tasks) or 1))
    if isolated and not workers:  # In this process, only one env at a time is alone.
        isolated = None if run.workers is None and objects > 1 else 1  # Mere spare cores do not call for that.
    limits = EnvOptions(restart=run.max_restarts > 0, max_restarts=run.max_restarts, timeout=run.env_timeout)
    first_index = 0
    if training.may_be_running(float(trained.hparams.progress)):  # An index may stand for a port or a file.
        evaluating = run.evaluation_episodes * tasks if run.evaluate_every else 0
        first_index = run.num_envs + evaluating
    return Arena(source, options, limits, workers, first_index, isolated)


class Evaluator(Listener):
    """Adds to a report every `evaluate_every` steps and at the end. Only rank 0 plays, on envs that it keeps."""

    every: int

    def __init__(
        self,
        source: EnvSource,
        trained_model: Callable[[], TrainedModel],
        components: Components,
        layout: Layout,
        settings: RunSettings,
        signals: StopSignals,
    ) -> None:
        self.every = settings.evaluate_every or settings.steps
        self._trained_model, self._signals = trained_model, signals
        self._leads, self._total_steps, self._last_step = layout.hosts.leads, settings.steps, components.progress.steps
        evaluation = EvaluationSettings(
            episodes=settings.evaluation_episodes, seed=settings.seed, info_keys=settings.info_keys
        )
        isolated = isolated_envs(layout.num_envs // source.width, layout.workers, len(source.tasks) or 1)
        self._arena = Arena(source, evaluation, env_options(settings), layout.workers, settings.num_envs, isolated)

    def on_report(self, report: Report, hosts: Hosts) -> None:
        step, previous, self._last_step = report["step"], self._last_step, report["step"]
        self._arena.known_keys |= {name.removeprefix("info/") for name in report if name.startswith("info/")}
        due = step // self.every > previous // self.every or step == self._total_steps
        if not (due and self._leads):
            return
        try:
            with self._signals.interruptible():
                report |= _metrics(self._arena.play(self._trained_model(), step))
        except Interrupted:
            pass  # The next round sees the signal too, and saves.
        except OribiError as error:
            self._arena.close()
            _log.warning(f"The evaluation at step {step:,} failed, and training goes on. {error}")

    def close(self) -> None:
        self._arena.close()


def _metrics(evaluation: Evaluation, suffix: str = "") -> dict[str, float]:
    metrics = {f"evaluation_return{suffix}": evaluation.mean}
    if evaluation.capped:
        metrics[f"evaluation_capped{suffix}"] = evaluation.capped
    metrics |= {f"evaluation_info/{key}{suffix}": mean for key, mean in info_means(evaluation).items()}
    for task, own in evaluation.tasks.items():
        metrics |= _metrics(own, f"/{task}")
    return metrics


_NAME_THE_ENV = "Name it with --env module:Class, or call oribi.evaluate from Python."


def evaluate_run(
    folder: RunFolder,
    env: str | None,
    which: Which,
    settings: dict[str, Any],
    untrusted: Path,
    agent: type[Agent] | None = None,
) -> tuple[str, int, Evaluation]:
    """The env's name, the checkpoint's step and the result. Without `env` it is the run's own, if that is trusted."""
    env = env or trusted_env(folder, untrusted)
    policy, step = open_policy(folder, which, untrusted, agent=agent)
    return env, step, evaluate_model(trained_model_of(policy), env, EvaluationSettings(**settings))


def trusted_env(folder: RunFolder, untrusted: Path, remedy: str = _NAME_THE_ENV) -> str:
    """The name of a stored run's env, if that very env may be made from it. No code is imported from `untrusted`."""
    record = folder.read()
    try:
        StoredEnv(record, Trust.for_run(record, untrusted)).check_name()
    except OribiError as error:
        raise OribiError(f"The run's env {record.env.name} is not made from its record: {error}. {remedy}") from None
    return record.env.name
