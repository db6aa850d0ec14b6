"""Setting up runs: everything that comes before a run is started.

Setting up goes one way, and each step uses only the results of those before it:

    config -> spaces -> resolved config -> model -> traced program -> record

`set_up_runs` takes those steps for a list of runs on one env, which is usually a list of one. It writes nothing, so a
refusal leaves no trace. start.py then opens the run's folder and starts the run.
"""

import contextlib
import dataclasses
import json
import logging
import threading
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from oribi.agents import Agent
from oribi.agents.agent import build_model
from oribi.envs.batched import EnvSource
from oribi.envs.lookup import find_env, list_tasks
from oribi.envs.spaces import with_roles
from oribi.errors import OribiError
from oribi.experiments import presets
from oribi.experiments.config import OF_THE_ENV, Config, RunSettings, as_key, flat_values, make_config, program_key
from oribi.experiments.resolve import (
    check_idle_settings,
    idle_settings,
    meet_needs,
    refuse_newer_settings,
    resolve,
    usual_network_settings,
)
from oribi.experiments.storage.env_identity import describe_arguments, describe_env
from oribi.experiments.storage.first_weights import carried_settings, check_meaning_is_kept
from oribi.experiments.storage.record import Record
from oribi.experiments.storage.recording import continued_record, describe_run, inherited_settings, stored_spec
from oribi.experiments.storage.run_folder import RunFolder
from oribi.experiments.storage.training_env import LiveEnv, StoredEnv, given_arguments
from oribi.experiments.storage.trust import Trust
from oribi.experiments.terminal import require_extra
from oribi.networks import Network
from oribi.networks.built_model import BuiltModel
from oribi.networks.checks import check_agreement
from oribi.networks.model import spaces_of
from oribi.runtime.checks import check_users_loss
from oribi.runtime.component import blaming
from oribi.runtime.devices import Layout, lay_out
from oribi.runtime.hosts import Hosts, join_hosts
from oribi.runtime.hyperparameters import agent_at, float_names
from oribi.runtime.loop import TrainingLoop, assemble
from oribi.runtime.machine import (
    WITH_LOOPS_AS_KERNELS,
    WITHOUT_TILED_EMITTER,
    deterministic_kernels,
    find_unused_gpus,
    simulate_devices,
    starting_with,
    usable_cores,
)
from oribi.runtime.scheduler import FloatRoles
from oribi.runtime.serving import Serving, TrainedModel, serving_agent
from oribi.settings import Schedule, fill_in
from oribi.specs import GLOBAL_STATE, GameSpec, Spec
from oribi.types import TimeStep

if TYPE_CHECKING:
    from oribi.runtime.games.league import Seating

_PRESETS_FOR_GPUS = ("atari_gpu", "paper")
_log = logging.getLogger("oribi")


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A run that has been resolved, traced and checked. Nothing has been started or written."""

    config: Config
    source: EnvSource
    evaluation_source: EnvSource  # for `evaluate_every`
    model: BuiltModel
    layout: Layout
    loop: TrainingLoop
    serving: Serving
    memory_use: dict[str, int]  # bytes on this host, by what they are for
    record: Record
    running: threading.Event = dataclasses.field(default_factory=threading.Event)  # set while its envs are open

    def trained_model(self) -> TrainedModel:
        """A snapshot of the run to act with, which later training does not change."""
        learner, hparams = self.loop.learner, self.loop.scheduler.hparams
        env = LiveEnv(self.record, self.source, self.running)
        longest = int(max((episode.length for episode in self.loop.episodes.recent), default=0))
        scale = learner.reward_scale(self.loop.scheduler.agent)
        return TrainedModel(self.serving, learner.params(), hparams, scale, env, longest)


def set_up(agent: Agent, env: Any, network: Network | None, settings: RunSettings) -> Experiment:
    """Sets up a single run."""
    (experiment,) = set_up_runs([make_config(agent, network, settings)], env)
    return experiment


def set_up_runs(configs: Sequence[Config], env: Any, signal: Callable[[], int] = lambda: 0) -> list[Experiment]:
    """Sets up a run for each config. Several need a JAX env, and those with equal keys share a compiled program.

    `signal` returns the number of any signal that has asked for a stop, which ends a wait for other hosts.
    """
    alone = len(configs) == 1
    requests = [_read_request(config) for config in configs]
    envs, hosts = _examine_envs(requests, env, signal)
    runs = [_resolve_run(request, examined, hosts, alone) for request, examined in zip(requests, envs, strict=True)]
    experiments: dict[_ResolvedRun, Experiment] = {}
    for model, sharing in _programs(runs):
        experiments |= zip(sharing, _trace_program(sharing, model, hosts, alone), strict=True)
    _check_settings(experiments)
    return [experiments[run] for run in runs]


# From a config to the env's spaces


class _RunRequest(NamedTuple):
    """The settings that the user gave, and what the run's folder holds already."""

    given: Config
    stored: Record | None
    inherited: dict[str, dict[str, Any]] | None  # the settings that a stored run passes on, by owner

    @property
    def settings(self) -> RunSettings:
        """The run settings before any preset: the given ones, and then the inherited ones."""
        return fill_in(self.given.run, self.inherited["run"]) if self.inherited else self.given.run

    @property
    def env_key(self) -> Hashable:
        """All that `_find_source` and `_examine` depend on."""
        settings = [getattr(self.given.run, name) for name in (*OF_THE_ENV, "preset", "evaluate_every")]
        settings += [self.settings.players, self.settings.opponents, self.given.network.value_inputs]
        stored_env = self.stored and self.stored.model_dump(include={"env", "env_data", "spaces"})
        return type(self.given.agent), as_key(settings), json.dumps(stored_env)


