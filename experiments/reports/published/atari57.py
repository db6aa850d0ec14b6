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
    lines = importlib.resources.files(__package__).joinpath("atari57.csv").read_text(encoding="utf-8").splitlines()
    return {env: Reference(*map(float, scores)) for env, *scores in csv.reader(lines[1:])}


def envpool_id(env: str) -> str:
    """The id under which envpool has the game with this id of its own or of ale-py's."""
    return re.sub(r"^ALE/|(NoFrameskip)?-v\d+$", "", env) + "-v5"


def reference_for(env: str) -> Reference | None:
    """Takes ale-py's ids too."""
    return references().get(envpool_id(env))
