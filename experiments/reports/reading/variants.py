"""Telling apart the envs, and the methods, that go by one name. What differs is known only with all runs at hand."""

import collections
import dataclasses
import re
from collections.abc import Callable, Hashable, Iterable

from oribi.experiments.reports.reading.runs import StoredRun, Value
from oribi.experiments.reports.text import show_pairs, show_value
from oribi.experiments.storage.env_identity import CODE, LAMBDAS
from oribi.experiments.storage.recording.digests import digest

Values = dict[str, Value]
_SEED = re.compile(r"(^|[.'_])seed('])?$")  # as in seed, env_seed, args.seed and config['seed']
_UNKNOWN = Value("", "unknown")


def tell_variants_apart(runs: list[StoredRun]) -> list[StoredRun]:
    """Fills in each run's `Task.env_kwargs`, `Task.variant` and `variant`, and the set of tasks among its settings."""
    runs = _within(runs, lambda run: run.task, _name_arguments)
    # Code comes second, so that a title shows it only where nothing more readable tells two tasks apart.
    runs = _within(runs, lambda run: run.task, lambda group: _name_variants(group, _captured_values(group)))
    runs = _within(runs, lambda run: run.task, lambda group: _name_variants(group, _env_code(group)))
    runs = _within(runs, lambda run: run.folder, _name_set_of_tasks)
    runs = _within(runs, lambda run: run.algorithm, lambda group: _name_code(group, "agent"))
    runs = _within(runs, _modules, lambda group: _name_code(group, "network"))
    return _within(runs, lambda run: (run.task, run.method), _name_changes)


def _within(
    runs: list[StoredRun],
    key: Callable[[StoredRun], Hashable],
    change: Callable[[list[StoredRun]], Iterable[StoredRun]],
) -> list[StoredRun]:
    """Applies `change` to each group of runs with one key. The result is in the order of the folders."""
    groups = collections.defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return sorted((run for group in groups.values() for run in change(group)), key=lambda run: run.folder)


def _name_arguments(runs: list[StoredRun]) -> Iterable[StoredRun]:
    for run, texts in zip(runs, _texts(_without_seeds(runs, [run.arguments for run in runs])), strict=True):
        yield dataclasses.replace(run, task=dataclasses.replace(run.task, env_kwargs=show_pairs(texts)))


def _name_variants(runs: list[StoredRun], tables: list[Values]) -> Iterable[StoredRun]:
    for run, own in zip(runs, _differences(tables), strict=True):
        variant = f"{run.task.variant} {own}".strip()
        yield dataclasses.replace(run, task=dataclasses.replace(run.task, variant=variant))


def _captured_values(runs: list[StoredRun]) -> list[Values]:
    """What each env captured, other than code. An older run's values are unknown, and stand apart if others' differ."""
    tables = [{name: x for name, x in (run.captured or {}).items() if name not in (CODE, LAMBDAS)} for run in runs]
    tables = _without_seeds(runs, tables)
    known = [table for run, table in zip(runs, tables, strict=True) if run.captured is not None] or [{}]
    shared = {name: value for name, value in known[0].items() if all(table.get(name) == value for table in known)}
    unknown = shared | {"variant": _UNKNOWN} if any(_differences(known)) else known[0]
    return [unknown if run.captured is None else table for run, table in zip(runs, tables, strict=True)]


def _env_code(runs: list[StoredRun]) -> list[Values]:
    """An older run has only one hash for its env's file and a partial's arguments together. An id has no partial."""
    if any(run.captured is None for run in runs):
        return _code(runs, "env" if ":" in runs[0].task.env else "env class", "code")
    hashes = [[run.code("env class"), *((run.captured or {}).get(name) for name in (CODE, LAMBDAS))] for run in runs]
    if any(own[0] is None for own in hashes):
        hashes = [own[1:] for own in hashes]
    return [{"code": Value(digest(own), digest(own)[:6])} for own in hashes]


def _name_set_of_tasks(tasks: list[StoredRun]) -> Iterable[StoredRun]:
    """The other tasks are part of the method, so it stays apart from runs on one task and on other sets of them."""
    names = [run.share.name for run in tasks if run.share]
    details = [run.task.env_kwargs + run.task.variant for run in tasks]
    together = {"tasks": f"{len(names)}-{digest(names + (details if len(set(details)) > 1 else []))[:4]}"}
    for run in tasks:
        given = (run.given or frozenset()) | {"tasks"}
        yield dataclasses.replace(run, settings=run.settings | together, given=given) if run.share else run


def _modules(run: StoredRun) -> str:
    return show_value([run.settings.get(name) for name in ("torso", "memory", "head")])


def _name_code(runs: list[StoredRun], part: str) -> Iterable[StoredRun]:
    """The hash of a class alone ignores comments and the rest of its file, but older runs lack it."""
    key = f"{part} class" if all(run.code(f"{part} class") is not None for run in runs) else part
    return _add_to_method(runs, _code(runs, key, f"{part}_code"))


def _name_changes(runs: list[StoredRun]) -> Iterable[StoredRun]:
    return _add_to_method(runs, [{"changes": run.changes} for run in runs])


def _add_to_method(runs: list[StoredRun], tables: list[Values]) -> Iterable[StoredRun]:
    for run, own in zip(runs, _differences(tables), strict=True):
        yield dataclasses.replace(run, variant=f"{run.variant} {own}".strip())


def _code(runs: list[StoredRun], key: str, name: str) -> list[Values]:
    """A run that recorded no hash goes with the others, if they agree."""
    found = [run.code(key) for run in runs]
    known = set(found) - {None}
    unknown = known.pop() if len(known) == 1 else None
    return [{name: own or unknown or _UNKNOWN} for own in found]


def _without_seeds(runs: list[StoredRun], tables: list[Values]) -> list[Values]:
    """A value that is named like a seed is no part of the task, if it is every run's own seed."""
    seeds = {
        name
        for name in filter(_SEED.search, set().union(*tables))
        if all(own[name].shown == str(run.seed) for run, own in zip(runs, tables, strict=True) if name in own)
    }
    return [{name: value for name, value in table.items() if name not in seeds} for table in tables]


def _texts(tables: list[Values]) -> list[dict[str, str]]:
    """The tables with a text for each value. Equal values get one text, and different values never do."""
    shown: dict[str, dict[str, str]] = collections.defaultdict(dict)  # by name and digest
    for table in tables:
        for name, value in table.items():
            shown[name].setdefault(value.digest, value.shown)

    def text(name: str, value: Value) -> str:
        own = shown[name][value.digest]
        return own if list(shown[name].values()).count(own) == 1 else f"{own}-{value.digest[:6]}"

    return [{name: text(name, value) for name, value in table.items()} for table in tables]


def _differences(tables: list[Values]) -> list[str]:
    """For each table, as pairs, those of its values that not all tables share."""
    texts = _texts(tables)
    differing = {name for name in set().union(*texts) if len({own.get(name) for own in texts}) > 1}
    return [show_pairs({name: text for name, text in own.items() if name in differing}) for own in texts]
