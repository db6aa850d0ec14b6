"""From what the user said to resolved settings: theirs first, then the stored run's, then the preset's."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax

from oribi.agents import Agent
from oribi.envs.backends.pool.registry import is_cheap
from oribi.envs.lookup import find_env
from oribi.errors import OribiError
from oribi.experiments import presets
from oribi.experiments.cli import allocator
from oribi.experiments.logs.wandb_log import require_wandb
from oribi.experiments.settings.idle import warn_of_idle_settings
from oribi.experiments.settings.run import FIXED_FOR_A_RUN, RunSettings
from oribi.experiments.storage import records
from oribi.experiments.storage.run_folder import RunFolder
from oribi.networks import Network
from oribi.runtime.blueprint import Blueprint
from oribi.runtime.hosts import join_hosts
from oribi.runtime.placement import simulate_devices
from oribi.settings import fill_in


@dataclasses.dataclass(frozen=True)
class Plan:
    blueprint: Blueprint
    settings: RunSettings
    record: dict[str, Any]  # what settings.json holds


def make_plan(agent: Agent, env: Any, network: Network | None, given: RunSettings) -> Plan:
    network = Network() if network is None else network
    if not isinstance(agent, Agent):
        raise OribiError(f"The first argument must be an agent, such as oribi.Impala(), but it is {agent!r}.")
    if not isinstance(network, Network):
        raise OribiError(f"network must be an oribi.Network, such as oribi.Network(torso=...), but it is {network!r}.")
    if given.wandb_project:
        require_wandb()
    stored = RunFolder(given.out).stored_run() if given.out else None
    stored_env = stored["env"] if stored else {}
    same_env = isinstance(env, str) and stored_env.get("name") == env
    backend = stored_env["backend"] if same_env and given.backend == "auto" else given.backend
    source = find_env(env, given.env_kwargs, backend, given.atari_protocol)
    if not (source.backend == "envpool" and is_cheap(source.name)):
        allocator.share_one_arena()
    spec = source.read_spec(in_process=given.workers == 0)

    inherited = {name: stored["run"][name] for name in (*FIXED_FOR_A_RUN, "steps")} if stored else {}
    name = given.preset or inherited.get("preset") or presets.env_family(source, spec)
    preset = presets.preset_for(name, agent, network, spec) | {"preset": name}
    protocol = given.atari_protocol or stored_env.get("atari_protocol") or preset.get("atari_protocol")
    if source.backend == "envpool" and source.atari_protocol and protocol not in (None, source.atari_protocol):
        source = dataclasses.replace(source, atari_protocol=protocol)
        spec = source.read_spec(in_process=True)
    if "actors" in preset:
        preset["actors"] = min(preset["actors"], fill_in(given, preset).num_envs)
    if stored:
        inherited |= records.reusable_settings(stored)

    settings = fill_in(given, preset | inherited)
    # A setting that is newer than a stored run stays at its default, which is how that run was trained.
    below = inherited if stored else preset
    resolved_agent, resolved_network = fill_in(agent, below), fill_in(network, below)
    simulate_devices(settings)
    hosts = join_hosts(settings)
    # Only rank 0 fills the cache, and under jax 0.12 CPU hosts hang when it alone starts from cached code.
    if settings.compilation_cache and hosts.count == 1:
        _enable_compilation_cache()
    blueprint = Blueprint(resolved_agent, resolved_network, source, spec, settings, hosts)
    named = {name for group in (agent, network, given) for name in group.model_fields_set}
    record = records.describe_run(blueprint, settings, named.union(stored.get("given", ()) if stored else ()))
    if stored:
        records.refuse_conflicts(stored, record, settings)
    warn_of_idle_settings(blueprint, settings, named)
    return Plan(blueprint, settings, record)


def _enable_compilation_cache() -> None:
    if not jax.config.values["jax_compilation_cache_dir"]:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(home / "oribi"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