class _ExaminedEnv(NamedTuple):
    source: EnvSource
    spec: Spec
    record: dict[str, Any]  # from `describe_env`
    identity: str  # that record and the spaces, as JSON
    for_evaluation: EnvSource | None = None  # if `evaluation_env_kwargs` make it another env
    game: GameSpec | None = None  # if it is a seated game, whose learner has the `spec`


def _read_request(given: Config) -> _RunRequest:
    stored = RunFolder(given.run.out).stored_run() if given.run.out else None
    return _RunRequest(given, stored, inherited_settings(stored, given.run) if stored else None)


def _examine_envs(requests: list[_RunRequest], env: Any, signal: Callable[[], int]) -> tuple[list[_ExaminedEnv], Hosts]:
    """The env of each run, and the hosts. Runs that name the env alike share one examination of it."""
    distinct = {request.env_key: request for request in requests}
    sources = {key: _find_source(env, request) for key, request in distinct.items()}
    described = {key: describe_env(source) for key, source in sources.items()}  # Making an env may change its captures.
    settings = [request.settings for request in requests]
    for source in sources.values():
        if len(requests) > 1 and not (source.jittable and all(each.jit for each in settings)):
            raise OribiError(f"train_seeds needs a JAX env and jit. For many runs on {source.name}, use oribi sweep.")
    most_demanding = max(settings, key=lambda each: (each.deterministic, each.devices or 0))
    hosts = _claim_hardware(most_demanding, any(source.jittable for source in sources.values()), signal)
    examined = {key: _examine(sources[key], described[key], request) for key, request in distinct.items()}
    examined = {key: _with_evaluation_env(examined[key], env, request) for key, request in distinct.items()}
    return [examined[request.env_key] for request in requests], hosts


def _find_source(env: Any, request: _RunRequest) -> EnvSource:
    """Looks the env up. Its backend and Atari protocol decide its spaces, so they are resolved first."""
    settings, stored, usual_protocol = request.given.run, request.stored, None
    backend: str = settings.backend
    inherited = {}
    if stored and settings.out:
        earlier = StoredEnv(stored, Trust.for_run(stored, RunFolder(settings.out).path))
        tasks = list_tasks(env)
        are_names = all(isinstance(task, str) for task in tasks)
        another_env = are_names and tasks != list_tasks(stored.env.name)  # It is refused later, for that reason.
        inherited = {} if another_env else earlier.env_kwargs(without=given_arguments(env, settings.env_kwargs))
        usual_protocol = stored.env.atari_protocol
        if backend == "auto" and are_names and not another_env:
            backend = stored.env.backend
    elif settings.preset:  # A preset that is chosen by the env's spaces cannot have a protocol.
        usual_protocol = presets.preset_table(settings.preset, type(request.given.agent)).get("atari_protocol")
    kwargs = inherited | settings.env_kwargs
    source = find_env(
        env, kwargs, backend, settings.atari_protocol, usual_protocol=usual_protocol, wrappers=settings.wrappers
    )
    if inherited:
        earlier.check_arguments(inherited, source)
    wants_state = GLOBAL_STATE in (request.given.network.value_inputs or ())
    if wants_state or request.settings.players or set(request.settings.opponents) - {"self"}:
        is_seated = bool(request.settings.players or set(request.settings.opponents) - {"self"})
        source = dataclasses.replace(source, seated=is_seated, global_state=wants_state)
    if settings.evaluate_every and source.is_one_object:
        raise OribiError(
            f"evaluate_every needs envs of its own, but {source.name} is made already. Give a function that makes it."
        )
    return source


