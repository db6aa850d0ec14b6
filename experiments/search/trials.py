"""What a search consists of: its file, and its trials.

A search file is a sweep file of one agent on one env, with ranges under [vary] and a table [search]. The trials are
stored in search.json, from which a search resumes.
"""

import dataclasses
import itertools
import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic

from oribi.errors import OribiError, first_line
from oribi.experiments.flags import Schema, Setting, Values
from oribi.experiments.jobs import Job
from oribi.experiments.storage.run_folder import replacing
from oribi.experiments.sweep import Resolver, TomlTable, floats_to_check, list_jobs, read_axes, reading
from oribi.experiments.terminal import say
from oribi.settings import Count, PositiveCount, Settings

TRIALS_FILE, TRIALS_FOLDER = "search.json", "trials"
_FORMAT = 1
_OWN_KEYS = ("agents", "envs", "seeds", "vary", "search")
_FOR_SWEEPS_ALONE = ("group", "name", "hold_preset")
_MAY_CHANGE = ("trials", "trials_at_once", "fresh_seeds")  # when a search is resumed
_OF_SCORING = {"search.metric", "search.minimize"}  # No run depends on these.
_EXAMPLE_RANGE = "{ low = 1e-4, high = 1e-2, log = true }"


class SearchSettings(Settings):
    """The settings of the search itself, which stand under [search]."""

    method: Literal["tpe", "random", "population"] = "tpe"
    """tpe draws settings near those that did well, random draws anywhere, and population changes them in training."""
    trials: Annotated[PositiveCount, pydantic.Field(le=10_000)] = 20
    """Settings to try, or the members of a population."""
    metric: str = "episode_return"
    """The key of metrics.jsonl whose latest value is a run's score."""
    minimize: bool = False
    """Take a lower score for a better one."""
    stages: Annotated[PositiveCount, pydantic.Field(le=1_000)] = 5
    """Equal parts of a run. Trials are compared after each."""
    prune: bool = True
    """Stop a trial that is behind the median of the finished ones. Not for a population."""
    trials_at_once: PositiveCount = 4
    """Trials that are drawn together, and whose runs train side by side. Not for a population."""
    factor: Annotated[float, pydantic.Field(gt=1)] = 1.2
    """By how much a population multiplies or divides a setting that has a logarithmic range."""
    fresh_seeds: Annotated[Count, pydantic.Field(le=10_000)] = 3
    """New seeds on which the winner is trained again, for its reported score."""
    seed: Count = 0
    """Seed of the search's own draws."""

    @classmethod
    def _title(cls) -> str:
        return "[search]"


class Range(Settings):
    """A range of numbers from `low` to `high`, both included."""

    low: float
    high: float
    log: bool = False

    @pydantic.model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low should be below high")
        if self.log and self.low <= 0:
            raise ValueError("with log = true, low should be above 0")
        return self

    @classmethod
    def _title(cls) -> str:
        return "its range"


class IntegerRange(Range):
    """A range of integers."""

    low: int
    high: int


Variation = Range | list[Any]  # a setting's range, or its choices


@dataclasses.dataclass(frozen=True)
class Search:
    """The contents of a search file: one agent on one env, with some settings fixed and some varied."""

    root: Path
    agent: str
    env: str
    seeds: list[int]
    fixed: Values  # as a TOML file has them
    varied: dict[str, Variation]
    settings: SearchSettings

    def job(self, values: Values, seed: int, **fields: Any) -> Job:
        """The job of a run with those varied settings, and other `fields` of `Job`. Raises if they are not valid."""
        table = {"agents": [self.agent], "envs": [self.env], "seeds": [seed], **self.fixed, **values}
        (job,) = list_jobs(self.root, table)
        # A draw from a range is hardly ever its lower end, which may be 0.
        ends = {name: [each.high] if isinstance(each, Range) else each for name, each in self.varied.items()}
        return dataclasses.replace(job, varied_floats=floats_to_check(self.agent, ends), **fields)

    def run_folder(self, trial: "Trial", seed: int) -> Path:
        """The folder of a trial's run with that seed."""
        return self.root / TRIALS_FOLDER / str(trial.number) / f"seed{seed}"

    def merit(self, trial: "Trial") -> tuple[int, float]:
        """A key that sorts better trials higher: first by how far they have come, and then by their score."""
        score = trial.scores[-1] if trial.scores else 0.0
        return len(trial.scores), -score if self.settings.minimize else score

    def definition(self) -> dict[str, Any]:
        """All that must stay the same for trials to be comparable, as JSON data."""
        own = {f"search.{name}": value for name, value in self.settings if name not in _MAY_CHANGE}
        varied = {f"vary.{name}": variation for name, variation in self.varied.items()}
        definition = {"agents": self.agent, "envs": self.env, "seeds": self.seeds, **self.fixed, **varied, **own}
        return json.loads(json.dumps(definition, default=dict))


