"""Tagged JSON, digests, and the upgrade of older formats."""

import collections
import dataclasses
import datetime
import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import oribi
from oribi.experiments.storage.record import (
    decode_argument,
    digest,
    encode_argument,
    parse_record,
    plain_json,
    upgrade_progress,
)
from stored_runs import HOME


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ((1, [None, 2.5]), {"tuple": [1, {"list": [None, 2.5]}]}),
        ({1: {"a"}}, {"dict": [[1, {"set": ["a"]}]]}),
        (Path("a/b"), {"path": "a/b"}),
        (np.array([1, 2], np.uint8), {"array": "AQI=", "dtype": "|u1", "shape": [2]}),
    ],
)
def test_an_argument_has_the_stored_form_of_every_release_and_comes_back_with_its_type(value, stored):
    assert plain_json(encode_argument(value)) == {"value": stored}
    assert repr(decode_argument("x", stored)) == repr(value)


@pytest.mark.parametrize("stored", [{"function": "relu"}, {"module": "flax.linen:Dense", "fields": {}}, {}])
def test_an_argument_cannot_name_code(stored):
    with pytest.raises(oribi.OribiError, match="'x' is damaged"):
        decode_argument("x", {"list": [stored]})


def test_the_first_release_gets_the_entries_that_it_did_not_write():
    contents = json.loads((HOME / "1/r2d2/settings.json").read_text()) | {"env_kwargs": {"limit": 3}}
    record = parse_record(contents, "settings.json")
    assert (record.policy_agent, record.has_object_digests) == ("R2D2", False)
    assert [(start.step, start.steps) for start in record.starts] == [(0, 100)]
    assert (record.env_data["limit"].value, record.env_data["limit"].digest) == (3, None)


def test_single_episodes_of_format_1_become_sums_of_one_episode():
    progress = {"recent_episodes": [[3.0, 4.0]], "recent_episodes_by_task": {"a": [[1.0, 2.0]]}}
    assert upgrade_progress(progress)["recent_episode_sums"] == {"": [[3.0, 4.0, 1]], "a": [[1.0, 2.0, 1]]}


@dataclasses.dataclass
class Market:
    prices: object


class Table:
    """As a DataFrame, it converts to an array and has labels."""

    def __init__(self, values, columns=("a",)):
        self._values, self.columns = values, columns

    def __array__(self, dtype=None, copy=None):
        return np.array(self._values)


class Slotted:
    __slots__ = ("_value",)

    def __init__(self, value):
        self._value = value


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: [0, (1, {"k": x})],
        lambda x: {x, "b", "c"},
        lambda x: {(x, 1): None},
        lambda x: collections.deque([x]),
        lambda x: np.append(np.full(5000, np.nan), x),
        lambda x: np.array([x, None]),
        lambda x: Table([x] * 5000),
        lambda x: Table([0], columns=[x]),
        lambda x: Market(Slotted(x)),
        lambda x: datetime.date(2000, 1, x),
        lambda x: bytearray([x]),
        lambda x: spaces.Dict(a=spaces.Box(0, x, (2,))),
    ],
)
def test_a_digest_follows_the_data_in_any_container(hold):
    assert digest(hold(1)) == digest(hold(1)) != digest(hold(2))


def test_a_digest_ignores_what_is_not_data():
    space, cycle = spaces.Box(0, 1, (2,)), Market(None)
    unused, cycle.prices = digest(space), cycle
    space.sample()
    assert digest(space) == unused and digest(cycle) == digest(cycle)
    assert digest({"a": (1, 2.0), "b": 0}) == digest({"b": 0, "a": np.array([1.0, 2.0])})
