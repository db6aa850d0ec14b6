"""How many devices a compiled loop uses."""

from oribi.agents import Agent
from oribi.envs.source import EnvSource
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.runtime.compiled.batching.lanes import Lanes
from oribi.runtime.hardware.hosts import Hosts
from oribi.runtime.hardware.layout import Layout, lay_out
from oribi.runtime.hardware.machine import usable_cores
from oribi.runtime.hardware.placement import is_light
from oribi.runtime.hardware.platform import find_platform
from oribi.runtime.settings import RuntimeSettings

_FEWEST_STEPS_PER_CORE = 256  # in a batch. With fewer, waiting for the other cores takes longer than the work.
# Settings that have no meaning here, each with the values that say nothing against how the loop runs.
_ONLY = {"workers": (None, 0), "actors": (None, 1), "actor_devices": (0,), "remote_actors": (0,), "pacing": ("fixed",)}


def refuse_idle_settings(given: RuntimeSettings, env_name: str) -> None:
    """Raises if the user has asked for what only actors outside the loop can do."""
    for name, harmless in _ONLY.items():
        if name in given.model_fields_set and getattr(given, name) not in harmless:
            raise OribiError(
                f"{name}={getattr(given, name)!r} has no meaning for {env_name}: a JAX env is stepped on the learner's "
                "devices, inside its compiled loop. Leave it out. To divide the work, set devices."
            )


def lay_out_lanes(
    settings: RuntimeSettings, agent: Agent, source: EnvSource, model: BuiltModel, hosts: Hosts, runs: int
) -> tuple[Layout, Lanes]:
    """One run is divided among the devices, by whole lanes and minibatches. Of several, each device takes some."""
    if runs > 1 and hosts.count > 1:
        raise OribiError("train_seeds runs on one host. Give each host some of the seeds, and num_hosts=1.")
    batch_size = hosts.share(agent.batch_size, "batch_size")
    lanes = Lanes.plan(agent, hosts.share(settings.num_envs, "num_envs"), batch_size)
    platform = find_platform()
    most = len(platform.devices) if platform.accelerated else min(len(platform.devices), usable_cores())
    if runs > 1:
        devices = min(settings.devices or most, runs)
    else:
        _, minibatches = agent.passes()
        even = [n for n in range(2, lanes.count + 1) if lanes.count % n == 0 and batch_size // n % minibatches == 0]
        if not platform.accelerated:
            most = min(most, batch_size * agent.unroll_length // _FEWEST_STEPS_PER_CORE)
        elif is_light(model, lanes.num_envs):
            most = 1
        most = int(hosts.gather(most=most)["most"].min())
        devices = settings.devices or max([1, *(n for n in even if n <= most)])
        if devices not in (1, *even):
            raise OribiError(
                f"With a JAX env, each device needs an equal share of num_envs={settings.num_envs} and of every "
                f"minibatch of batch_size={agent.batch_size}. Change those, or choose devices from {[1, *even]}."
            )
    return lay_out(settings.replace(devices=devices, actors=1, pacing="fixed"), agent, source, model, hosts), lanes
