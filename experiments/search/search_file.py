"""The table [vary] of a search file: for each setting, a range or a list of choices.

The table [search] of a search file.

A search file: a sweep file of one agent on one env, with ranges under [vary] and a table [search].
"""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic

from oribi.errors import OribiError
from oribi.experiments.flags import Setting, build_config, by_full_name, groups_for, settings_of
from oribi.experiments.jobs import Job
from oribi.experiments.sweep import Resolver, floats_to_check, list_jobs, read_axes, reading
from oribi.settings import Count, PositiveCount, Settings

_EXAMPLE = "{ low = 1e-4, high = 1e-2, log = true }"


class Range(Settings):
    """Numbers from `low` to `high`, both included."""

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


class WholeRange(Range):
    """For a setting that counts."""

    low: int
    high: int


Variation = Range | list[Any]


def read_variation(name: str, entry: Any, setting: Setting) -> Variation:
    """What stands after that setting's name."""
    if entry and isinstance(entry, list):
        return entry
    if not isinstance(entry, dict):
        raise OribiError(f"{name} stands under [vary], so it takes a list or a range, such as {_EXAMPLE}.")
    if not setting.takes(float, int):
        raise OribiError(f"{name} is not a number, so it has no range. List its values in square brackets.")
    try:
        return (Range if setting.takes(float) else WholeRange)(**entry)
    except OribiError as error:
        raise OribiError(f"{name}: {error}") from None


def extremes(variation: Variation) -> list[Any]:
    """If these values are valid for a setting, all are."""
    return [variation.low, variation.high] if isinstance(variation, Range) else variation


class SearchSettings(Settings):
    """What stands under [search]."""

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
    """Stop a trial that is behind the median of the finished ones. It does not apply to a population."""
    trials_at_once: PositiveCount = 4
    """Trials that are drawn together, and whose runs train side by side. It does not apply to a population."""
    factor: Annotated[float, pydantic.Field(gt=1)] = 1.2
    """By how much a population multiplies or divides a setting that has a logarithmic range."""
    fresh_seeds: Annotated[Count, pydantic.Field(le=10_000)] = 3
    """New seeds on which the winner is trained again, for its reported score."""
    seed: Count = 0
    """Seed of the search's own draws."""

    @classmethod
    def _title(cls) -> str:
        return "[search]"


MAY_CHANGE = ("trials", "trials_at_once", "fresh_seeds")  # when a search is resumed


Values = dict[str, Any]  # of settings, by their full names and as a TOML file has them
_OWN_KEYS = ("agents", "envs", "seeds", "vary", "search")
_FOR_SWEEPS_ALONE = ("group", "name", "hold_preset")


@dataclasses.dataclass(frozen=True)
class Search:
    """What a search file asks for."""

    root: Path
    agent: str
    env: str
    seeds: list[int]
    fixed: Values
    varied: dict[str, Variation]
    settings: SearchSettings

    def job(self, values: Values, seed: int) -> Job:
        """The sweep's job for a run with those values. Raises if they are not valid."""
        table = {"agents": [self.agent], "envs": [self.env], "seeds": [seed], **self.fixed, **values}
        (job,) = list_jobs(self.root, table)
        # A draw from a range is hardly ever its lower end, which may be 0.
        ends = {name: [each.high] if isinstance(each, Range) else each for name, each in self.varied.items()}
        return dataclasses.replace(job, varied_floats=floats_to_check(self.agent, ends))

    def definition(self) -> dict[str, Any]:
        """As JSON, all that must stay the same for trials to compare."""
        own = {f"search.{name}": value for name, value in self.settings if name not in MAY_CHANGE}
        varied = {f"vary.{name}": variation for name, variation in self.varied.items()}
        definition = {"agents": self.agent, "envs": self.env, "seeds": self.seeds, **self.fixed, **varied, **own}
        return json.loads(json.dumps(definition, default=dict))


def read_search(path: str, out: str | None = None) -> Search:
    """Each setting is checked at both ends of its range, or with each of its choices."""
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
        _valid_extremes(search)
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
    groups, resolver = groups_for(search.agent), Resolver()
    corners = [build_config(by_full_name(search.fixed | each, groups), groups) for each in _valid_extremes(search)]
    for name in search.varied:
        resolver.refuse_if_always_idle(name, ((config, search.env) for config in corners))
    for config in corners:
        stage = config.run.steps // settings.stages
        if "steps" in config.run.model_fields_set and (config.run.report_every or 0) > stage:
            raise OribiError(f"A stage ends at a report. Lower report_every to {stage} or less, or use fewer stages.")


def _table(top: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(table := top.get(key, {}), dict):
        raise OribiError(f"{key} is a table: write [{key}], and its lines below that.")
    return table


def _fixed_and_varied(top: dict[str, Any], agent: str) -> tuple[Values, dict[str, Variation]]:
    groups = groups_for(agent)
    given = by_full_name({key: value for key, value in top.items() if key not in _OWN_KEYS}, groups, _OWN_KEYS)
    fixed = {name: "none" if value is None else value for name, value in given.items()}
    entries, known = by_full_name(_table(top, "vary"), groups, others=()), settings_of(groups)
    if not entries:
        raise OribiError("Nothing is varied. Write [vary], and below it learning_rate = { low = 1e-4, high = 1e-2 }.")
    for name in entries:
        if name in fixed:
            raise OribiError(f"{name} is both set and varied. Keep one.")
        if (known[name].owner, known[name].name) == ("run", "steps"):
            raise OribiError("steps cannot be varied, because trials are compared at equal steps.")
    # Sorted, so that the order of the file's lines does not change what is drawn.
    return fixed, {name: read_variation(name, entries[name], known[name]) for name in sorted(entries)}


def _valid_extremes(search: Search) -> list[Values]:
    """A valid choice of values for each end of each range, and for each listed choice. Raises if one has none.

    One setting may limit another, so a value need only go with the others' first values, or with their last.
    """
    first, last = ({name: extremes(each)[end] for name, each in search.varied.items()} for end in (0, -1))
    found = []
    for name, variation in search.varied.items():
        for value in extremes(variation):
            try:
                search.job(values := first | {name: value}, search.seeds[0])
            except OribiError:
                search.job(values := last | {name: value}, search.seeds[0])
            found.append(values)
    return found