def _claim_hardware(settings: RunSettings, jittable: bool, signal: Callable[[], int]) -> Hosts:
    """Chooses JAX's devices and joins the other hosts. This comes before the env is made, which may start JAX."""
    if jittable and not settings.devices:
        simulate_devices(usable_cores(), asked=False)
    else:
        simulate_devices((settings.devices or 1) + settings.actor_devices, asked=True)
    with (
        deterministic_kernels() if settings.deterministic else contextlib.nullcontext(),
        starting_with(WITHOUT_TILED_EMITTER if jittable else WITH_LOOPS_AS_KERNELS),
    ):
        return join_hosts(settings, signal)


def _examine(source: EnvSource, described: dict[str, Any], request: _RunRequest) -> _ExaminedEnv:
    """Makes the env once to read its spaces. A stored run keeps the guesses about them that it was trained with."""
    settings, earlier = request.given.run, stored_spec(request.stored) if request.stored else None
    source = source.for_policy(earlier) if earlier else source
    source, spec = source.examine(in_process=settings.workers == 0, timeout=request.settings.env_timeout)
    if game := spec.game:
        from oribi.experiments.games import learners_spec

        spec = learners_spec(game, request.settings.players)
    elif (request.settings.opponents or request.settings.players) and not source.are_players:
        raise OribiError(f"opponents and players are for a game of several players, and {source.name} is none.")
    spec = with_roles(spec.with_guesses_of(earlier) if earlier else spec, settings.observe_as)
    described["env"]["width"] = source.width
    return _ExaminedEnv(
        source, spec, described, json.dumps([described["env"], described["env_data"], spec.to_json()]), game=game
    )


def _with_evaluation_env(examined: _ExaminedEnv, env: Any, request: _RunRequest) -> _ExaminedEnv:
    """Adds the env that `evaluation_env_kwargs` make, if there are any. Raises unless the policy can act in it."""
    settings, stored, source = request.given.run, request.stored, examined.source
    kwargs = settings.evaluation_env_kwargs
    if stored and settings.out and "evaluation_env_kwargs" not in settings.model_fields_set:
        kwargs = StoredEnv(stored, Trust.for_run(stored, RunFolder(settings.out).path)).evaluation_env_kwargs(source)
    if not (kwargs and request.settings.evaluate_every):
        return examined
    try:
        arguments, protocol = source.kwargs | kwargs, source.atari_protocol
        other = find_env(env, arguments, source.backend, usual_protocol=protocol, wrappers=settings.wrappers)
        other = dataclasses.replace(other.for_policy(examined.spec), seated=source.seated)
        other, spec = other.examine(settings.workers == 0, request.settings.env_timeout)
        spec = spec.game.shared_spec(request.settings.players or spec.game.players) if spec.game else spec
        if differences := examined.spec.differences(spec):
            raise OribiError(f"the env's spaces are not those of training: {'; '.join(differences)}.")
    except OribiError as error:
        raise OribiError(f"With evaluation_env_kwargs, {error}") from error.__cause__
    record = examined.record | {"evaluation_env_data": describe_arguments(kwargs)}
    return examined._replace(record=record, for_evaluation=other)


# From the spaces to a traced program


@dataclasses.dataclass(frozen=True, eq=False)
class _ResolvedRun:
    given: Config
    config: Config
    stored: Record | None
    env: _ExaminedEnv
    demonstrations: Sequence[TimeStep]  # The config has only their description.


