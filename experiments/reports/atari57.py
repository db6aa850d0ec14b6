"""The 57 Atari games and their reference scores.

Random and human scores are for 30 no-op starts, as tabulated in google-deepmind/dqn_zoo. Cleanba's are its IMPALA's
after 200M frames under the machado protocol, from vwxyzjn/cleanba.
"""

import csv
import functools
import importlib.resources
import re
from typing import NamedTuple

CLEANBA_PROTOCOL = "machado"


class Reference(NamedTuple):
    """The published scores for one game."""

    random: float
    human: float
    cleanba: float


@functools.cache
def references() -> dict[str, Reference]:
    """By envpool's id."""
    lines = importlib.resources.files("oribi.experiments.reports").joinpath("atari57.csv").read_text().splitlines()
    return {env: Reference(*map(float, scores)) for env, *scores in csv.reader(lines[1:])}


def reference_for(env: str) -> Reference | None:
    """Takes ale-py's ids too."""
    return references().get(re.sub(r"^ALE/|(NoFrameskip)?-v\d+$", "", env) + "-v5")
