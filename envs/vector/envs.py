"""A vector env that resets on the next step, as a batch of Oribi's."""

from typing import Any

import numpy as np

from oribi.envs import masks
from oribi.envs.actions import ActionGuard
from oribi.envs.batched import BatchedEnv, EnvEvents, RowFault
from oribi.envs.introspection import layers
from oribi.envs.masks import LARGEST_FLOAT, as_numbers, encode_scalar
from oribi.envs.spaces import describe_spaces, encode_observation
from oribi.envs.vector.pool_view import PoolView
from oribi.envs.vector.rows import call_each, find_mask_methods, row_of
from oribi.errors import OribiError
from oribi.specs import Spec
from oribi.types import TimeStep, Tree

_FINAL_KEYS = frozenset(("final_obs", "final_observation", "terminal_observation"))


class VectorEnvs(BatchedEnv):
    """Its steps may share arrays with the env. A fault of one env is a `RowFault`."""

    def __init__(self, env: Any, seeds: list[int], info_keys: tuple[str, ...]) -> None:
        self.num_envs, self.events = env.num_envs, EnvEvents()
        self._env, self._seed, self._info_keys = env, seeds[0], info_keys
        self._pool = next((layer for layer in layers(env) if isinstance(layer, PoolView)), None)
        # Only a reset shows what `info` holds. The first call of reset() returns this one.
        self._unused_start: Any = env.reset(seed=seeds)
        observation, info = self._unused_start
        frames = env.stacked_frames if isinstance(env, PoolView) else 1  # A wrapper may have rearranged them.
        spec = describe_spaces(env.single_observation_space, env.single_action_space, info or {}, frames)
        self._masks = masks.MaskReader(spec, self.events.warn, find_mask_methods(env) if spec.choices else None)
        self._encode_observation(spec, observation)
        self._masks.read_batch(observation, info or {}, self.num_envs)
        self._own = self._masks.complete_spec()
        self.conform_to(self._own)
        self._ended = np.zeros(self.num_envs, bool)
        self._unseen_mask: np.ndarray | None = None  # one that the policy was trained without

    def conform_to(self, spec: Spec) -> None:
        self._guard = ActionGuard(self._own, spec, self._seed, self.events.warn)
        self.spec = spec

    def reset(self) -> TimeStep:
        observation, info = self._unused_start or self._env.reset()
        self._unused_start = None
        self._ended = np.zeros(self.num_envs, bool)
        return self._with_observation(self.spec.dummy_step(self.num_envs), observation, info or {})

    def step(self, actions: Tree) -> TimeStep:
        return self._encode(self._env.step(self._guard(actions, self._unseen_mask)))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return call_each(self._env, name, args, kwargs)

    def close(self) -> None:
        self._env.close()

    def _encode(self, result: Any) -> TimeStep:
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise OribiError("step must return (observations, rewards, terminations, truncations, info).")
        observation, reward, terminated, truncated, info = result
        # After a lost life nothing in envpool's output marks the reset, so it is told from the end before it.
        first = self._ended
        terminated = self._column(terminated, "terminated").astype(bool) & ~first
        truncated = self._column(truncated, "truncated").astype(bool) & ~(terminated | first)
        self._ended = terminated | truncated
        reward = np.where(first, 0, self._column(reward, "the reward"))  # Some simulators pay for a reset.
        if not (finite := np.abs(reward) <= LARGEST_FLOAT).all():
            raise RowFault(int(finite.argmin()), f"the reward is {reward[finite.argmin()]}, but it must be finite.")
        info = info or {}
        if not _FINAL_KEYS.isdisjoint(info):
            raise OribiError(
                "its info has final observations, so it resets on an episode's last step. Reset on the step after "
                "that instead. Or declare metadata['autoreset_mode'] = AutoresetMode.SAME_STEP, give them as "
                "info['final_obs'], and support reset(options={'reset_mask': mask})."
            )
        for key in self._info_keys:
            self._collect(key, info, ~first)
        step = TimeStep(
            observation=None,
            reward=reward.astype(np.float32, copy=False),
            first=first,
            terminated=terminated,
            truncated=truncated,
            game_over=self._ended & ~self._pool.life_lost if self._pool else self._ended.copy(),
            action_mask=None,
            previous_action=None,
        )
        return self._with_observation(step, observation, info)

    def _column(self, values: Any, name: str) -> np.ndarray:
        array = as_numbers(values, name)
        if array.size != self.num_envs:
            raise OribiError(
                f"{name} has shape {array.shape}, but it must hold a number for each of {self.num_envs} envs."
            )
        return array.reshape(-1)

    def _collect(self, key: str, info: dict[str, Any], stepped: np.ndarray) -> None:
        if key not in info:
            return
        column, name = info[key], f"info[{key!r}]"
        if np.shape(column)[:1] != (self.num_envs,):  # It is about the whole batch.
            column = [column] * self.num_envs
        rows = np.flatnonzero(stepped & masks.rows_with(info, key))
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype != object:
            self.events.add_info(key, rows.tolist(), as_numbers(column[rows], name).astype(float).tolist())
            return
        given = [row for row in rows.tolist() if column[row] is not None]
        self.events.add_info(key, given, [float(encode_scalar(column[row], name)) for row in given])

    def _with_observation(self, step: TimeStep, observation: Any, info: dict[str, Any]) -> TimeStep:
        step = step._replace(observation=self._encode_observation(self.spec, observation))
        offered = self._masks.read_batch(observation, info, self.num_envs)
        if self.spec.mask_source is None:
            if self._own.mask_source:
                self._unseen_mask = None if offered is None else offered[0]
            elif offered and (late := ~(offered[0].all(1) | self._ended)).any():
                raise RowFault(int(late.argmax()), self._masks.describe_late_mask())
            return step
        mask, given = offered or (np.ones((self.num_envs, sum(self.spec.choices)), bool), np.zeros(self.num_envs, bool))
        if self._pool:  # Jumanji may wall a player in from the start, and then plays on to its time limit.
            mask |= ~(mask.any(1) | self._ended)[:, None]
        for sound, cause in ((given, masks.MISSING), (mask.any(1), masks.ALLOWS_NOTHING)):
            if not (sound | self._ended).all():
                raise RowFault(int((sound | self._ended).argmin()), cause)
        return step._replace(action_mask=mask | step.terminated[:, None])

    def _encode_observation(self, spec: Spec, observation: Any) -> Tree:
        try:
            return encode_observation(spec.observation, observation, (self.num_envs,))
        except OribiError as whole:  # Look for the env that is at fault.
            for row in range(self.num_envs):
                try:
                    encode_observation(spec.observation, row_of(self._env.single_observation_space, observation, row))
                except OribiError as error:
                    raise RowFault(row, str(error)) from None
                except (LookupError, TypeError, ValueError):
                    break
            raise whole from None