def _resolve_run(request: _RunRequest, env: _ExaminedEnv, hosts: Hosts, alone: bool) -> _ResolvedRun:
    given, stored, inherited = request
    carried = None if stored else carried_settings(given, env.source, env.spec)
    usual_preset = "games" if env.game and env.game.turn_based else None
    config = resolve(
        given, inherited, env.source, env.spec, carried, hosts=hosts.count, alone=alone, preset=usual_preset
    )
    if env.game:
        from oribi.experiments.games import with_game_defaults

        config = with_game_defaults(config, env.game)
    if config.run.wandb_project:
        require_extra("wandb", "wandb_project", "wandb")
    if (repeat := config.run.action_repeat) > 1:  # A preset may set it, so it is known only here.
        record = env.record | {"env": env.record["env"] | {"action_repeat": repeat}}
        env = env._replace(source=env.source.repeating(repeat), record=record)
    demonstrations: Sequence[TimeStep] = ()
    if given.run.demonstrations is not None or (stored and stored.run.get("demonstrations")):
        from oribi.experiments.datasets import demonstrations_for

        demonstrations, description = demonstrations_for(given, config, stored, env.source, env.spec)
        config = config._replace(run=config.run.replace(demonstrations=description))
    return _ResolvedRun(given, config, stored, env, demonstrations)


def _programs(runs: list[_ResolvedRun]) -> Iterator[tuple[BuiltModel, list[_ResolvedRun]]]:
    """Divides the runs by their program keys. Yields each program's model and its runs."""
    while runs:
        first, *others = runs
        agent = agent_at(first.config.agent, 0)
        with blaming(agent):
            needs = agent.network_needs(spaces_of(first.env.spec), first.config.network)
            network = meet_needs(first.given.network, first.config.network, agent, needs)
            model = build_model(agent, network, first.env.spec, needs)
            alike = _with_equal_keys(first, others, fixed_floats=())
            if alike:  # Only the model shows which of the floats that differ would be built into the program.
                agents = [run.config.agent for run in (first, *alike)]
                alike = _with_equal_keys(first, alike, FloatRoles(agent, model, compiled=True).fixed_among(agents))
        yield model, [first, *alike]
        runs = [run for run in others if run not in alike]


def _with_equal_keys(
    first: _ResolvedRun, others: list[_ResolvedRun], fixed_floats: Container[str]
) -> list[_ResolvedRun]:
    key = program_key(first.config, first.env.identity, fixed_floats)
    return [run for run in others if program_key(run.config, run.env.identity, fixed_floats) == key]


def _trace_program(runs: list[_ResolvedRun], model: BuiltModel, hosts: Hosts, alone: bool) -> list[Experiment]:
    """Traces and checks the program of runs with equal keys, for which the first stands, and makes their records."""
    first = runs[0]
    layout, loops, memory_use = _assemble(runs, model, hosts, alone)
    corrections = {}
    if not all(run.stored for run in runs):  # A stored run goes on as it began.
        check_agreement(model)
        given_names = set().union(*(run.given.agent.model_fields_set for run in runs))
        corrections = check_users_loss([run.config.agent for run in runs], model, given=given_names)
    agent = agent_at(first.config.agent, 0)
    with blaming(agent):
        serving = Serving(model, serving_agent(agent, model))
    experiments = []
    for run, loop in zip(runs, loops, strict=True):
        agent = run.config.agent.replace(**corrections) if corrections and not run.stored else run.config.agent
        config = Config(agent, model.network, run.config.run)
        record = _make_record(run, config, serving, layout)
        sources = run.env.source, (run.env.for_evaluation or run.env.source).repeating(config.run.action_repeat)
        experiments.append(Experiment(config, *sources, model, layout, loop, serving, memory_use, record))
    return experiments


def _assemble(
    runs: list[_ResolvedRun], model: BuiltModel, hosts: Hosts, alone: bool
) -> tuple[Layout, Sequence[TrainingLoop], dict[str, int]]:
    """The layout of one program, the training loop of each of its runs, and the bytes that they will need."""
    (agent, _, settings), source = runs[0].config, runs[0].env.source
    seating = _seating(settings, runs[0].env.game)
    if not (source.jittable and settings.jit):  # Without jit, a JAX env is stepped by an actor like any other env.
        layout = lay_out(settings, agent, source, model, hosts)
        loop, memory_use = assemble(agent, model, source, layout, settings, runs[0].demonstrations, seating)
        return layout, [loop], memory_use

    from oribi.runtime.compiled.loop import assemble_compiled
    from oribi.runtime.compiled.program import refuse_idle_settings

    for run in runs:
        refuse_idle_settings(run.given.run, source.name)
    if len(runs) == 1 and not alone and settings.devices:  # Those devices are for runs, and not for shards of one.
        return assemble_compiled([(agent, settings.replace(devices=1))], model, source, hosts, seating)
    return assemble_compiled([(run.config.agent, run.config.run) for run in runs], model, source, hosts, seating)