def read_search(path: str, out: str | None = None) -> Search:
    """Reads a search file. Each setting is checked at both ends of its range, or with each of its choices."""
    with reading(path, out) as (root, top):
        for key in _FOR_SWEEPS_ALONE:
            if key in top:
                raise OribiError(f"{key} belongs in a sweep, and not in a search. Remove it.")
        agents, envs, seeds = read_axes(top)
        if len(agents) > 1 or len(envs) > 1:
            raise OribiError("A search has one agent and one env. Write a file for each.")
        if len(set(seeds)) < len(seeds):
            raise OribiError("A seed is listed twice. Remove the repeat.")
        fixed, varied = _fixed_and_varied(top, agents[0])
        settings = SearchSettings(**{name.replace("-", "_"): value for name, value in _table(top, "search").items()})
        search = Search(root, agents[0], envs[0], seeds, fixed, varied, settings)
        _extreme_jobs(search)
        return search


def refuse_idle_settings(search: Search) -> None:
    """Raises if the file of a new search has a setting that could not act."""
    settings, is_a_population = search.settings, search.settings.method == "population"
    has_a_logarithmic_range = any(isinstance(each, Range) and each.log for each in search.varied.values())
    for name, is_idle, reason in (
        ("factor", not (is_a_population and has_a_logarithmic_range), "without a population and a range with log"),
        ("trials_at_once", is_a_population, "in a population"),
        ("prune", is_a_population and settings.prune, "in a population"),
    ):
        if is_idle and name in settings.model_fields_set:
            raise OribiError(f"{name} has no effect {reason}. Remove it from [search].")
    resolver, corners = Resolver(), _extreme_jobs(search)
    for name in search.varied:
        resolver.refuse_if_always_idle(name, corners)
    for config in map(Job.config, corners):
        stage = config.run.steps // settings.stages
        if "steps" in config.run.model_fields_set and (config.run.report_every or 0) > stage:
            raise OribiError(f"A stage ends at a report. Lower report_every to {stage} or less, or use fewer stages.")


def _table(top: TomlTable, key: str) -> TomlTable:
    if not isinstance(table := top.get(key, {}), dict):
        raise OribiError(f"{key} is a table: write [{key}], and its lines below that.")
    return table


def _fixed_and_varied(top: TomlTable, agent: str) -> tuple[Values, dict[str, Variation]]:
    schema = Schema.for_agent(agent)
    given = schema.read_table({key: value for key, value in top.items() if key not in _OWN_KEYS}, _OWN_KEYS)
    fixed = {name: "none" if value is None else value for name, value in given.items()}
    entries, known = schema.read_table(_table(top, "vary")), schema.settings
    if not entries:
        raise OribiError("Nothing is varied. Write [vary], and below it learning_rate = { low = 1e-4, high = 1e-2 }.")
    for name in entries:
        if name in fixed:
            raise OribiError(f"{name} is both set and varied. Keep one.")
        if (known[name].owner, known[name].name) == ("run", "steps"):
            raise OribiError("steps cannot be varied, because trials are compared at equal steps.")
    # Sorted, so that the order of the file's lines does not change what is drawn.
    return fixed, {name: _read_variation(name, entries[name], known[name]) for name in sorted(entries)}


def _extreme_jobs(search: Search) -> list[Job]:
    """A valid job for each end of each range, and for each listed choice. Raises if one has none.

    One setting may limit another, so a value need only go with the others' first values, or with their last.
    """
    first, last = ({name: _extremes(each)[end] for name, each in search.varied.items()} for end in (0, -1))
    jobs = []
    for name, variation in search.varied.items():
        for value in _extremes(variation):
            try:
                jobs.append(search.job(first | {name: value}, search.seeds[0]))
            except OribiError:
                jobs.append(search.job(last | {name: value}, search.seeds[0]))
    return jobs


def _read_variation(name: str, entry: Any, setting: Setting) -> Variation:
    """The range or the choices that a setting has under [vary]."""
    if entry and isinstance(entry, list):
        return entry
    if not isinstance(entry, dict):
        raise OribiError(f"{name} stands under [vary], so it takes a list or a range, such as {_EXAMPLE_RANGE}.")
    if not setting.takes(float, int):
        raise OribiError(f"{name} is not a number, so it has no range. List its values in square brackets.")
    try:
        return (Range if setting.takes(float) else IntegerRange)(**entry)
    except OribiError as error:
        raise OribiError(f"{name}: {error}") from None


