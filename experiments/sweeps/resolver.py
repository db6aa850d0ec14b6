"""The settings that a sweep's runs will have once their preset is applied, worked out before any run starts."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from oribi.envs.lookup import find_env
from oribi.envs.source import EnvSource
from oribi.envs.spaces.roles import with_roles
from oribi.errors import OribiError
from oribi.experiments.settings.groups import Groups
from oribi.experiments.settings.idle import check_idle_settings, idle_settings
from oribi.experiments.settings.named import build_config
from oribi.experiments.settings.owners import Config, flatten
from oribi.experiments.settings.resolve import resolve
from oribi.specs import Spec


class Resolver:
    """Resolves configs as their runs will. That takes an env's spaces, so it makes each env once."""

    def __init__(self) -> None:
        self._examined: dict[str, tuple[EnvSource, Spec]] = {}

    def with_held_preset(self, values: dict[str, Any], groups: Groups, first: Config, env: str) -> dict[str, Any]:
        """`values` with those added that make the run's other settings equal to the resolved ones of `first`."""
        wanted, held = all_values(self._resolve(first, env)[0]), dict[str, Any]()
        while True:  # A preset fits some sizes to others, so holding one value may move another.
            given = build_config(values | held, groups)
            config, spec = self._resolve(given, env)
            free = {name: value for name, value in all_values(config).items() if name not in values | held}
            if not (differing := {name: wanted[name] for name in free if free[name] != wanted[name]}):
                break
            held |= differing
        try:
            check_idle_settings(given, config, spec, of_the_env={}, tolerated=())
        except OribiError:  # The run would refuse values that cannot act in it, and it is the same without them.
            held = {name: value for name, value in held.items() if name not in idle_settings(config, spec)}
        return values | held

    def refuse_if_always_idle(self, name: str, runs: Iterable[tuple[Config, str]]) -> None:
        """Raises if a varied setting acts in none of the runs, each of which is a config with its env."""
        reason = None
        for given, env in runs:
            try:
                reason = idle_settings(*self._resolve(given, env)).get(name)
            except OribiError:  # That run will fail with the reason, and must not stop the others.
                return
            if not reason:
                return
        if reason:
            raise OribiError(f"{name} has no effect {reason}, so its values would all give the same run. Remove it.")

    def _resolve(self, given: Config, env: str) -> tuple[Config, Spec]:
        run = given.run.replace(out=Path())  # Each run of a sweep has a folder.
        key = repr((env, run.env_kwargs, run.wrappers, run.backend, run.atari_protocol))
        if key not in self._examined:
            source = find_env(env, run.env_kwargs, run.backend, run.atari_protocol, wrappers=run.wrappers)
            self._examined[key] = source.examine(in_process=run.workers == 0)
        source, spec = self._examined[key]
        spec = with_roles(spec, run.observe_as)
        return resolve(given._replace(run=run), None, source, spec), spec


def all_values(config: Config) -> dict[str, Any]:
    """Every setting of a config, by its full name."""
    by_owner = {owner: dict(settings) for owner, settings in config._asdict().items()}
    return flatten(by_owner, type(config.agent).model_fields)
