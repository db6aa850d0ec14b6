"""Evaluation: running a policy for whole episodes, and keeping their raw returns.

`evaluate` does so on request, and `Evaluator` at intervals during training. Both go through `EvaluationEnvs`, which
opens the envs, and `EvaluationRollout`, which steps them. Videos and the check of an export use that rollout too.
"""

import contextlib
import dataclasses
import logging
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypedDict, Unpack

import numpy as np
import pydantic

from oribi.envs.batched import BatchedEnv, EnvOptions, EnvSource, env_seeds
from oribi.errors import OribiError, RunFailed
from oribi.experiments.config import AtariProtocol, Backend, PathLike, RunSettings
from oribi.experiments.signals import Interrupted, StopSignals
from oribi.experiments.storage.training_env import TrainingEnv
from oribi.experiments.video import video_writer
from oribi.runtime.act import Behaviour
from oribi.runtime.actors import env_options
from oribi.runtime.component import Stream
from oribi.runtime.devices import Layout
from oribi.runtime.episodes import ALWAYS_AN_OUTCOME, EnvMonitor
from oribi.runtime.hosts import Hosts
from oribi.runtime.loop import TrainingLoop
from oribi.runtime.machine import usable_cores
from oribi.runtime.policy import Policy, available_space, trained_model_of
from oribi.runtime.reporter import Listener, Report
from oribi.runtime.serving import PolicyActor, TrainedModel
from oribi.runtime.settings import MOST_THREADS
from oribi.settings import Count, Positive, PositiveCount, Settings
from oribi.specs import Spec
from oribi.types import TimeStep, leaves

if TYPE_CHECKING:
    from oribi.runtime.games.league import Opponent

GAME_RESULTS = "won", "drawn", "lost"  # the entries of `Evaluation.info` that a seated game has by default
_SETTINGS_FROM_TRAINING = (
    "num_envs",
    "workers",
    "max_restarts",
    "env_timeout",
    "evaluate_every",
    "evaluation_episodes",
)
_log = logging.getLogger("oribi")


class EvaluationSettings(Settings):
    """The keywords of `evaluate`, and the flags of `oribi eval`."""

    episodes: PositiveCount = 20
    """Episodes on each task. With several players, every player's episode counts, so there may be more."""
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
    """The library that makes an env from its id. By default, as in training."""
    atari_protocol: str | None = None
    """The protocol of an Atari game. By default, as in training."""
    action_repeat: PositiveCount | None = None
    """Steps of the env for each action. By default, as in training."""
    opponents: tuple[str | Path | Policy, ...] = ()
    """Who plays the other seats of a game, in turn: random, self, a run's folder or a policy. By default, random."""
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


class EvaluationKeywords(TypedDict, total=False):
    """The fields of `EvaluationSettings` as keywords of `evaluate`, for type checkers and editors."""

    greedy: bool
    seed: int
    max_steps: float
    env_kwargs: dict[str, Any] | None
    wrappers: Sequence[Callable[..., Any] | str] | None
    workers: int | None
    info_keys: Sequence[str]
    backend: Backend | None
    atari_protocol: AtariProtocol | None
    action_repeat: int | None
    opponents: Sequence[PathLike | Policy]
    video: PathLike | None
    video_frames: int
    video_fps: float | None


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The episodes of an evaluation, which `evaluate` returns.

    Attributes:
        returns: the raw return of each episode. In an env with several players, each player has an episode and all of
            them count, so there may be more than were asked for.
        lengths: the steps of each episode.
        capped: how many episodes were stopped at `max_steps`.
        info: for each of `info_keys`, its last value in each episode, or 0 in one that gave none. A key that no episode
            gave has no values, unless it is "is_success".
        tasks: on several tasks, the evaluation of each by its name. The other attributes then hold all their episodes.
        opponents: in a game with turns or opponents, the names of those who played the other seats.
    """

    returns: list[float]
    lengths: list[int]
    capped: int
    info: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    tasks: dict[str, "Evaluation"] = dataclasses.field(default_factory=dict)
    opponents: list[str] = dataclasses.field(default_factory=list)

    @property
    def mean(self) -> float:
        """The mean of the returns or, on several tasks, of the tasks' means."""
        return float(np.mean([task.mean for task in self.tasks.values()] or self.returns))


