"""A search file: a sweep file of one agent on one env, with ranges under [vary] and a table [search]."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from oribi.errors import OribiError
from oribi.experiments.search.ranges import Range, Variation, extremes, read_variation
from oribi.experiments.search.settings import MAY_CHANGE, SearchSettings
from oribi.experiments.settings.groups import by_full_name, settings_of
from oribi.experiments.settings.named import build_config, groups_for
from oribi.experiments.sweeps.axes import read_axes
from oribi.experiments.sweeps.jobs import Job
from oribi.experiments.sweeps.resolver import Resolver
from oribi.experiments.sweeps.sweep_file import floats_to_check, list_jobs, reading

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
