"""Saying when a run leaves its machine's GPUs unused, or mostly idle.

From what the user said to a run that is ready to start. Each step uses only the results of those before it.
"""

import contextlib
import dataclasses
import json
import logging
import threading
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple

from oribi.agents import Agent
from oribi.envs.batched import EnvSource
from oribi.envs.lookup import find_env, list_tasks
from oribi.envs.spaces import with_roles
from oribi.errors import OribiError
from oribi.experiments import presets
from oribi.experiments.config import OF_THE_ENV, Config, RunSettings, as_key, given_names, program_key
from oribi.experiments.loggers import require_wandb
from oribi.experiments.resolve import check_idle_settings, meet_needs, refuse_newer_settings, resolve
from oribi.experiments.storage import recording as records
from oribi.experiments.storage.env_identity import describe_env
from oribi.experiments.storage.first_weights import carried_settings, check_meaning_is_kept
from oribi.experiments.storage.record import Record
from oribi.experiments.storage.recording import continued_record
from oribi.experiments.storage.run_folder import RunFolder
from oribi.experiments.storage.training_env import LiveEnv, StoredEnv, given_arguments
from oribi.experiments.storage.trust import Trust
from oribi.networks import Network
from oribi.networks.built_model import BuiltModel
from oribi.networks.checks import check_agreement
from oribi.networks.model import spaces_of
from oribi.runtime.checks import check_users_loss
from oribi.runtime.compiled.loop import assemble_compiled
from oribi.runtime.compiled.program import refuse_idle_settings
from oribi.runtime.component import blaming
from oribi.runtime.devices import Layout, lay_out
from oribi.runtime.hosts import Hosts, join_hosts
from oribi.runtime.hyperparameters import FloatUse, agent_at, float_names
from oribi.runtime.loop import Components, assemble
from oribi.runtime.machine import (
    WITHOUT_TILED_EMITTER,
    deterministic_kernels,
    find_unused_gpus,
    simulate_devices,
    starting_with,
    usable_cores,
)
from oribi.runtime.serving import Serving, TrainedModel, serving_agent
from oribi.settings import Schedule, fill_in
from oribi.specs import Spec

_FOR_LARGE_MACHINES = ("atari_gpu", "paper")
_log = logging.getLogger("oribi")


