"""Keeping a preset's values the same while a sweep varies a setting, such as `memory`, on which they depend."""

from typing import Any

from oribi.envs.lookup import find_env
from oribi.envs.source import EnvSource
from oribi.envs.spaces.roles import with_roles
from oribi.experiments.settings.owners import Config, flatten, given_names
from oribi.experiments.settings.resolve import resolve
from oribi.specs import Spec


class HeldPresets:
    """Works out what presets would choose. That takes an env's spaces, so it makes each env once."""

    def __init__(self) -> None:
        self._examined: dict[str, tuple[EnvSource, Spec]] = {}

    def values_to_hold(self, config: Config, first: Config, env: str) -> dict[str, Any]:
        """What a run with `config` must be given, by full name, for its other settings to be those of `first`."""
        if config is first:
            return {}
        own, wanted, given = self._resolved(config, env), self._resolved(first, env), given_names(config)
        return {name: value for name, value in wanted.items() if name not in given and own[name] != value}

    def _resolved(self, config: Config, env: str) -> dict[str, Any]:
        run = config.run
        key = repr((env, run.env_kwargs, run.wrappers, run.backend, run.atari_protocol))
        if key not in self._examined:
            source = find_env(env, run.env_kwargs, run.backend, run.atari_protocol, wrappers=run.wrappers)
            self._examined[key] = source.examine(in_process=run.workers == 0)
        source, spec = self._examined[key]
        resolved = resolve(config, None, source, with_roles(spec, run.observe_as))
        by_owner = {owner: dict(settings) for owner, settings in resolved._asdict().items()}
        return flatten(by_owner, type(config.agent).model_fields)