def info_means(evaluation: Evaluation) -> dict[str, float]:
    """The mean of each key of `info` that has values. Several tasks count alike."""
    parts = list(evaluation.tasks.values()) or [evaluation]
    keys = [key for key, values in evaluation.info.items() if values]
    return {key: statistics.fmean(statistics.fmean(part.info[key]) for part in parts) for key in keys}


def evaluate(policy: Policy, env: Any, episodes: int = 20, **settings: Unpack[EvaluationKeywords]) -> Evaluation:
    """Runs a policy for whole episodes. The policy's own recurrent state is left as it is.

    Args:
        policy: from `run.policy`, `trainer.policy` or `oribi.load`.
        env: named as for `train`. Its spaces must be those of training, apart from the bounds of a Box and the
            entries that the policy does not read. It gets the wrappers of training and, if it is the env of training,
            the `env_kwargs` too.
        episodes: the number of episodes, on each task.
        **settings: such as `greedy`, `seed`, `info_keys` and `video`. docs/reference/settings.md explains each.

    Returns:
        Each episode's raw return and length.
    """
    if not isinstance(policy, Policy):
        raise OribiError(f"evaluate needs a policy, such as run.policy or oribi.load(folder), but got {policy!r}.")
    options = EvaluationSettings(episodes=episodes, **settings)  # type: ignore[arg-type]
    trained = trained_model_of(policy)
    source, is_own_env = trained.env.source_for(
        env, options.env_kwargs, options.wrappers, options.backend, options.atari_protocol, options.action_repeat
    )
    with contextlib.closing(envs_as_in_training(trained, source, is_own_env, options)) as envs:
        evaluation = envs.evaluate(trained)
    for key, values in evaluation.info.items():
        if not values:
            _log.warning(f"info_keys names {key!r}, but no step's info had that key.")
    return evaluation


