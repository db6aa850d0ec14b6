"""Population-based training (Jaderberg et al. 2017), with the rules of the IMPALA paper (Espeholt et al. 2018)."""

import contextlib
import copy
import dataclasses

import numpy as np

from oribi.errors import OribiError
from oribi.experiments.search import study
from oribi.experiments.search.method import Method
from oribi.experiments.search.ranges import Range
from oribi.experiments.search.search_file import Search, Values
from oribi.experiments.search.stages import run_folder
from oribi.experiments.search.trials import Trial, merit
from oribi.experiments.settings.groups import settings_of
from oribi.experiments.settings.named import groups_for
from oribi.experiments.storage.run_folder import RunFolder

_MARGIN = 0.05  # of the gap between the best and the worst member: by this much a rival must lead to be copied
_CHANCE_OF_A_CHANGE = 1 / 3  # for each setting, after each stage
_LINEAR_STEP = 0.1  # of a range that is not logarithmic


class Population(Method):
    """Each member is one run. One that copies another is replaced by a new trial, so no run is ever overwritten."""

    compares_settings = False

    def __init__(self, search: Search) -> None:
        super().__init__(search)
        known = settings_of(groups_for(search.agent))
        self._ranges = {name: each for name, each in search.varied.items() if isinstance(each, Range)}
        for name in search.varied:
            if not (name in self._ranges and known[name].takes_a_schedule):
                raise OribiError(
                    f"A population cannot vary {name}. It takes ranges of the agent's float settings, because only "
                    "those can change during a run."
                )
        if search.settings.trials < 2 or search.settings.stages < 2:
            raise OribiError("A population needs at least 2 trials and 2 stages.")

    def resume(self, trials: list[Trial]) -> None:
        if (members := sum(trial.parent is None for trial in trials)) != self.search.settings.trials:
            raise OribiError(f"The population in {self.search.root} has trials = {members}, which cannot change.")
        if not any(trial.state in ("training", "finished") for trial in trials):  # All failed, so none was replaced.
            last_stage = max(len(trial.scores) for trial in trials)
            for trial in trials:
                if trial.state == "failed" and len(trial.scores) == last_stage:
                    trial.state = "training"

    def begin_more(self, trials: list[Trial]) -> None:
        seeds = self.search.seeds
        for number in range(len(trials), self.search.settings.trials):
            trials.append(Trial(number, study.draw_at_random(self.search, trials), [seeds[number % len(seeds)]]))

    def review(self, trials: list[Trial], trained: list[Trial]) -> None:
        rivals = [copy.deepcopy(member) for member in trained if member.state == "training"]  # as they were scored
        if not rivals:
            return
        fitness = {rival.number: merit(self.search, rival)[1] for rival in rivals}
        margin = _MARGIN * (max(fitness.values()) - min(fitness.values()))
        rng = np.random.default_rng([self.search.settings.seed, len(rivals[0].scores)])
        for member in trained:
            others = [rival for rival in rivals if rival.number != member.number] or rivals
            rival = others[rng.integers(len(others))]
            if member.state == "failed" or fitness[rival.number] > fitness[member.number] + margin:
                member.state = "failed" if member.state == "failed" else "replaced"
                successor = dataclasses.replace(copy.deepcopy(rival), number=len(trials), parent=rival.number)
                trials.append(successor)
                self._perturb(successor, rng, at_least_one=True)  # It has the rival's seed, and must not be its twin.
            else:
                self._perturb(member, rng, at_least_one=False)

    def settings_to_repeat(self, trial: Trial) -> Values:
        schedules = {name: _schedule(trial, name) for name in self._ranges}
        if "learning_rate" not in schedules:
            return schedules
        # A learning rate that is a schedule would switch off the annealing that the members had.
        stored = RunFolder(run_folder(self.search, trial, trial.seeds[0])).read()
        return schedules | {"anneal_learning_rate": stored.agent.get("anneal_learning_rate") is True}

    def _perturb(self, member: Trial, rng: np.random.Generator, at_least_one: bool) -> None:
        names = [name for name in self._ranges if rng.random() < _CHANCE_OF_A_CHANGE]
        if at_least_one and not names:
            names = [str(rng.choice(list(self._ranges)))]
        values = member.latest_values
        for name in names:
            first_direction = int(rng.choice([-1, 1]))
            for direction in (first_direction, -first_direction):  # One of them may be blocked.
                moved = values | {name: self._moved(values[name], self._ranges[name], direction)}
                if moved != values and self._is_valid(moved):
                    values = moved
                    break
        if values != member.latest_values:
            member.changes.append((member.step, values))

    def _moved(self, value: float, span: Range, direction: int) -> float:
        """On a logarithmic scale it may leave its range, which then says only where the members begin."""
        if span.log:
            return value * self.search.settings.factor**direction
        return min(max(value + direction * _LINEAR_STEP * (span.high - span.low), span.low), span.high)

    def _is_valid(self, values: Values) -> bool:
        with contextlib.suppress(OribiError):
            self.search.job(values, seed=0)
            return True
        return False


def _schedule(trial: Trial, name: str) -> list[list[float]]:
    """A schedule's points are joined by straight lines, so each change takes two points that are one step apart."""
    points = {0: trial.values[name]}
    for step, values in trial.changes:
        before = points[max(points)]
        if values[name] != before:
            points.setdefault(step - 1, before)
            points[step] = values[name]
    return [[step, value] for step, value in sorted(points.items())]
