"""Many runs on a JAX env, in as few compiled programs as they allow."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

from oribi.agents import Agent
from oribi.errors import OribiError, RunFailed
from oribi.experiments.settings.keywords import RunKeywords
from oribi.experiments.settings.run import RunSettings
from oribi.experiments.training.together import train_together
from oribi.experiments.training.trainer import Run
from oribi.networks import Network

MOST_RUNS = 1024
_log = logging.getLogger("oribi")


def train_seeds(
    agent: Agent | Sequence[Agent],
    env: Any,
    *,
    seeds: Iterable[int],
    network: Network | None = None,
    **settings: Unpack[RunKeywords],
) -> list[Run]:
    """Trains a run for each seed on a JAX env, all at once. With `out`, each is stored as an ordinary run inside it.

    Args:
        agent: as for `train`, or a list of agents. Those that differ only in float settings share a program.
        env: a JAX env, as an id with its `backend` or as an object.
        seeds: those of the runs. Agents times seeds may be up to 1,024.
        network: as for `train`.
        **settings: as for `train`, without `seed`.

    Returns:
        The runs of the first agent in the order of their seeds, then those of the next. One that has failed, with a
        warning, has fewer `steps` than the others.

    Raises:
        OribiError: if the runs are refused, or all fail.
    """
    agents = list(agent) if isinstance(agent, Sequence) else [agent]
    if "seed" in settings or not isinstance(seeds, Iterable):
        raise OribiError("train_seeds takes a list of seeds and no seed, as in seeds=range(8).")
    common = RunSettings(**settings)  # type: ignore[arg-type]
    each_seed = [common.replace(seed=seed) for seed in itertools.islice(seeds, MOST_RUNS + 1)]
    if not 1 <= len(agents) * len(each_seed) <= MOST_RUNS:
        raise OribiError(f"train_seeds takes from 1 to {MOST_RUNS:,} runs, counted as agents times seeds.")
    if len({each.seed for each in each_seed}) < len(each_seed):
        raise OribiError("A seed is given twice, and would give the same run twice.")
    runs = [
        (one, each.replace(out=common.out / folder / f"seed{each.seed}") if common.out else each)
        for one, folder in zip(agents, _folders(len(agents)), strict=True)
        for each in each_seed
    ]
    outcomes = train_together(runs, env, network)
    failures = [(settings, failure) for (_, settings), (_, failure) in zip(runs, outcomes, strict=True) if failure]
    if len(failures) == len(runs):
        raise RunFailed(f"All {len(runs)} runs failed. The first: {failures[0][1]}")
    for failed, failure in failures:
        _log.warning(f"The run {f'in {failed.out}' if failed.out else f'of seed {failed.seed}'} failed: {failure}")
    return [run for run, _ in outcomes]


def _folders(agents: int) -> list[str]:
    return [f"agent{number}" for number in range(agents)] if agents > 1 else [""]
