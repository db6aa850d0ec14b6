"""From what the user said to a run that is ready to start. Each step uses only the results of those before it."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

from oribi.agents import Agent
from oribi.envs.lookup import find_env, list_tasks
from oribi.envs.source import EnvSource
from oribi.envs.spaces.roles import with_roles
from oribi.errors import OribiError
from oribi.experiments import presets
from oribi.experiments.logs.wandb_log import require_wandb
from oribi.experiments.settings.idle import warn_of_idle_settings
from oribi.experiments.settings.owners import Config, given_names
from oribi.experiments.settings.resolve import meet_needs, resolve
from oribi.experiments.settings.run import RunSettings
from oribi.experiments.storage import records
from oribi.experiments.storage.conflicts import refuse_conflicts
from oribi.experiments.storage.env_arguments import stored_arguments
from oribi.experiments.storage.provenance import earlier_starts
from oribi.experiments.storage.recipes import LiveRecipe
from oribi.experiments.storage.records import Record
from oribi.experiments.storage.run_folder import RunFolder
from oribi.networks import Network
from oribi.networks.agreement import check_agreement
from oribi.networks.built_model import BuiltModel
from oribi.networks.needs import spaces_of
from oribi.runtime.assembly import Components, assemble
from oribi.runtime.blame import blaming
from oribi.runtime.hardware.cluster import join_hosts
from oribi.runtime.hardware.layout import Layout, lay_out
from oribi.runtime.hardware.platform import simulate_devices
from oribi.runtime.serving.player import TrainedModel
from oribi.runtime.serving.serving import Serving
from oribi.runtime.serving.stand_in import serving_agent
from oribi.runtime.steering import agent_at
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
        env = LiveRecipe(self.record, self.source, self.running).with_env()
        return TrainedModel(self.serving, learner.params(), clock, learner.reward_scale(), env)


def set_up(
    agent: Agent, env: Any, network: Network | None, settings: RunSettings, signal: Callable[[], int] = lambda: 0
) -> Experiment:
    """Names the env, reads its spaces, resolves the settings, builds the network and traces the agent.

    `signal` returns the number of any signal that has asked for a stop.
    """
    given = _checked(Config(agent, Network() if network is None else network, settings))
    folder = RunFolder(settings.out) if settings.out else None
    stored = folder.stored_run() if folder else None
    source, spec = _examine(_find_source(env, given, stored), settings, stored)
    config = resolve(given, records.inherited_settings(stored) if stored else None, source, spec)
    if config.run.wandb_project:
        require_wandb()
    simulate_devices((config.run.devices or 1) + config.run.actor_devices)
    hosts = join_hosts(config.run, signal)
    model = _build_model(config, given.network, spec)
    config = config._replace(network=model.network)
    layout = lay_out(config.run, config.agent, source, model, hosts)
    components, memory_use = assemble(config.agent, model, source, layout, config.run)
    if not stored:  # A stored run goes on as it began.
        check_agreement(model)
    with blaming(config.agent):
        serving = Serving(model, serving_agent(agent_at(config.agent, 0), model))

    ever_given = given_names(given).union(stored.get("given", ()) if stored else ())
    record = records.describe_run(config, ever_given, source, serving, layout)
    if folder and stored:
        refuse_conflicts(stored, record, folder.path)
        record["starts"] = earlier_starts(stored)
    warn_of_idle_settings(given, config, spec, source.idle_settings(layout.workers))
    return Experiment(config, source, model, layout, components, serving, memory_use, record)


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
    backend, kwargs = settings.backend, settings.env_kwargs
    if stored:
        tasks = list_tasks(env)
        are_names = all(isinstance(task, str) for task in tasks)
        another_env = are_names and tasks != list_tasks(stored["env"]["name"])  # It is refused later, for that reason.
        kwargs = kwargs if another_env else stored_arguments(stored, kwargs, exact=True)
        usual_protocol = stored["env"]["atari_protocol"]
        if backend == "auto" and are_names and not another_env:
            backend = stored["env"]["backend"]
    elif settings.preset:  # A preset that is chosen by the env's spaces cannot have a protocol.
        usual_protocol = presets.preset_table(settings.preset, type(given.agent)).get("atari_protocol")
    source = find_env(
        env, kwargs, backend, settings.atari_protocol, usual_protocol=usual_protocol, wrappers=settings.wrappers
    )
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
