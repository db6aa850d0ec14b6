"""Single rows of a vector env's observations, actions and infos."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

Info = dict[str, Any]


def row_of(space: Any, batch: Any, row: int) -> Any:
    """One env's value from a batch of the space."""
    if type(batch) is np.ndarray and not hasattr(space, "spaces"):  # Asking for the space's class takes far longer.
        return batch[row]
    if isinstance(space, spaces.Dict):
        return {key: row_of(part, batch[key], row) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(row_of(part, values, row) for part, values in zip(space, batch, strict=True))
    return batch[row]


def stack(space: Any, values: Sequence[Any]) -> Any:
    """A batch from each env's value. What is not regular stays a tuple, for encoding to name."""
    if isinstance(space, spaces.Dict):
        return {key: stack(part, [value[key] for value in values]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(stack(part, [value[index] for value in values]) for index, part in enumerate(space))
    return tuple(values) if isinstance(values[0], str) else _column(values)


def with_rows(space: Any, batch: Any, values: Mapping[int, Any]) -> Any:
    """A copy of the batch in which some rows have other values."""
    if isinstance(space, spaces.Dict):
        return {
            key: with_rows(part, batch[key], {row: value[key] for row, value in values.items()})
            for key, part in space.items()
        }
    if isinstance(space, spaces.Tuple):
        return tuple(
            with_rows(part, batch[index], {row: value[index] for row, value in values.items()})
            for index, part in enumerate(space)
        )
    changed = list(batch) if isinstance(batch, tuple | list) else np.array(batch)
    for row, value in values.items():
        changed[row] = value
    return changed


def split_info(info: Mapping[str, Any], rows: Sequence[int], num_envs: int) -> list[Info]:
    """The info of each of those rows. In gymnasium's convention, `_key` says which rows have `key`."""
    columns, markers = {}, {f"_{key}" for key in info}
    for key, column in info.items():
        if key in markers:
            continue
        if isinstance(column, Mapping):
            columns[key] = split_info(column, rows, num_envs)
        elif _length(column) == num_envs:
            columns[key] = [column[row] for row in rows]
        else:  # It is about the whole batch.
            columns[key] = [column] * len(rows)
    infos = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    for key in columns:
        if (present := info.get(f"_{key}")) is not None:
            for row, own in zip(rows, infos, strict=True):
                if not present[row]:
                    del own[key]
    return infos or [{} for _ in rows]


def join_infos(infos: Sequence[Mapping[str, Any]]) -> Info:
    """The inverse of `split_info`. Values stay as they are, in an array of objects, unless every row has numbers."""
    joined: Info = {}
    for key in dict.fromkeys(itertools.chain(*infos)):
        joined[key] = _column([info.get(key) for info in infos])
        joined[f"_{key}"] = np.array([key in info for info in infos])
    return joined


def as_one_info(info: Any) -> Info:
    """A vector env's info as a dict, also if it comes as a list with a dict for each env."""
    return join_infos([own or {} for own in info]) if isinstance(info, list | tuple) else info or {}


def with_infos(info: Mapping[str, Any], infos: Mapping[int, Mapping[str, Any]], num_envs: int) -> Info:
    """A copy of a vector env's info in which some rows have another."""
    return join_infos([infos.get(row, own) for row, own in enumerate(split_info(info, range(num_envs), num_envs))])


def _length(column: Any) -> int | None:
    is_single = isinstance(column, str) or getattr(column, "ndim", None) == 0
    return len(column) if hasattr(column, "__len__") and not is_single else None


def _column(values: Sequence[Any]) -> np.ndarray:
    if all(issubclass(kind, np.ndarray | np.generic | float | int) for kind in set(map(type, values))):
        try:
            return np.array(values)
        except ValueError:  # Their shapes differ.
            pass
    return np.fromiter(values, object, len(values))
