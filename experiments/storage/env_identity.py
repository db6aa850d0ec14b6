"""The identity of an env, by which resuming, evaluation and reports tell whether two envs are the same."""

import dataclasses
import functools
import itertools
import json
import platform
from collections.abc import Iterable
from typing import Any

from oribi.envs.lookup import list_tasks
from oribi.envs.source import EnvSource
from oribi.envs.wrappers import Wrapper, name_of
from oribi.experiments.storage.record import Argument, Record, TaskRecord, WrapperRecord
from oribi.experiments.storage.recording.captures import Captures, bound_arguments
from oribi.experiments.storage.recording.digests import digest
from oribi.experiments.storage.recording.env_arguments import UNSTORABLE, encode_argument, is_complete, plain_json

# Two entries among the captured values, as in `Captures`. Changed code may resume a run, but a changed lambda may not.
CODE, LAMBDAS = "<code>", "<lambda>"
_LONGEST_SHOWN = 60  # characters


@dataclasses.dataclass(frozen=True)
class EnvIdentity:
    """One task of a run.

    Attributes:
        arguments: the `env_kwargs` and a partial's arguments, which count alike.
        captured: what the env's maker, and the functions among its arguments and wrappers, carry with them. None for a
            run that is older than this entry.
    """

    name: str
    backend: str
    atari_protocol: str | None
    arguments: dict[str, Argument]
    wrappers: list[WrapperRecord]
    captured: dict[str, Argument] | None


def named_tasks(record: Record) -> list[tuple[str, TaskRecord]]:
    """Each of a run's tasks with its name. An older record has only the names."""
    known = itertools.chain(record.env.tasks, itertools.repeat(TaskRecord()))
    return list(zip(list_tasks(record.env.name), known, strict=False))


def identities(record: Record) -> list[EnvIdentity]:
    """The identity of each of a run's tasks."""
    env, found = record.env, []
    kwargs = {
        name: argument.model_copy(update={"shown": _shown(record.env_kwargs[name], argument.digest)})
        for name, argument in record.env_data.items()
    }
    for name, task in named_tasks(record):
        captured = None if task.captured is None else _merge(task.captured, env.captured)
        found.append(
            EnvIdentity(name, env.backend, env.atari_protocol, task.arguments | kwargs, env.wrappers, captured)
        )
    return found


def describe_env(source: EnvSource) -> dict[str, Any]:
    """The entries `env`, `env_kwargs` and `env_data` of a record. Call it before the first env is made."""
    captures = Captures()
    # The digests of arguments know a function by its name alone, so what it has captured is recorded beside them.
    parts = {f"env_kwargs[{name!r}]": value for name, value in source.kwargs.items() if not encode_argument(value)}
    parts |= {f"wrappers[{number}]": wrapper for number, wrapper in enumerate(source.wrappers)}
    captured = {name: _digest_only(captures.digest(value)) for name, value in parts.items()}
    env = {
        "name": source.name,
        "backend": source.backend,
        "atari_protocol": source.atari_protocol,
        "wrappers": [_describe_wrapper(wrapper) for wrapper in source.wrappers],
        "tasks": [describe_task(task).model_dump(exclude_unset=True) for task in source.tasks.values() or [source]],
        "captured": {
            name: each.model_dump(exclude_unset=True) for name, each in (captured | _code_in(captures)).items()
        },
    }
    data = {name: {"digest": digest(value), **encode_argument(value)} for name, value in source.kwargs.items()}
    return {"env": env, "env_kwargs": source.kwargs, "env_data": data}


def describe_task(source: EnvSource) -> TaskRecord:
    """The arguments and captured values of the maker of a single task."""
    captures = Captures()

    def describe(value: Any, is_kept: bool) -> Argument:
        own, encoded = captures.digest(value), plain_json(encode_argument(value))
        readable = plain_json(value) if encoded else {UNSTORABLE: getattr(value, "__name__", type(value).__name__)}
        return Argument(digest=own, shown=_shown(readable, own), **(encoded if is_kept else {}))

    arguments = {name: describe(value, True) for name, value in bound_arguments(source.maker).items()}
    captured = {name: describe(value, False) for name, value in captures.of_maker(source.maker).items()}
    return TaskRecord(arguments=arguments, captured=captured | _code_in(captures))


