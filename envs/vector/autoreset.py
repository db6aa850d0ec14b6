"""Vector envs that reset on the ending step, or only when told to, as ones that reset on the next step.

The policy must see both the final observation and the first of the next episode, so an env that has ended has to sit
out one step of the others. The vector API has no way to ask for that.

Any vector env as one that resets on the step after an episode's end, which is Oribi's own convention.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Text
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import create_empty_array

from oribi.envs.actions import ActionGuard
from oribi.envs.introspection import class_names, innermost, vector_core
from oribi.envs.masks import MaskReader
from oribi.envs.spaces import describe_spaces
from oribi.envs.vector.pool_view import PoolView, is_pool
from oribi.envs.vector.rows import (
    Info,
    Layer,
    as_one_info,
    find_mask_methods,
    row_of,
    split_info,
    with_infos,
    with_rows,
)
from oribi.errors import OribiError
from oribi.types import leaves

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


_MEMBERS = ("num_envs", "single_observation_space", "single_action_space", "reset", "step")
_UNIT_REWARDS = ("freeway", "ice_hockey", "pong", "robotank", "tennis")  # Atari games that clipping leaves as they are


def is_vector_env(env: Any) -> bool:
    """Whether it follows gymnasium's vector API or derives from its base class, or is one of envpool's pools."""
    is_derived = not class_names(env).isdisjoint(("gymnasium.VectorEnv", "gym.VectorEnv"))
    return is_derived or is_pool(vector_core(env)) or hasattr(env, "single_observation_space")


def standardize(env: Any) -> Layer:
    """A view of it, which leaves the env itself as it is."""
    core = vector_core(env)
    if is_pool(core):
        return PoolView(env)
    if missing := [name for name in _MEMBERS if getattr(env, name, None) is None]:
        raise OribiError(
            f"the vector env {type(env).__name__} has no {' and no '.join(missing)}, which gymnasium's vector API "
            "asks for. Add what is missing. If it was made from a PettingZoo game, as SuperSuit's are, give a "
            "function that makes the parallel env instead."
        )
    if "ale_py.AtariVectorEnv" in class_names(core):
        _refuse_altered_returns(getattr(core.spec, "kwargs", None))
    if hasattr(core, "recv") and getattr(core, "batch_size", env.num_envs) != env.num_envs:
        raise OribiError("it steps only some of its envs at a time. Make it without batch_size.")
    if isinstance(core, SyncVectorEnv) and len({id(innermost(each)) for each in core.envs}) < core.num_envs:
        raise OribiError("its envs are one and the same object. Make a new one in each of its functions.")
    if isinstance(core, AsyncVectorEnv) and core.shared_memory and _holds_text(core.single_observation_space):
        raise OribiError("gymnasium's shared memory garbles Text. Make the vector env with shared_memory=False.")
    view = _Seeded(env)
    mode = _autoreset_mode(env)
    return view if mode == AutoresetMode.NEXT_STEP else LateResets(view, env, mode)


def _refuse_altered_returns(options: dict[str, Any] | None) -> None:
    """`options` are those that `gymnasium.make_vec` notes. ale-py's class keeps no record of its own."""
    if options is None:
        return
    clips = options.get("reward_clipping", True) and options.get("game") not in _UNIT_REWARDS
    if clips or options.get("episodic_life"):
        raise OribiError(
            "it clips rewards or ends an episode at a lost life, so its returns would not be the game's scores. Make "
            "it with reward_clipping=False and episodic_life=False, and set the agent's clip_rewards. An envpool id, "
            "such as Breakout-v5, ends episodes at a lost life and still reports full games."
        )


def _holds_text(space: Any) -> bool:
    parts = getattr(space, "spaces", ())
    return isinstance(space, Text) or any(map(_holds_text, parts.values() if isinstance(parts, dict) else parts))


class _Seeded(Layer):
    """A layer that takes a seed for each env, as only gymnasium's own vector envs are sure to, and gives dict infos."""

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if isinstance(seed, list) and not isinstance(vector_core(self.env), SyncVectorEnv | AsyncVectorEnv):
            seed = seed[0] // 2  # The others often count on from it, within int32.
        result = super().reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise OribiError("reset must return (observations, info).")
        return result[0], as_one_info(result[1])

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        result = self.env.step(actions)
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise OribiError("step must return (observations, rewards, terminations, truncations, info).")
        observation, reward, terminated, truncated, info = result
        return observation, reward, terminated, truncated, as_one_info(info)


def _autoreset_mode(env: Any) -> AutoresetMode:
    """The attribute comes first, because gymnasium and ale-py write the mode into metadata that a class shares."""
    attribute = getattr(vector_core(env), "autoreset_mode", None)
    declared = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    mode = next((mode for mode in (attribute, declared) if mode is not None), AutoresetMode.NEXT_STEP)
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise OribiError(f"its autoreset_mode is {mode!r}. Use one of gymnasium.vector.AutoresetMode.") from None
