"""From what the user said to a run that is ready to start. Each step uses only the results of those before it."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

from oribi.agents import Agent
from oribi.envs.lookup import find_env, list_tasks
from oribi.envs.source import EnvSource
from oribi.envs.spaces.roles import with_roles
from oribi.errors import OribiError
from oribi.experiments import presets
from oribi.experiments.logs.wandb_log import require_wandb
from oribi.experiments.settings.idle import warn_of_idle_settings
from oribi.experiments.settings.kinship import refuse_other_differences
from oribi.experiments.settings.owners import Config, given_names
from oribi.experiments.settings.resolve import meet_needs, resolve
from oribi.experiments.settings.run import RunSettings
from oribi.experiments.storage.conflicts import refuse_conflicts
from oribi.experiments.storage.env_identity import describe_env
from oribi.experiments.storage.first_weights import settings_of_first_weights
from oribi.experiments.storage.record import Record
from oribi.experiments.storage.recording import records
from oribi.experiments.storage.run_folder import RunFolder
from oribi.experiments.storage.training_env import LiveEnv, StoredEnv, given_arguments
from oribi.experiments.storage.trust import Trust
from oribi.experiments.training.hardware_advice import warn_of_unused_hardware
from oribi.networks import Network
from oribi.networks.agreement import check_agreement
from oribi.networks.built_model import BuiltModel
from oribi.networks.needs import spaces_of
from oribi.runtime.assembly import assemble
from oribi.runtime.blame import blaming
from oribi.runtime.compiled.assembly import assemble_compiled
from oribi.runtime.compiled.devices import refuse_idle_settings
from oribi.runtime.components import Components
from oribi.runtime.hardware.cluster import join_hosts
from oribi.runtime.hardware.determinism import deterministic_kernels
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.layout import Layout, lay_out
from oribi.runtime.hardware.machine import usable_cores
from oribi.runtime.hardware.platform import simulate_devices
from oribi.runtime.hardware.xla_flags import WITHOUT_TILED_EMITTER, starting_with
from oribi.runtime.serving.player import TrainedModel
from oribi.runtime.serving.serving import Serving
from oribi.runtime.serving.stand_in import serving_agent
from oribi.runtime.steering import agent_at
from oribi.settings import fill_in
from oribi.specs import Spec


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
        learner, clock = self.components.learner, self.components.steering.clock
        env = LiveEnv(self.record, self.source, self.running)
        return TrainedModel(self.serving, learner.params(), clock, learner.reward_scale(), env)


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
    """The same for runs on a JAX env that differ only in their seeds, folders and float settings, and share a loop."""
    given = [_checked(Config(agent, Network() if network is None else network, settings)) for agent, settings in runs]
    stored = [RunFolder(each.run.out).stored_run() if each.run.out else None for each in given]
    inherited = [
        records.inherited_settings(record, each.run) if record else None
        for record, each in zip(stored, given, strict=True)
    ]
    source = _find_source(env, given[0], stored[0])
    env_record = describe_env(source)  # Making an env may change what its factory has captured.
    hosts = _claim_hardware(fill_in(given[0].run, inherited[0]["run"] if inherited[0] else {}), source, signal)
    source, spec = _examine(source, given[0].run, stored[0])
    env_record["env"]["width"] = source.width
    of_first_weights = None if all(stored) else settings_of_first_weights(given[0].run)
    configs = [
        resolve(each, earlier, source, spec, of_first_weights) for each, earlier in zip(given, inherited, strict=True)
    ]
    refuse_other_differences(configs)
    if configs[0].run.wandb_project:
        require_wandb()
    model = _build_model(configs[0], given[0].network, spec)
    layout, all_components, memory_use = _assemble(configs, given[0].run, model, source, hosts)
    if not all(stored):  # A stored run goes on as it began.
        check_agreement(model)
    with blaming(configs[0].agent):
        serving = Serving(model, serving_agent(agent_at(configs[0].agent, 0), model))

    experiments = []
    for own, config, earlier, components in zip(given, configs, stored, all_components, strict=True):
        config = config._replace(network=model.network)
        ever_given = given_names(own).union(earlier.given or () if earlier else ())
        record = records.describe_run(config, ever_given, env_record, serving, layout)
        if own.run.out and earlier:
            refuse_conflicts(earlier, record, RunFolder(own.run.out).path)
            record = record.model_copy(update={"starts": earlier.starts})
        experiments.append(Experiment(config, source, model, layout, components, serving, memory_use, record))
    warn_of_idle_settings(given[0], experiments[0].config, spec, source.idle_settings(layout.workers))
    warn_of_unused_hardware(given[0], experiments[0].config, layout)
    return experiments


def _claim_hardware(settings: RunSettings, source: EnvSource, signal: Callable[[], int]) -> Hosts:
    """It comes before the env is made, since a JAX env starts JAX, which fixes its devices and hosts."""
    if source.is_pure and not settings.devices:
        simulate_devices(usable_cores(), asked=False)
    else:
        simulate_devices((settings.devices or 1) + settings.actor_devices, asked=True)
    with (
        deterministic_kernels() if settings.deterministic else contextlib.nullcontext(),
        starting_with(WITHOUT_TILED_EMITTER) if source.is_pure else contextlib.nullcontext(),
    ):
        return join_hosts(settings, signal)


def _assemble(
    configs: list[Config], given: RunSettings, model: BuiltModel, source: EnvSource, hosts: Hosts
) -> tuple[Layout, Sequence[Components], dict[str, int]]:
    """Without jit, a JAX env is stepped from an actor's thread like any other."""
    agent, _, settings = configs[0]
    if source.is_pure and settings.jit:
        refuse_idle_settings(given, source.name)
        return assemble_compiled([(config.agent, config.run) for config in configs], model, source, hosts)
    if len(configs) > 1:
        raise OribiError(f"train_seeds needs a JAX env and jit. For many runs on {source.name}, use oribi sweep.")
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


def _examine(source: EnvSource, settings: RunSettings, stored: Record | None) -> tuple[EnvSource, Spec]:
    """A stored run keeps the guesses that it was trained with."""
    earlier = records.stored_spec(stored) if stored else None
    source, spec = (source.for_policy(earlier) if earlier else source).examine(in_process=settings.workers == 0)
    return source, with_roles(spec.with_guesses_of(earlier) if earlier else spec, settings.observe_as)