def env_differences(stored: Record, wanted: Record) -> list[str]:
    """How the env of a stored run differs from the one that is wanted, in a line for each difference."""
    before, now = _outline(stored), _outline(wanted)
    if lines := [f"{name}: {before[name]!r} there, {now[name]!r} here" for name in before if before[name] != now[name]]:
        return lines
    for old, new in zip(identities(stored), identities(wanted), strict=True):
        # An older record has no arguments of partials to compare with, and the oldest have only JSON.
        names = [name for name in old.arguments | new.arguments if old.captured is not None or name in wanted.env_data]
        plain = [name for name in stored.env_data if not stored.env_data[name].digest and name in wanted.env_kwargs]
        alike = [name for name in plain if digest(stored.env_kwargs[name]) == digest(wanted.env_kwargs[name])]
        lines += differences(old.arguments, new.arguments, [name for name in names if name not in alike])
        lines += captured_differences(stored, old.captured, new.captured)
    return list(dict.fromkeys(lines))


def differences(old: dict[str, Argument], new: dict[str, Argument], names: Iterable[str]) -> list[str]:
    """A line for each of the names under which the two hold different values."""
    lines = []
    for name in names:
        before, now = old.get(name), new.get(name)
        if not (before and now and before.digest == now.digest):
            there, here = ("absent" if each is None else repr(each.shown) for each in (before, now))
            lines.append(f"the env's {name}: {there} there, {here} here")
    return lines


def captured_differences(stored: Record, old: dict[str, Argument] | None, new: dict[str, Argument] | None) -> list[str]:
    """A line for each captured value that is not as in a stored run, as far as that can be known."""
    if old is None or new is None:
        return []
    ignored = (CODE,) if has_this_python(stored) else (CODE, LAMBDAS)
    # A variable that only one of them reads comes with a change to the code.
    return differences(old, new, [name for name in old if name in new and name not in ignored])


def has_this_python(stored: Record) -> bool:
    """Whether a run's digests of instructions compare with this process's. Each version of Python has its own."""
    python = stored.starts[-1].versions.get("python") if stored.starts else None
    return not python or python.split(".")[:2] == list(platform.python_version_tuple()[:2])


def _outline(record: Record) -> dict[str, Any]:
    env = record.env
    wrappers = [f"{wrapper.name} ({wrapper.digest[:6]})" for wrapper in env.wrappers]
    return {"env": env.name, "backend": env.backend, "atari_protocol": env.atari_protocol, "wrappers": wrappers}


def _describe_wrapper(wrapper: Wrapper) -> dict[str, Any]:
    bound = (wrapper.args, wrapper.keywords) if isinstance(wrapper, functools.partial) else ((), {})
    return {"name": name_of(wrapper), "digest": digest(bound), **encode_argument(bound)}


def _code_in(captures: Captures) -> dict[str, Argument]:
    gathered = {CODE: captures.code, LAMBDAS: captures.lambdas}
    return {name: _digest_only(digest(code)) for name, code in gathered.items() if code}


def _digest_only(own: str) -> Argument:
    return Argument(digest=own, shown=own[:6])


def _merge(of_task: dict[str, Argument], of_run: dict[str, Argument]) -> dict[str, Argument]:
    """Both may have gathered code, which then counts together."""
    both = {name: digest([of_task[name].digest, of_run[name].digest]) for name in of_task if name in of_run}
    return of_task | of_run | {name: _digest_only(own) for name, own in both.items()}


def _shown(plain: Any, own_digest: str | None) -> Any:
    """Short data stands for itself. Anything else is shown by its kind and the start of its digest."""
    if is_complete(plain) and len(json.dumps(plain)) <= _LONGEST_SHOWN:
        return plain
    kind = plain.get(UNSTORABLE, "data") if isinstance(plain, dict) else "data"
    return f"{kind}-{(own_digest or digest(plain))[:6]}"
