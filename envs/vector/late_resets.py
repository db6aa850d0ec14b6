"""Vector envs that reset on the ending step, or only when told to, as ones that reset on the next step.

The policy must see both the final observation and the first of the next episode, so an env that has ended has to sit
out one step of the others. The vector API has no way to ask for that.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import create_empty_array

from oribi.envs.introspection import vector_core
from oribi.envs.spaces.describe import describe_spaces
from oribi.envs.spaces.guard import ActionGuard
from oribi.envs.spaces.masks import MaskReader
from oribi.envs.vector.layer import Layer
from oribi.envs.vector.methods import find_mask_methods
from oribi.envs.vector.rows import Info, as_one_info, row_of, split_info, with_infos, with_rows
from oribi.errors import OribiError
from oribi.trees import leaves

Starts = dict[int, tuple[Any, Info]]  # the observation and info of a new episode, by row
_FINAL_KEYS = ("final_obs", "final_info", "_final_obs", "_final_info")
_NO_PARTIAL_RESET = (
    "it cannot reset only some of its envs: {}. Oribi needs that unless an env resets on the step after its end. "
    "Support reset(options={{'reset_mask': mask}}), or use AutoresetMode.NEXT_STEP."
)


class LateResets(Layer):
    """`view` is a layer over `env`, which is in that mode.

    Envs inside gymnasium's own vector envs really do sit out. Any other takes a spare step, and is then reset again.
    """

    def __init__(self, view: Layer, env: Any, mode: AutoresetMode) -> None:
        super().__init__(view)
        self._plain, self._core, self._mode = env, vector_core(env), mode
        self._takes_spare_steps = not isinstance(self._core, SyncVectorEnv | AsyncVectorEnv)
        self._starts: Starts = {}  # of the envs that have just ended
        self._latest_observation: Any = None

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._starts = {}
        observation, info = self.env.reset(seed=seed, options=options)
        self._masks = self._find_masks(observation, info) if self._takes_spare_steps else None
        return observation, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        waiting, self._starts = self._starts, {}
        if len(waiting) == self.num_envs:
            observation, info = self._latest_observation, {}
            reward = np.zeros(self.num_envs)
            terminated = truncated = np.zeros(self.num_envs, bool)
        else:
            actions = self._legal_for_spare_steps(actions, waiting)
            with _sitting_out(self._core, {} if self._takes_spare_steps else waiting):
                observation, reward, terminated, truncated, info = self.env.step(actions)
            reward, terminated, truncated = (
                np.array(x).reshape(self.num_envs) for x in (reward, terminated, truncated)
            )
            for outcome in (reward, terminated, truncated):
                outcome[list(waiting)] = 0
        ended = np.flatnonzero(np.logical_or(terminated, truncated)).tolist()
        spare_step_taken = self._takes_spare_steps and len(waiting) < self.num_envs
        observation, info = self._exchange(observation, info or {}, ended, waiting, spare_step_taken)
        self._latest_observation = observation
        return observation, reward, terminated, truncated, info

    def _find_masks(self, observation: Any, info: Info) -> tuple[MaskReader, ActionGuard] | None:
        spec = describe_spaces(self.single_observation_space, self.single_action_space, info or {})
        reader = MaskReader(spec, _ignore, find_mask_methods(self._plain))
        has_masks = reader.read_batch(observation, info or {}, self.num_envs) is not None
        return (reader, ActionGuard(spec, spec, 0, _ignore)) if has_masks else None

    def _legal_for_spare_steps(self, actions: Any, waiting: Starts) -> Any:
        """A spare step is the first of an episode, under a mask that the policy has not seen."""
        if not (self._masks and waiting):
            return actions
        reader, guard = self._masks
        offered = reader.read_batch(*self._showing(self._latest_observation, {}, waiting), self.num_envs)
        others = ~np.isin(np.arange(self.num_envs), list(waiting))
        return guard.make_legal(actions, offered[0] | others[:, None]) if offered else actions

    def _showing(self, observation: Any, info: Info, rows: Starts) -> tuple[Any, Info]:
        values, infos = {row: value for row, (value, _) in rows.items()}, {row: own for row, (_, own) in rows.items()}
        return with_rows(self.single_observation_space, observation, values), with_infos(info, infos, self.num_envs)

    def _exchange(
        self, observation: Any, info: Info, ended: list[int], waiting: Starts, spare_step_taken: bool
    ) -> tuple[Any, Info]:
        """Shows the final observations of `ended` and the starts of `waiting`, and keeps the starts of `ended`."""
        shown = dict(waiting)
        plain_info = {key: column for key, column in info.items() if key not in _FINAL_KEYS}
        to_reset = list(waiting) if spare_step_taken else []
        if self._mode == AutoresetMode.SAME_STEP:
            shown |= self._finals(info, plain_info, ended)
            self._starts = self._rows(observation, plain_info, ended)
        else:
            to_reset += ended
        if to_reset:  # A reset may refill the env's own arrays.
            observation, plain_info, shown = copy.deepcopy((observation, plain_info, shown))
        for row, start in self._reset_only(to_reset, observation).items():
            (shown if row in waiting else self._starts)[row] = start
        return self._showing(observation, plain_info, shown) if shown else (observation, plain_info)

    def _finals(self, info: Info, plain_info: Info, ended: list[int]) -> Starts:
        if not ended:
            return {}
        if "final_obs" not in info:
            raise OribiError("it resets on the step that ends an episode, so it must give info['final_obs'].")
        finals, final_info = info["final_obs"], info.get("final_info", plain_info)
        is_one_object_a_row = isinstance(finals, list) or getattr(finals, "dtype", None) == object  # noqa: E721
        values = [
            finals[row] if is_one_object_a_row else row_of(self.single_observation_space, finals, row) for row in ended
        ]
        if isinstance(final_info, dict):
            infos = split_info(final_info, ended, self.num_envs)
        else:
            infos = [final_info[row] or {} for row in ended]
        return dict(zip(ended, zip(values, infos, strict=True), strict=True))

    def _rows(self, observation: Any, info: Info, rows: list[int]) -> Starts:
        values = [row_of(self.single_observation_space, observation, row) for row in rows]
        return copy.deepcopy(
            dict(zip(rows, zip(values, split_info(info, rows, self.num_envs), strict=True), strict=True))
        )

    def _reset_only(self, rows: list[int], before: Any) -> Starts:
        if not rows:
            return {}
        mask = np.isin(np.arange(self.num_envs), rows)
        try:
            observation, info = self._plain.reset(options={"reset_mask": mask.copy()})
        except (TypeError, ValueError, AssertionError, NotImplementedError) as error:
            if not self._takes_spare_steps and self._plain is self._core:
                raise  # It comes from one of the envs inside.
            raise OribiError(_NO_PARTIAL_RESET.format(repr(error))) from error
        if self._takes_spare_steps:
            for old, new in zip(leaves(before), leaves(observation), strict=True):
                if not np.array_equal(np.asarray(old)[~mask], np.asarray(new)[~mask]):
                    raise OribiError(_NO_PARTIAL_RESET.format("the observations of the others changed too"))
        return self._rows(observation, as_one_info(info), rows)


def _ignore(warning: str) -> None:
    """Whoever reads the masks for the policy gives the same warnings."""


class _StandIn:
    """An env inside a SyncVectorEnv, or the pipe to one of an AsyncVectorEnv, whose step does nothing."""

    def __init__(self, observation: Any) -> None:
        self._result = observation, 0.0, False, False, dict[str, Any]()

    def step(self, action: Any) -> Any:
        return self._result

    def send(self, message: Any) -> None:
        pass

    def recv(self) -> Any:
        return self._result, True


@contextlib.contextmanager
def _sitting_out(core: Any, starts: Starts) -> Iterator[None]:
    """A block in which gymnasium's vector env steps stand-ins in those rows. This relies on its inner workings."""
    if not starts:
        yield
        return
    members: list[Any] = core.envs if isinstance(core, SyncVectorEnv) else core.parent_pipes
    real = {row: members[row] for row in starts}
    # Wrappers may have changed the observations that were kept, so any value of the inner space stands in.
    stand_in = _StandIn(row_of(core.single_observation_space, create_empty_array(core.single_observation_space), 0))
    try:
        for row in real:
            members[row] = stand_in
        yield
    finally:
        for row, member in real.items():
            members[row] = member
