"""Matches: every pair of some policies plays a game, and the results give each a rating."""

import dataclasses
import itertools
import math
import os
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from oribi.errors import OribiError
from oribi.experiments.evaluation import GAME_RESULTS, EvaluationKeywords, evaluate
from oribi.experiments.games import open_entry
from oribi.runtime.games.league import RANDOM
from oribi.runtime.policy import Policy

_ELO_PER_LOG_ODDS = 400 / math.log(10)
_RESAMPLES, _MOST_ROUNDS = 1000, 500
GAMES_PER_PAIR = 200
SET_BY_A_MATCH = {"opponents", "info_keys"}  # of the settings of an evaluation


@dataclasses.dataclass(frozen=True)
class Pairing:
    """The games between two entries of a match, as the one who sat in a single seat saw them.

    Attributes:
        entry: the name of that entry.
        opponent: the name of the one who played all other sides.
        by_seat: the entry's wins, draws and losses for each seat, numbered from 0 in the game's order of players.
        returns: its return in each game.
        opponent_returns: the highest return among its opponents in each game.
    """

    entry: str
    opponent: str
    by_seat: dict[int, tuple[int, int, int]]
    returns: list[float]
    opponent_returns: list[float]


@dataclasses.dataclass(frozen=True)
class MatchResult:
    """What `match` returns. Printing it gives its tables.

    Attributes:
        returns: the first entry's return in each of its games.
        pairings: the games of each pair of entries.
        ratings: each entry's Elo rating by its name, with the low and the high end of a 95% interval. Their mean is 0.
    """

    returns: list[float]
    pairings: list[Pairing]
    ratings: dict[str, tuple[float, float, float]]

    def __str__(self) -> str:
        games = [
            [pairing.entry, pairing.opponent, seat, *counts]
            for pairing in self.pairings
            for seat, counts in pairing.by_seat.items()
        ]
        best_first = sorted(self.ratings.items(), key=lambda named: -named[1][0])
        ratings = [[name, f"{rating:+.0f}", f"{low:+.0f} to {high:+.0f}"] for name, (rating, low, high) in best_first]
        results = _aligned([["entry", "against", "seat", *GAME_RESULTS], *games])
        return f"{results}\n\n{_aligned([['entry', 'Elo', '95% interval'], *ratings])}"


def match(
    entries: Sequence[Policy | str | os.PathLike[str]],
    env: Any,
    episodes: int = GAMES_PER_PAIR,
    **settings: Unpack[EvaluationKeywords],
) -> MatchResult:
    """Plays every pair of entries against each other, with the seats dealt evenly.

    Args:
        entries: policies, the folders of runs, and "random". "runs/a@best" or "runs/a@50000" names a checkpoint.
        env: the game, named as for `train`.
        episodes: the number of games for each pair.
        **settings: as for `evaluate`. With `greedy`, both sides take their most likely actions. `video` films
            the first pair.

    Returns:
        The wins, draws and losses of each pair by seat, and the ratings.
    """
    if isinstance(entries, str) or not isinstance(entries, Sequence):
        raise OribiError(f"match needs a list of entries, such as [policy, 'random'], but got {entries!r}.")
    names = [f"policy_{place}" if isinstance(x, Policy) else os.fspath(x) for place, x in enumerate(entries)]
    if len(set(names)) < max(2, len(names)):
        raise OribiError(f"A match needs two or more entries that differ, but got {names}.")
    if taken := SET_BY_A_MATCH & settings.keys():
        raise OribiError(f"A match takes no {taken.pop()}. Its entries play each other.")
    sides = {
        name: x if isinstance(x, Policy) or x == RANDOM else open_entry(x)
        for name, x in zip(names, entries, strict=True)
    }
    pairings, returns = [], list[float]()
    for pair in itertools.combinations(names, 2):
        own, other = pair if isinstance(sides[pair[0]], Policy) else pair[::-1]
        keys = (*GAME_RESULTS, "seat", "opponent_return")
        played = evaluate(sides[own], env, episodes, **settings | {"opponents": [sides[other]], "info_keys": keys})  # type: ignore[arg-type,operator]
        settings.pop("video", None)
        results, seats = np.array([played.info[key] for key in GAME_RESULTS], int), np.array(played.info["seat"], int)
        by_seat = {seat: tuple(results[:, seats == seat].sum(1).tolist()) for seat in np.unique(seats).tolist()}
        pairings.append(Pairing(own, other, by_seat, played.returns, played.info["opponent_return"]))
        returns += {own: played.returns, other: played.info["opponent_return"]}.get(names[0], [])
    return MatchResult(returns, pairings, _ratings(names, pairings))


def _aligned(rows: list[list[Any]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)


def _ratings(names: list[str], pairings: list[Pairing]) -> dict[str, tuple[float, float, float]]:
    """Bradley-Terry ratings, with intervals from resampling the games of each pair and seat.

    A draw is half a win. Each pair is given one further draw, so that an unbeaten entry's rating is finite.
    """
    rng, points = np.random.default_rng(0), np.zeros((1 + _RESAMPLES, len(names), len(names)))
    for pairing in pairings:
        first, second = names.index(pairing.entry), names.index(pairing.opponent)
        for counts in map(np.array, pairing.by_seat.values()):
            chances = (counts + 0.5) / (counts + 0.5).sum()  # A result that has not come up still might.
            wins, draws, losses = np.vstack([counts, rng.multinomial(counts.sum(), chances, _RESAMPLES)]).T
            points[:, first, second] += wins + draws / 2
            points[:, second, first] += losses + draws / 2
    ratings = elo(points + 0.5 * (1 - np.eye(len(names)))[None])
    low, high = np.quantile(ratings[1:], [0.025, 0.975], axis=0)
    rows = zip(
        ratings[0].tolist(), np.minimum(low, ratings[0]).tolist(), np.maximum(high, ratings[0]).tolist(), strict=True
    )
    return dict(zip(names, rows, strict=True))


def elo(points: np.ndarray) -> np.ndarray:
    """The most likely ratings `[..., n]` given each entry's points against each other `[..., n, n]` (Newman 2023)."""
    strength = np.ones(points.shape[:-1])
    for _ in range(_MOST_ROUNDS):
        before = strength.copy()
        for entry in range(points.shape[-1]):
            together = strength[..., entry, None] + strength
            gained = (points[..., entry, :] * strength / together).sum(-1)
            strength[..., entry] = gained / (points[..., :, entry] / together).sum(-1)
        if np.allclose(strength, before, rtol=1e-10, atol=0):
            break
    logs = np.log(strength)
    return _ELO_PER_LOG_ODDS * (logs - logs.mean(-1, keepdims=True))