def warn_of_unused_hardware(given: Config, config: Config, layout: Layout) -> None:
    """Warns of a GPU that the run does not use, or is too small for. `config` is `given` once resolved."""
    if not layout.hosts.leads:
        return
    if not layout.placement.platform.accelerated:
        if unused := find_unused_gpus():
            _log.warning(unused.message)
    elif config.run.preset not in _FOR_LARGE_MACHINES and "batch_size" not in given.agent.model_fields_set:
        is_atari = str(config.run.preset).startswith("atari")
        remedy = "Use preset=atari_gpu" if is_atari else "Raise num_envs and batch_size"
        _log.warning(f"The preset {config.run.preset} is sized for a few CPU cores. {remedy} to keep a GPU busy.")


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A run that has been resolved, traced and checked. Nothing has been started or written."""

    config: Config
    source: EnvSource
    model: BuiltModel
    layout: Layout
    components: Components
    serving: Serving
    memory_use: dict[str, int]  # bytes on this host, by what they are for
    record: Record
    running: threading.Event = dataclasses.field(default_factory=threading.Event)  # set while its envs are open

    def trained_model(self) -> TrainedModel:
        """The run as it is now, to act with. Later training does not change it."""
        learner, hparams = self.components.learner, self.components.scheduler.hparams
        env = LiveEnv(self.record, self.source, self.running)
        longest = int(max((episode.length for episode in self.components.episodes.recent), default=0))
        return TrainedModel(self.serving, learner.params(), hparams, learner.reward_scale(), env, longest)


class _Env(NamedTuple):
    """An env that has been examined."""

    source: EnvSource
    spec: Spec
    record: dict[str, Any]  # from `describe_env`
    identity: str  # that record and the spaces, as JSON


class _Run(NamedTuple):
    """A run whose settings are resolved."""

    given: Config
    config: Config
    stored: Record | None
    env: _Env

    def key(self, fixed_floats: Container[str] = ()) -> Hashable:
        return program_key(self.config, self.env.identity, fixed_floats)


def set_up(
    agent: Agent, env: Any, network: Network | None, settings: RunSettings, signal: Callable[[], int] = lambda: 0
) -> Experiment:
    """Names the env, reads its spaces, resolves the settings, builds the network and traces the agent.

    `signal` returns the number of any signal that has asked for a stop.
    """
    (experiment,) = set_up_together([(agent, settings)], env, network, signal)
    return experiment


def set_up_together(
    runs: Sequence[tuple[Agent, RunSettings]], env: Any, network: Network | None, signal: Callable[[], int]
) -> list[Experiment]:
    """Sets up several runs on one JAX env. Those with the same `program_key` share a compiled loop."""
    given = [_checked(Config(agent, Network() if network is None else network, settings)) for agent, settings in runs]
    resolved, hosts = _resolve_all(given, env, signal)
    pending, experiments = dict(enumerate(resolved)), dict[int, Experiment]()
    while pending:
        experiments |= _set_up_program(pending, hosts, alone=len(runs) == 1)
        pending = {number: run for number, run in pending.items() if number not in experiments}
    in_order = [experiments[number] for number in range(len(runs))]
    _check_effects(resolved, in_order)
    warn_of_unused_hardware(given[0], in_order[0].config, in_order[0].layout)
    return in_order


def _resolve_all(given: list[Config], env: Any, signal: Callable[[], int]) -> tuple[list[_Run], Hosts]:
    """Runs that name the env alike share one examination of it."""
    stored = [RunFolder(each.run.out).stored_run() if each.run.out else None for each in given]
    inherited = [
        records.inherited_settings(record, each.run) if record else None
        for record, each in zip(stored, given, strict=True)
    ]
    keys = [_env_key(each, record) for each, record in zip(given, stored, strict=True)]
    examples = {key: (each, record) for key, each, record in zip(keys, given, stored, strict=True)}
    sources = {key: _find_source(env, *example) for key, example in examples.items()}
    described = {key: describe_env(source) for key, source in sources.items()}  # Making an env may change its captures.
    settings = [fill_in(each.run, own["run"] if own else {}) for each, own in zip(given, inherited, strict=True)]
    for source in sources.values():
        if len(given) > 1 and not (source.jittable and all(each.jit for each in settings)):
            raise OribiError(f"train_seeds needs a JAX env and jit. For many runs on {source.name}, use oribi sweep.")
    most_demanding = max(settings, key=lambda each: (each.deterministic, each.devices or 0))
    hosts = _claim_hardware(most_demanding, sources[keys[0]], signal)
    envs = {key: _examine(sources[key], each.run, record, described[key]) for key, (each, record) in examples.items()}

    runs = []
    for each, record, own, key in zip(given, stored, inherited, keys, strict=True):
        source, spec, *_ = envs[key]
        carried = None if record else carried_settings(each, source, spec)
        config = resolve(each, own, source, spec, carried, hosts=hosts.count, alone=len(given) == 1)
        if config.run.wandb_project:
            require_wandb()
        runs.append(_Run(each, config, record, envs[key]))
    return runs, hosts


def _env_key(given: Config, stored: Record | None) -> Hashable:
    """All that `_find_source` and `_examine` depend on."""
    settings = [getattr(given.run, name) for name in (*OF_THE_ENV, "preset", "evaluate_every")]
    earlier = stored and stored.model_dump(include={"env", "env_data", "spaces"})
    return type(given.agent), as_key(settings), json.dumps(earlier)


def _set_up_program(pending: dict[int, _Run], hosts: Hosts, alone: bool) -> dict[int, Experiment]:
    """Sets up the first of the runs, and all that can share its program.

    Only tracing shows which float settings a program builds in. If the runs differ in one, fewer are traced again.
    """
    first = next(iter(pending.values()))
    model = _build_model(first.config, first.given.network, first.env.spec)

    def alike(runs: dict[int, _Run], floats: FloatUse) -> dict[int, _Run]:
        key = first.key(floats.fixed) if len(runs) > 1 else None
        return {number: run for number, run in runs.items() if run is first or run.key(floats.fixed) == key}

    agent = agent_at(first.config.agent, 0)
    with blaming(agent):
        sharing = alike(pending, FloatUse(agent, model, float_names(agent), set()))
    while True:
        layout, all_components, memory_use = _assemble(list(sharing.values()), model, hosts, alone)
        fewer = alike(sharing, all_components[0].scheduler.floats)
        if len(fewer) == len(sharing):
            break
        sharing = fewer
    if not all(run.stored for run in sharing.values()):  # A stored run goes on as it began.
        check_agreement(model)
        check_users_loss([run.config.agent for run in sharing.values()], model)
    with blaming(agent):
        serving = Serving(model, serving_agent(agent, model))

    experiments = {}
    for (number, (given, config, earlier, env)), components in zip(sharing.items(), all_components, strict=True):
        config = config._replace(network=model.network)
        ever_given = given_names(given).union(earlier.given or () if earlier else ())
        record = records.describe_run(config, ever_given, env.record, serving, layout)
        if given.run.out and earlier:
            record = continued_record(earlier, record, RunFolder(given.run.out).path)
            refuse_newer_settings(given.agent, earlier.agent)
            refuse_newer_settings(given.network, earlier.network)
        else:
            check_meaning_is_kept(config, model)
        experiments[number] = Experiment(config, env.source, model, layout, components, serving, memory_use, record)
    return experiments


def _check_effects(runs: list[_Run], experiments: list[Experiment]) -> None:
    """Refuses settings, schedules and differences between runs that would have no effect."""
    pairs, warnings = list(zip(runs, experiments, strict=True)), dict[str, str]()
    apart_from_seeds = {(id(run.given.agent), id(each.model), not run.stored): (run, each) for run, each in pairs}
    for (given, _, stored, env), experiment in apart_from_seeds.values():
        config, of_the_env = experiment.config, env.source.idle_settings(experiment.layout.workers)
        warnings |= check_idle_settings(given, config, env.spec, of_the_env, _tolerated(experiment, stored))
        if not stored:
            scheduled = [name for name, value in config.agent if isinstance(value, Schedule)]
            experiment.components.scheduler.check_effect(name for name in scheduled if f"agent.{name}" not in warnings)

    new = [experiment for run, experiment in apart_from_seeds.values() if not run.stored]
    for name in dict.fromkeys(name for each in new for name in float_names(each.config.agent)):
        having = [each for each in new if name in float_names(each.config.agent)]
        is_varied = len({getattr(each.config.agent, name) for each in having}) > 1 and f"agent.{name}" not in warnings
        if is_varied and all(name in each.components.scheduler.floats.unread for each in having):
            raise OribiError(
                f"The runs differ in {name}, but nothing in them reads it, so it would make no difference. "
                "Leave it out, or switch on the part that uses it."
            )
    for warning in warnings.values():
        _log.warning(warning)


def _tolerated(experiment: Experiment, stored: Record | None) -> set[str]:
    """Idle settings that are not refused: those that a stored run began with, or that a user's class reads itself."""
    is_built_in = presets.is_built_in(type(experiment.config.agent))
    names = set() if is_built_in else {f"agent.{name}" for name in experiment.components.scheduler.floats.read_in_step}
    for owner in Config._fields if stored else ():
        before, now = getattr(stored, owner), getattr(experiment.record, owner)
        names |= {f"{owner}.{name}" for name in now if now[name] == before.get(name)}
    return names