class Evaluator(Listener):
    """Evaluates every `evaluate_every` steps and at the end, and adds the result to the metrics.

    Only rank 0 evaluates. It keeps its envs open from one evaluation to the next.
    """

    every: int

    def __init__(
        self,
        source: EnvSource,
        trained_model: Callable[[], TrainedModel],
        loop: TrainingLoop,
        layout: Layout,
        settings: RunSettings,
        signals: StopSignals,
    ) -> None:
        self.every = settings.evaluate_every or settings.steps
        self._trained_model, self._signals = trained_model, signals
        self._leads, self._total_steps, self._last_step = layout.hosts.leads, settings.steps, loop.progress.steps
        own = EvaluationSettings(
            episodes=settings.evaluation_episodes,
            greedy=settings.greedy_evaluation,
            seed=settings.seed,
            info_keys=settings.info_keys,
        )
        isolated = _isolated_envs(layout.num_envs // source.width, layout.workers, len(source.tasks) or 1)
        self._envs = EvaluationEnvs(source, own, env_options(settings), layout.workers, settings.num_envs, isolated)
        if loop.league:
            from oribi.experiments.games import fixed_opponents

            self._envs.opponents = fixed_opponents(loop.league.seating.opponents)

    def on_report(self, metrics: Report, hosts: Hosts) -> None:
        step, previous, self._last_step = metrics["step"], self._last_step, metrics["step"]
        self._envs.known_keys |= {name.removeprefix("info/") for name in metrics if name.startswith("info/")}
        due = step // self.every > previous // self.every or step == self._total_steps
        if not (due and self._leads):
            return
        try:
            with self._signals.interruptible():
                metrics |= _as_metrics(self._envs.evaluate(self._trained_model(), step))
        except Interrupted:
            pass  # The next round sees the signal too, and saves.
        except OribiError as error:
            self._envs.close()
            _log.warning(f"The evaluation at step {step:,} failed, and training goes on. {error}")

    def close(self) -> None:
        self._envs.close()


def _as_metrics(evaluation: Evaluation, suffix: str = "") -> dict[str, float]:
    metrics = {f"evaluation_return{suffix}": evaluation.mean}
    if evaluation.capped:
        metrics[f"evaluation_capped{suffix}"] = evaluation.capped
    metrics |= {f"evaluation_info/{key}{suffix}": mean for key, mean in info_means(evaluation).items()}
    for task, own in evaluation.tasks.items():
        metrics |= _as_metrics(own, f"/{task}")
    return metrics


@dataclasses.dataclass(frozen=True)
class EvaluationRollout:
    """A policy acting in the envs of one task. Iterating resets the envs, and yields their steps `[N]` without end."""

    envs: BatchedEnv
    player: PolicyActor
    task: int | None  # the index that a policy of several tasks is given
    greedy: bool

    def __iter__(self) -> Iterator[TimeStep]:
        task = None if self.task is None else np.full(self.envs.num_envs, self.task, np.int32)
        self.player.reset()
        step = self.envs.reset()
        while True:
            step = step._replace(task=task)
            yield step
            self.player.reset(step.first)
            step = self.envs.step(self.player.act(step, self.greedy))


class _EvaluationEpisode(NamedTuple):
    """One episode of an evaluation, or one full game where Atari's lives end episodes."""

    episode_return: float
    length: int
    is_capped: bool
    info: dict[str, float]  # the last value of each key that it gave


def _first_episodes(
    rollout: EvaluationRollout,
    wanted: int,
    max_steps: int,
    monitor: EnvMonitor,
    add_frame: Callable[[], None] = lambda: None,
) -> list[_EvaluationEpisode]:
    """The first episode of each env, from up to `wanted` envs. Taking the first to finish would favour short ones.

    An env with several players has a row for each. It runs until it resets, and all its players' episodes count.
    `add_frame` is called at each step of the first env's episode.
    """
    envs, steps = rollout.envs, iter(rollout)
    rows, players = envs.num_envs, envs.width if envs.are_players else 1

    def for_any_player(flags: np.ndarray) -> np.ndarray:
        return np.repeat(flags.reshape(-1, players).any(1), players)

    running = np.arange(rows) < math.ceil(wanted / players) * players
    returns, lengths, env_steps = np.zeros(rows), np.zeros(rows, int), np.zeros(rows, int)
    infos: list[dict[str, float]] = [{} for _ in range(rows)]
    finished: list[list[_EvaluationEpisode]] = [[] for _ in range(rows)]
    step = next(steps)
    add_frame()
    while running.any():
        under_way = (lengths > 0) & ~(step.terminated | step.truncated)
        try:
            step = next(steps)
        except OribiError as error:  # As in training, a fault in mid-episode is a failure and not a refusal.
            raise RunFailed(str(error)) from error.__cause__
        counted, was_reset = running & ~step.first, ~for_any_player(~step.first)
        returns += step.reward * counted
        lengths += counted
        env_steps += for_any_player(counted)
        _read_events(envs, monitor, counted, infos)
        if counted[:players].any():
            add_frame()
        for row in np.flatnonzero(running & was_reset & for_any_player(under_way)):  # Its env was restarted.
            returns[row], lengths[row], env_steps[row], infos[row], finished[row] = 0, 0, 0, {}, []
        ended, at_cap = counted & step.game_over, env_steps >= max_steps
        for row in np.flatnonzero(ended | (at_cap & (lengths > 0))):
            finished[row].append(_EvaluationEpisode(float(returns[row]), int(lengths[row]), not ended[row], infos[row]))
            returns[row], lengths[row], infos[row] = 0, 0, {}
        # A player may join as the last one leaves, so with several players only the reset shows that the env is done.
        running &= ~(at_cap | (was_reset & (env_steps > 0) if envs.are_players else ended))

    episodes: list[_EvaluationEpisode] = []
    for first in range(0, rows, players):
        if len(episodes) < wanted:
            episodes += [episode for own in finished[first : first + players] for episode in own]
    return episodes


def _played_games(
    rollout: EvaluationRollout,
    wanted: int,
    max_steps: int,
    monitor: EnvMonitor,
    add_frame: Callable[[], None] = lambda: None,
) -> list[_EvaluationEpisode]:
    """`_first_episodes` for a seated game. Each is played to its end, even one in which the policy gets no turn."""
    try:
        played = rollout.envs.play_out(max_steps, add_frame)  # type: ignore[attr-defined]
    except OribiError as error:
        raise RunFailed(str(error)) from error.__cause__
    _read_events(rollout.envs, monitor, np.zeros(rollout.envs.num_envs, bool), [])
    episodes = []
    for own_return, turns, is_capped, seat, outcome, opponents_return in zip(
        *(x[:wanted].tolist() for x in played), strict=True
    ):
        info = {name: float(outcome == value) for name, value in zip(GAME_RESULTS, (1, 0, -1), strict=True)}
        episodes.append(
            _EvaluationEpisode(own_return, turns, is_capped, info | {"seat": seat, "opponent_return": opponents_return})
        )
    return episodes


def _read_events(envs: BatchedEnv, monitor: EnvMonitor, counted: np.ndarray, infos: list[dict[str, float]]) -> None:
    """Passes the step's warnings and restarts to the monitor, and notes the `info` of the counted rows in `infos`."""
    events = envs.take_events()
    monitor.add(dataclasses.replace(events, faults=[f"In an evaluation: {fault}" for fault in events.faults]))
    for key, values in events.info.items():
        for row, value in zip(events.info_rows[key], values, strict=True):
            if counted[row]:
                infos[row][key] = value


def _summarize(episodes: list[_EvaluationEpisode], info_keys: Iterable[str], known_keys: set[str]) -> Evaluation:
    """The episodes as an `Evaluation`. A key of `info` that is not known to exist gets no values."""
    returns, lengths, capped, infos = map(list, zip(*episodes, strict=True))
    info = {key: [each.get(key, 0.0) for each in infos] if key in known_keys else [] for key in info_keys}
    return Evaluation(returns, lengths, sum(capped), info)


class EvaluationEnvs:
    """The envs of each task of an evaluation. They open when they are first used, and stay open until `close`.

    Their indices count on from `first_index`. `workers` is the count for all tasks together. With `isolated`, a task
    has at most so many Python envs at once, each in a process of its own.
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
        self.declared_specs: dict[str, Spec] = {}  # the spaces of each opened task, before they conform to the policy's
        # The keys of `info` that are known not to be misspelt. Many envs give is_success only when it is true.
        self.known_keys = {ALWAYS_AN_OUTCOME}
        self._settings, self._first_index, self._isolated = settings, first_index, isolated
        self._options = dataclasses.replace(
            options,
            info_keys=settings.info_keys,
            from_any_thread=False,
            render=bool(settings.video),
        )
        self._workers = max(1, workers // len(self.tasks)) if workers else 0
        self._open: dict[str, BatchedEnv] = {}
        self.opponents: Sequence[Opponent] = ()  # for a seated game, in place of those in the settings
        if settings.video and source.tasks:
            raise OribiError(f"A video shows one task, but there are {len(self.tasks)}. Evaluate on one to film it.")

    def evaluate(self, trained: TrainedModel, *entropy: int) -> Evaluation:
        """Evaluates the policy on every task. Envs that are opened for this take their seeds from `entropy` too."""
        max_steps, keys = self._settings.max_steps, self._settings.info_keys
        if "max_steps" not in self._settings.model_fields_set:  # The cap is only for envs that never end.
            max_steps = max(max_steps, 2 * trained.longest_episode)
        by_task = {
            name: self._episodes(self.rollout(name, trained, *entropy, plays_out=True), max_steps)
            for name in self.tasks
        }
        keys = keys or (GAME_RESULTS if self.opponents else ())
        episodes = [episode for own in by_task.values() for episode in own]
        self.known_keys |= {key for episode in episodes for key in episode.info}
        evaluation = _summarize(episodes, keys, self.known_keys)
        evaluation.opponents.extend(opponent.name for opponent in self.opponents)
        if len(by_task) > 1:
            evaluation.tasks.update({name: _summarize(own, keys, self.known_keys) for name, own in by_task.items()})
        if evaluation.capped:
            _log.warning(
                f"{evaluation.capped} of {len(episodes)} episodes were stopped at the cap of max_steps={max_steps:,}."
            )
        return evaluation

    def rollout(self, name: str, trained: TrainedModel, *entropy: int, plays_out: bool = False) -> EvaluationRollout:
        """The policy's rollout on one task. An action mask that the policy never saw is passed on to it too.

        `plays_out` is for a seated game, as in `Table`.
        """
        spec, task = trained.model.spec, self._task_index(name, trained)
        if name not in self._open:
            envs, seeds = self._open_task(name, entropy)
            self._open[name] = envs
            if envs.spec.game:
                envs = self._open[name] = self._at_a_table(envs, seeds, trained, plays_out)
            elif self._settings.opponents:
                raise OribiError(f"opponents are for a game of several players, and {name} is none.")
            spec = dataclasses.replace(spec, observation=available_space(trained.model, envs.spec.observation))
            if differences := spec.differences(envs.spec) or _actions_out_of_reach(spec, envs.spec):
                raise OribiError(f"The policy was trained for other spaces than {name}'s: {'; '.join(differences)}.")
            self.declared_specs[name] = envs.spec
            mask_source = spec.mask_source or envs.spec.mask_source
            envs.conform_to(dataclasses.replace(spec, tasks=(), info={}, mask_source=mask_source))
        if self.opponents:
            self._open[name].behaviour = self._behaviour(trained, self._open[name].num_envs)  # type: ignore[attr-defined]
        return EvaluationRollout(
            self._open[name], PolicyActor(trained, self._settings.seed), task, self._settings.greedy
        )

    def close(self) -> None:
        """Closes all envs. Another evaluation would open new ones."""
        with contextlib.ExitStack() as closing:
            while self._open:
                closing.callback(self._open.popitem()[1].close)

    def _episodes(self, rollout: EvaluationRollout, max_steps: int) -> list[_EvaluationEpisode]:
        """The episodes of one task, in waves of one from each env."""
        settings, monitor = self._settings, EnvMonitor(info_keys=(), max_restarts=self._options.max_restarts)
        episodes, wave = [], _played_games if self.opponents else _first_episodes
        if settings.video:
            with video_writer(rollout.envs, settings.video, settings.video_frames, settings.video_fps) as add_frame:
                episodes += wave(rollout, settings.episodes, max_steps, monitor, add_frame)
        while len(episodes) < settings.episodes:
            episodes += wave(rollout, settings.episodes - len(episodes), max_steps, monitor)
        return episodes

    def _at_a_table(
        self, games: BatchedEnv, seeds: dict[int, int], trained: TrainedModel, plays_out: bool
    ) -> BatchedEnv:
        """Seats the policy as the players that it was trained as, against the evaluation's opponents."""
        from oribi.experiments.games import learners_spec, open_opponents, seat
        from oribi.runtime.games.table import TableEnvs

        if "past" in self._settings.opponents:
            raise OribiError("Only training has past opponents. Name a checkpoint, as in runs/a@50000.")
        assert games.spec.game
        self.opponents = self.opponents or open_opponents(self._settings.opponents or ["random"])
        players = trained.env.record.run.get("players", ())
        self._seating, spec = seat(games.spec.game, players, self.opponents), learners_spec(games.spec.game, players)
        table = self._seating.table(trained.serving.agent, trained.model, self._settings.greedy, plays_out)
        return TableEnvs(games, table, spec, seeds)

    def _behaviour(self, trained: TrainedModel, rows: int) -> Behaviour:
        return Behaviour(trained.params, trained.hparams, np.ones(rows, np.float32), self._seating.params())

    def _task_index(self, name: str, trained: TrainedModel) -> int | None:
        """The index under which a policy of several tasks knows this one."""
        if not trained.model.spec.tasks:
            return None
        position: int | None = trained.env.position_of(self.tasks[name])
        if position is None and trained.serving.acts_by_task(self._settings.greedy):
            raise OribiError(
                f"The policy acts by its task, and was not trained on {name}. Name tasks of training as they were "
                f"named then: {', '.join(trained.model.spec.tasks)}."
            )
        return position or 0

    def _open_task(self, name: str, entropy: tuple[int, ...]) -> tuple[BatchedEnv, dict[int, int]]:
        """Opens as many envs as give the episodes in the fewest equal waves, with seeds that training never uses."""
        source, settings = self.tasks[name], self._settings
        most, workers = source.most_evaluation_envs, self._workers
        if self._isolated and source.backend == "gymnasium":
            workers = workers and self._isolated
            most = min(most, source.width * (1 if settings.video else self._isolated))  # A video needs this process.
        waves = math.ceil(settings.episodes / most)
        count = math.ceil(settings.episodes / waves / source.width) * source.width
        own_seeds = env_seeds(range(count), settings.seed, Stream.EVALUATION, *entropy).values()
        seeds = dict(enumerate(own_seeds, self._first_index + list(self.tasks).index(name) * count))
        return source.open(seeds, workers, self._options), seeds


def envs_as_in_training(
    trained: TrainedModel, source: EnvSource, is_own_env: bool, settings: EvaluationSettings
) -> EvaluationEnvs:
    """Envs for a trained policy, with the workers, the timeout and the limit on restarts that its run had."""
    training: TrainingEnv = trained.env
    source = source.for_policy(trained.model.spec)
    record, workers = training.record, settings.workers
    if settings.opponents or record.run.get("players") or set(map(str, record.run.get("opponents", ()))) - {"self"}:
        source = dataclasses.replace(source, seated=True)
    run = RunSettings(**{name: value for name, value in record.run.items() if name in _SETTINGS_FROM_TRAINING})
    hosts, cores = (record.hardware.hosts, record.hardware.cores) if record.hardware else (1, 0)
    env_objects, tasks = run.num_envs // hosts // record.env.width, len(trained.model.spec.tasks) or 1
    isolated = _isolated_envs(env_objects, cores if run.workers is None else run.workers, tasks)
    if workers is None:  # An env that has run in a worker once is known to be fit for it.
        is_unchanged = not settings.env_kwargs and settings.wrappers is None
        needs_workers = is_own_env and run.workers != 0 and (is_unchanged or isolated)
        workers = source.default_workers(usable_cores(), processes=bool(needs_workers))
    elif isolated and workers:
        isolated = max(1, workers // (len(source.tasks) or 1))
    if isolated and not workers:
        # In this process, envs are isolated by running one at a time. That is not called for if each had its own
        # worker in training only because there were cores to spare.
        isolated = None if run.workers is None and env_objects > 1 else 1
    limits = EnvOptions(restart=run.max_restarts > 0, max_restarts=run.max_restarts, timeout=run.env_timeout)
    first_index = 0
    if training.may_be_running(float(trained.hparams.progress)):  # An index may stand for a port or a file.
        first_index = run.num_envs + (run.evaluation_episodes * tasks if run.evaluate_every else 0)
    return EvaluationEnvs(source, settings, limits, workers, first_index, isolated)


def _isolated_envs(env_objects: int, workers: int, tasks: int) -> int | None:
    """The number of envs of each task in training if no two shared a process, as some simulators require, or None."""
    return max(1, env_objects // tasks) if env_objects <= max(workers, 1) else None


def _actions_out_of_reach(spec: Spec, own: Spec) -> list[str]:
    """A line for each part of the action in which the env's bounds would clip all the policy's values to one."""
    return [
        f"an action was {trained} and is now {leaf}"
        for trained, leaf in zip(leaves(spec.action), leaves(own.action), strict=True)
        if (((leaf.low >= trained.high) | (leaf.high <= trained.low)) & (leaf.low < leaf.high)).any()
    ]
