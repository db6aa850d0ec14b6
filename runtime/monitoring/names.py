"""The names in a report that Oribi gives a meaning, and that nothing else may therefore take."""

_COUNTS = ("step", "episodes", "updates", "skipped_updates", "env_restarts", "replay_size")
_TIMES = ("seconds", "steps_per_second", "actor_wait", "learner_wait", "policy_lag")
_RESULTS = ("episode_return", "episode_length", "evaluation_return", "evaluation_capped", "loss", "gradient_norm")
_DIAGNOSTICS = ("explained_variance", "reward_rms", "value_rms", "dormant_units")
_GROUPS = ("info", "setting", "agent", "task", "evaluation_info", "fleet")
_MOVED = "agent/"


def is_reserved(name: str) -> bool:
    """Whether it is one of those, or lies in a group of Oribi's such as info/."""
    start, slash, _ = name.partition("/")
    return start in _COUNTS + _TIMES + _RESULTS + _DIAGNOSTICS or (bool(slash) and start in _GROUPS)


def reported_name(name: str) -> str:
    """Where a metric of an agent's own is reported."""
    return _MOVED + name if is_reserved(name) else name


def agents_name(reported: str) -> str:
    """The inverse of `reported_name`."""
    return reported.removeprefix(_MOVED)