def _extremes(variation: Variation) -> list[Any]:
    """The ends of a range, or all choices. If these values are valid for a setting, all are."""
    return [variation.low, variation.high] if isinstance(variation, Range) else variation


# Trials


@dataclasses.dataclass
class Trial:
    """One choice of the varied settings, with a run for each of its seeds. The fields belong to the stored format."""

    number: int
    values: Values  # the varied settings that its runs began with
    seeds: list[int]
    state: Literal["training", "finished", "pruned", "replaced", "failed"] = "training"
    scores: list[float] = dataclasses.field(default_factory=list)  # after each stage, as the mean over its seeds
    step: int = 0  # where its last stage ended
    changes: list[tuple[int, Values]] = dataclasses.field(default_factory=list)  # each step, and the values from there
    parent: int | None = None  # the trial whose runs it has copied

    @property
    def latest_values(self) -> Values:
        """The values that the trial trains with now."""
        return self.changes[-1][1] if self.changes else self.values


def save_trials(search: Search, trials: list[Trial]) -> None:
    """Replaces search.json."""
    record = {"format": _FORMAT, "definition": search.definition(), "trials": list(map(dataclasses.asdict, trials))}
    with replacing(search.root / TRIALS_FILE) as file:
        file.write(json.dumps(record, indent=2).encode() + b"\n")


def load_trials(search: Search) -> list[Trial]:
    """The stored trials to go on from. Until one has a score there are none, and the search file may change."""
    trials, changed = _read_record(search)
    if not any(trial.scores for trial in trials):
        return []
    if changed:
        raise OribiError(
            f"{search.root} holds a search with other {', '.join(changed)}. "
            "To resume it, use the file as it was. For a new search, choose another out."
        )
    for number, trial in enumerate(trials):
        if not _could_be_drawn(search, trial, number):
            raise OribiError(
                f"{search.root / TRIALS_FILE} is damaged: trial {number} is not one of this search. Choose another out."
            )
    return trials


def set_outdated_runs_aside(search: Search) -> None:
    """Renames the runs that an earlier search file began, because they would resume with its settings."""
    folder, (_, changed) = search.root / TRIALS_FOLDER, _read_record(search)
    names = (folder.with_name(f"{TRIALS_FOLDER}.earlier-{number}") for number in itertools.count(1))
    if folder.exists() and set(changed) - _OF_SCORING:
        earlier = folder.rename(next(name for name in names if not os.path.lexists(name)))
        say(f"The file has changed, so the search begins anew. Its runs so far are kept in {earlier}.")


def _read_record(search: Search) -> tuple[list[Trial], list[str]]:
    """The trials in search.json, and the entries of the search file that have changed since it was written."""
    path = search.root / TRIALS_FILE
    if not path.exists():
        return [], []
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != _FORMAT:
            raise OribiError(f"{path} is in format {record['format']}, and this Oribi reads {_FORMAT}. Upgrade it.")
        trials, before = pydantic.TypeAdapter(list[Trial]).validate_python(record["trials"]), dict(record["definition"])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise OribiError(f"{path} is damaged or not Oribi's: {first_line(error)}. Choose another out.") from None
    now = search.definition()
    return trials, [name for name in before | now if before.get(name) != now.get(name)]


def _could_be_drawn(search: Search, trial: Trial, number: int) -> bool:
    """Whether a stored trial stays within the search file. Its values become settings, and its numbers become paths."""

    def is_allowed(name: str, value: Any, is_first: bool) -> bool:
        if not isinstance(variation := search.varied[name], Range):
            return is_first and value in variation
        return type(value) in (int, float) and (not is_first or variation.low <= value <= variation.high)

    tables = [trial.values, *(values for _, values in trial.changes)]
    is_a_population, stages = search.settings.method == "population", search.settings.stages
    return (
        trial.number == number
        and (trial.parent is None or 0 <= trial.parent < number)
        and (is_a_population or (trial.parent is None and not trial.changes))
        and trial.seeds in ([[seed] for seed in search.seeds] if is_a_population else [search.seeds])
        and (len(trial.scores) == stages if trial.state == "finished" else len(trial.scores) < stages)
        and all(table.keys() == search.varied.keys() for table in tables)
        and all(is_allowed(name, value, table is tables[0]) for table in tables for name, value in table.items())
    )