def _claim_hardware(settings: RunSettings, source: EnvSource, signal: Callable[[], int]) -> Hosts:
    """It comes before the env is made, since a JAX env starts JAX, which fixes its devices and hosts."""
    if source.jittable and not settings.devices:
        simulate_devices(usable_cores(), asked=False)
    else:
        simulate_devices((settings.devices or 1) + settings.actor_devices, asked=True)
    with (
        deterministic_kernels() if settings.deterministic else contextlib.nullcontext(),
        starting_with(WITHOUT_TILED_EMITTER) if source.jittable else contextlib.nullcontext(),
    ):
        return join_hosts(settings, signal)


def _assemble(
    runs: list[_Run], model: BuiltModel, hosts: Hosts, alone: bool
) -> tuple[Layout, Sequence[Components], dict[str, int]]:
    """Without jit, a JAX env is stepped from an actor's thread like any other."""
    (agent, _, settings), source = runs[0].config, runs[0].env.source
    if source.jittable and settings.jit:
        for run in runs:
            refuse_idle_settings(run.given.run, source.name)
        if len(runs) == 1 and not alone and settings.devices:  # Those devices are for runs, and not for shards of one.
            return assemble_compiled([(agent, settings.replace(devices=1))], model, source, hosts)
        return assemble_compiled([(run.config.agent, run.config.run) for run in runs], model, source, hosts)
    layout = lay_out(settings, agent, source, model, hosts)
    components, memory_use = assemble(agent, model, source, layout, settings)
    return layout, [components], memory_use


def _build_model(config: Config, given: Network, spec: Spec) -> BuiltModel:
    agent = agent_at(config.agent, 0)
    with blaming(agent):
        needs = agent.network_needs(spaces_of(spec), config.network)
        network = meet_needs(given, config.network, agent, needs)
        return BuiltModel(network, spec, agent.outputs(), needs, agent.own_parts)


def _checked(given: Config) -> Config:
    if not isinstance(given.agent, Agent):
        raise OribiError(f"The first argument must be an agent, such as oribi.Impala(), but it is {given.agent!r}.")
    if not isinstance(given.network, Network):
        raise OribiError(
            f"network must be an oribi.Network, such as oribi.Network(torso=...), but it is {given.network!r}."
        )
    return given


def _find_source(env: Any, given: Config, stored: Record | None) -> EnvSource:
    """The backend and the Atari protocol decide the env's spaces, so they are settled before all other settings."""
    settings, usual_protocol = given.run, None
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
        usual_protocol = presets.preset_table(settings.preset, type(given.agent)).get("atari_protocol")
    kwargs = inherited | settings.env_kwargs
    source = find_env(
        env, kwargs, backend, settings.atari_protocol, usual_protocol=usual_protocol, wrappers=settings.wrappers
    )
    if inherited:
        earlier.check_arguments(inherited, source)
    if settings.evaluate_every and source.is_one_object:
        raise OribiError(
            f"evaluate_every needs envs of its own, but {source.name} is made already. Give a function that makes it."
        )
    return source


def _examine(source: EnvSource, settings: RunSettings, stored: Record | None, described: dict[str, Any]) -> _Env:
    """A stored run keeps the guesses that it was trained with."""
    earlier = records.stored_spec(stored) if stored else None
    source, spec = (source.for_policy(earlier) if earlier else source).examine(in_process=settings.workers == 0)
    spec = with_roles(spec.with_guesses_of(earlier) if earlier else spec, settings.observe_as)
    described["env"]["width"] = source.width
    return _Env(source, spec, described, json.dumps([described["env"], described["env_data"], spec.to_json()]))