def _seating(settings: RunSettings, game: GameSpec | None) -> "Seating | None":
    if not game:
        return None
    from oribi.experiments.games import open_opponents, seat

    return seat(game, settings.players, open_opponents(settings.opponents))


def _make_record(run: _ResolvedRun, config: Config, serving: Serving, layout: Layout) -> Record:
    """The record to store. Raises if the run conflicts with the one in its folder, or with its first weights."""
    given, stored = run.given, run.stored
    ever_given = set(flat_values(given, only_given=True)).union(stored.given or () if stored else ())
    record = describe_run(config, ever_given, run.env.record, serving, layout)
    if stored and given.run.out:
        record = continued_record(stored, record, RunFolder(given.run.out).path)
        refuse_newer_settings(given.agent, stored.agent)
        refuse_newer_settings(given.network, stored.network)
    else:
        check_meaning_is_kept(config, serving.model)
    return record


# Settings that would have no effect


def _check_settings(experiments: dict[_ResolvedRun, Experiment]) -> None:
    """Refuses settings, schedules and differences between runs that would have no effect, or warns of them."""
    # Runs that differ only in their seeds need one check.
    distinct = {(id(run.given.agent), id(each.model), not run.stored): run for run, each in experiments.items()}
    warnings: dict[str, str] = {}
    for run in distinct.values():
        experiment = experiments[run]
        warnings |= _check_idle_settings(run, experiment)
        if not run.stored:
            scheduled = [name for name, value in experiment.config.agent if isinstance(value, Schedule)]
            experiment.loop.scheduler.check_effect(name for name in scheduled if f"agent.{name}" not in warnings)
    _refuse_unread_differences([experiments[run] for run in distinct.values() if not run.stored], warnings)
    for warning in warnings.values():
        _log.warning(warning)
    run, experiment = next(iter(experiments.items()))
    _warn_of_unused_hardware(run.given, experiment)


def _check_idle_settings(run: _ResolvedRun, experiment: Experiment) -> dict[str, str]:
    """Refuses a run's idle settings, or returns the warnings. docs/reference/presets.md has the exceptions."""
    config, floats = experiment.config, experiment.loop.scheduler.floats
    idle = idle_settings(config, run.env.spec)
    tolerated = usual_network_settings(config) if run.given.network.model_fields_set else set()
    if not presets.is_built_in(type(config.agent)):  # A user's class may read a setting that its parent does not.
        given_floats = [name for name in float_names(config.agent) if name in run.given.agent.model_fields_set]
        tolerated |= {f"agent.{name}" for name in given_floats if name in idle and floats.is_read(name)}
    for owner in Config._fields if run.stored else ():  # A stored run keeps the settings that it began with.
        before, now = getattr(run.stored, owner), getattr(experiment.record, owner)
        tolerated |= {f"{owner}.{name}" for name in now if now[name] == before.get(name)}
    of_the_env = run.env.source.idle_settings(experiment.layout.workers)
    return check_idle_settings(run.given, config, run.env.spec, of_the_env, tolerated)


def _refuse_unread_differences(experiments: list[Experiment], warned: Container[str]) -> None:
    for name in dict.fromkeys(name for each in experiments for name in float_names(each.config.agent)):
        having = [each for each in experiments if name in float_names(each.config.agent)]
        is_varied = len({getattr(each.config.agent, name) for each in having}) > 1 and f"agent.{name}" not in warned
        if is_varied and all(each.loop.scheduler.floats.is_unread(name) for each in having):
            raise OribiError(
                f"The runs differ in {name}, but nothing in them reads it, so it would make no difference. "
                "Leave it out, or switch on the part that uses it."
            )


def _warn_of_unused_hardware(given: Config, experiment: Experiment) -> None:
    """Warns of a GPU that the run does not use, or is too small to keep busy."""
    layout, preset = experiment.layout, str(experiment.config.run.preset)
    if not layout.hosts.leads:
        return
    if not layout.placement.platform.accelerated:
        if unused := find_unused_gpus():
            _log.warning(unused.message)
    elif preset not in _PRESETS_FOR_GPUS and "batch_size" not in given.agent.model_fields_set:
        remedy = "Use preset=atari_gpu" if preset.startswith("atari") else "Raise num_envs and batch_size"
        _log.warning(f"The preset {preset} is sized for a few CPU cores. {remedy} to keep a GPU busy.")
