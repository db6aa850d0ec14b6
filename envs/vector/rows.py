"""Single rows of a vector env's observations, actions and infos.

The base of Oribi's own layers over a vector env.

Methods of a vector env, or of the single envs inside it.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from oribi.envs.introspection import call_method, find_mask_method, layers, no_such_method, owner_of
from oribi.envs.masks import MASK_NAMES, Offer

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


class Layer(VectorEnv):
    """It resets on the next step. Unlike gymnasium's wrappers, it takes any object that follows the vector API."""

    def __init__(self, env: Any, observation_space: Any = None, action_space: Any = None) -> None:
        self.env, self.num_envs = env, env.num_envs
        self.single_observation_space = env.single_observation_space if observation_space is None else observation_space
        self.single_action_space = env.single_action_space if action_space is None else action_space
        self.metadata = {**(getattr(env, "metadata", None) or {}), "autoreset_mode": AutoresetMode.NEXT_STEP}
        self.render_mode = getattr(env, "render_mode", None)

    # The spaces of the whole batch are large for images, and only gymnasium's vector wrappers ask for them.
    @property
    def observation_space(self) -> Any:  # type: ignore[override]
        """That of the whole batch."""
        return batch_space(self.single_observation_space, self.num_envs)

    @property
    def action_space(self) -> Any:  # type: ignore[override]
        """That of the whole batch."""
        return batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=seed, **({"options": options} if options else {}))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        return self.env.step(actions)

    def render(self) -> Any:
        return self.env.render() if hasattr(self.env, "render") else None

    def close(self, **kwargs: Any) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def __del__(self) -> None:
        """gymnasium's base class would close the env here, and it may be the user's."""


def call_each(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """A result for each env. A method of the vector env itself is called once, and all rows get its result."""
    if owner_of(env, name) is not None:
        return [call_method(env, name, args, kwargs)] * env.num_envs
    holder = _holder_of_envs_with(env, name)
    if holder is None:
        raise no_such_method(name, dir(env))
    return list(holder.call(name, *args, **kwargs))


def find_mask_methods(env: Any) -> Callable[[], Offer] | None:
    """A way to ask for the masks of all envs, if the vector env or those inside it have a method for that."""
    for name in MASK_NAMES:
        if holder := _holder_of_envs_with(env, name):
            return lambda: Offer(f"{name}()", name, tuple(holder.call(name)))
    return find_mask_method(env)


def _holder_of_envs_with(env: Any, name: str) -> Any:
    """The layer whose `call` reaches single envs with that attribute. An unknown name would end gymnasium's workers."""
    for layer in layers(env):
        if callable(getattr(type(layer), "call", None)):
            try:
                if all(layer.call("has_wrapper_attr", name)):
                    return layer
            except (AttributeError, NotImplementedError):
                continue
    return None
