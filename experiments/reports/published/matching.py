"""Which published scores stand beside which task, and whether they compare."""

import dataclasses

import numpy as np

from oribi.errors import OribiError
from oribi.experiments.reports.published import atari57
from oribi.experiments.reports.published.baseline_files import Baseline
from oribi.experiments.reports.reading.runs import Task
from oribi.experiments.reports.results import Result, by_task
from oribi.experiments.reports.text import Notes, show_some

_SAME_BUDGET = 0.01  # Dopamine's last scores, at 49.75M steps, stand for 50M.


@dataclasses.dataclass(frozen=True)
class Published:
    """A baseline beside the runs on a task."""

    task: Task
    title: str
    baseline: Baseline
    caveat: str  # why it does not compare, or empty
    runs_step: int  # how far the runs on the task have come

    @property
    def label(self) -> str:
        """Its name in tables and figures."""
        return f"{self.baseline.agent}, published" + (f" (not comparable: {self.caveat})" if self.caveat else "")

    @property
    def step(self) -> int:
        """The step nearest to the runs' that the published scores cover."""
        return int(min(max(self.runs_step, self.baseline.steps[0]), self.baseline.steps[-1]))

    @property
    def score(self) -> float:
        """At that step, on the straight line between the published ones."""
        return float(np.interp(float(self.step), self.baseline.steps, self.baseline.scores))

    @property
    def has_same_budget(self) -> bool:
        """Whether that is the runs' step."""
        return abs(self.step - self.runs_step) <= _SAME_BUDGET * self.runs_step


def match_baselines(name: str, baselines: list[Baseline], results: list[Result], notes: Notes) -> list[Published]:
    """The baselines of the file with that name, on the tasks that they have scores for."""
    matched = []
    for task, rivals in by_task(results).items():
        by_agent: dict[str, list[Baseline]] = {}
        for baseline in baselines:
            if _same_env(task, baseline):
                by_agent.setdefault(baseline.agent, []).append(baseline)
        for agent, found in by_agent.items():
            if len({baseline.protocol for baseline in found}) < len(found):
                raise OribiError(f"{name} has two lines for {agent} on {task.env}. Keep one.")
            step = max(result.step for result in rivals)
            for baseline in [one for one in found if one.protocol == task.protocol] or found:
                matched.append(Published(task, rivals[0].title, baseline, _caveat(task, baseline), step))
    if not matched:
        envs = show_some(dict.fromkeys(baseline.env for baseline in baselines))
        notes.add(f"{name} has no scores for these tasks. It has {envs}.")
    for caveat in dict.fromkeys(one.caveat for one in matched if one.caveat):
        titles = show_some(dict.fromkeys(one.title for one in matched if one.caveat == caveat))
        notes.add(f"The scores of {name} are not comparable on {titles}, and stay out of aggregates: {caveat}.")
    return matched


def _same_env(task: Task, baseline: Baseline) -> bool:
    if task.protocol:
        return atari57.envpool_id(task.env) == atari57.envpool_id(baseline.env)
    return task.env == baseline.env


def _caveat(task: Task, baseline: Baseline) -> str:
    if task.protocol and baseline.protocol != task.protocol:
        return f"{baseline.protocol} protocol" if baseline.protocol else "no protocol stated"
    if task.env_kwargs:
        return "without the runs' env_kwargs"
    return "the runs have several variants of the env" if task.variant else ""
