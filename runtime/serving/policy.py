"""A trained policy, in the env's own spaces."""

import weakref
from typing import Any

import jax
import numpy as np

from oribi.envs.spaces.actions import ActionDecoder, single_action
from oribi.envs.spaces.masks import MASK_KEY, as_mask
from oribi.envs.spaces.observations import encode_mask, encode_observation
from oribi.errors import OribiError
from oribi.networks import Prediction
from oribi.networks.building.part import describe_shapes
from oribi.runtime.serving import pure
from oribi.runtime.serving.player import Player, TrainedModel
from oribi.runtime.serving.serving import Serving
from oribi.trees import Tree

# The defaults of `act`, which are zeros that can be told from a caller's by their identity.
_NO_REWARD, _NO_TASK = (type("Default", (kind,), {})(0) for kind in (float, int))
_SERVING_BY_ARRAY: dict[int, Serving] = {}  # by the id of a policy's first array, for as long as that array lives


class Policy:
    """Acts on one observation or a batch, and keeps its own memory and previous action.

    Get one from `run.policy`, `trainer.policy` or `oribi.load`. After acting on a batch of `N`, its `outputs`,
    `value` and `memory` have a leading axis of `N`. Before the first action and after `reset()`, they are None.
    """

    def __init__(self, trained: TrainedModel, seed: int = 0) -> None:
        self._trained = trained._replace(params=jax.device_put(trained.params))
        self._spec = trained.model.spec
        self._player = Player(self._trained, seed)
        self._batched = False
        first = jax.tree.leaves(self._trained.params)[0]
        _SERVING_BY_ARRAY[id(first)] = trained.serving
        weakref.finalize(first, _SERVING_BY_ARRAY.pop, id(first), None)

    @property
    def params(self) -> Tree:
        """The weights, the normaliser's statistics and the agent's own parts. docs/new-agent.md has the layout."""
        return self._trained.params

    @property
    def outputs(self) -> np.ndarray | None:
        """`[n]`: the distribution's parameters, or the Q-values, behind the last action."""
        last = self._player.last
        return None if last is None else self._show(last.outputs)

    @property
    def value(self) -> np.ndarray | None:
        """The value of the last observation, on the scale that the agent learned it on."""
        last = self._player.last
        return None if last is None else self._show(last.value)

    @property
    def env_value(self) -> np.ndarray | None:
        """That value as a discounted sum of the env's own rewards. With clip_rewards, they count as clipped."""
        last, scale = self._player.last, self._trained.reward_scale
        return None if last is None or scale is None else self._show(last.unscaled_value) / scale

    @property
    def memory(self) -> Tree:
        """The memory's state after the last action. With separate_value, a dict of "policy" and "value".

        Set it to go on from another state, of one episode or of a batch.
        """
        episodes = self._player.episodes
        return None if episodes is None else self._show(pure.shown_memory(episodes.memory))

    @memory.setter
    def memory(self, state: Tree) -> None:
        if not jax.tree.leaves(state):
            self._player.reset()
            return
        memory, batch = pure.memory_by_tower(self._trained.model, state)
        self._player.go_on_from(batch[0] if batch else 1, memory=memory)
        self._batched = bool(batch)

    @property
    def previous_action(self) -> np.ndarray | None:
        """`[A]`, the last action as `encode_action` gives it. Set it beside `memory` if the network reads it."""
        episodes = self._player.episodes
        return None if episodes is None else self._show(episodes.previous_action)

    @previous_action.setter
    def previous_action(self, action: Any) -> None:
        action, size = np.asarray(action, np.float32), self._trained.model.spaces.action_size
        if action.ndim not in (1, 2) or action.shape[-1] != size:
            raise OribiError(f"previous_action has the shape {action.shape}, but ({size},) or (N, {size}) is needed.")
        self._player.go_on_from(action.size // size, previous_action=action.reshape(-1, size))
        self._batched = action.ndim == 2

    def reset(self, where: Any = None, *, seed: int | None = None) -> None:
        """Begins new episodes.

        Args:
            where: `[N]` booleans, to begin them only in those rows of a batch. By default, in all.
            seed: starts sampling anew from this seed.
        """
        if seed is not None:
            self._player.reseed(seed)
        self._player.reset(where)

    def act(
        self,
        observation: Any,
        reward: Any = _NO_REWARD,
        greedy: bool = False,
        *,
        action_mask: Any = None,
        task: Any = _NO_TASK,
    ) -> Any:
        """Chooses an action.

        Args:
            observation: one from the env, or a batch with a leading axis of `N` on every leaf, as gymnasium's
                vector envs give.
            reward: the one that came with the observation, or `[N]` of them. A network with `previous_reward`
                requires it after an episode's first step.
            greedy: take the most likely action instead of sampling.
            action_mask: `[choices]` or `[N, choices]`, the legal choices. A policy that was trained with a mask
                outside the observation requires it.
            task: the index of the env's task, or `[N]` of them. PopArt's value is for that task. An agent of yours
                whose action depends on it requires it.

        Returns:
            An action in the env's space, or a batch of them.
        """
        leading = pure.leading_axes(self._spec.observation, observation)
        leading = leading if len(leading) == 1 else ()
        rows = leading[0] if leading else 1
        self._refuse_missing_inputs(reward, action_mask, task, bool(greedy))
        if np.size(reward) not in (1, rows):
            raise OribiError(f"There are {np.size(reward)} rewards for {rows} observation(s).")
        encoded = encode_observation(self._spec.observation, observation, leading)
        mask = encode_mask(self._spec, observation, {MASK_KEY: action_mask}, leading)
        if action_mask is not None and self._spec.mask_source != "info":
            given = as_mask(self._spec, action_mask, "action_mask", leading)
            mask = given if mask is None else mask & given
        if not leading:
            encoded, mask = jax.tree.map(lambda x: x[None], (encoded, mask))
        step = self._spec.blank_step(rows)._replace(observation=encoded, action_mask=mask)
        step.reward[:] = np.ravel(reward)
        if np.size(task) not in (1, rows) or not np.isin(task, range(self._trained.model.spaces.num_tasks)).all():
            raise OribiError(
                f"task={task!r} is not valid. The policy has {len(self._spec.tasks) or 1} task(s), from 0."
            )
        if step.task is not None:
            step.task[:] = np.ravel(task)
        actions = self._player.act(step, bool(greedy))
        self._batched = bool(leading)
        return actions if self._batched else single_action(actions, 0)

    def apply(
        self,
        params: Tree,
        observation: Any,
        memory: Tree = None,
        *,
        first: Any = None,
        previous_action: Any = None,
        reward: Any = None,
        action_mask: Any = None,
        task: Any = None,
    ) -> tuple[Prediction, Tree]:
        """The network as a pure function, for `jax.jit`, `jax.grad` and `jax.vmap`. The policy itself is not changed.

        Args:
            params: `policy.params`, or others in their layout.
            observation: as the env gives it, with the leading axes `[]`, `[N]` or `[T, N]`. They are written `...`.
            memory: as in `policy.memory`, from before these steps. With None, episodes begin here.
            first: `[...]`, true where an episode begins.
            previous_action: `[..., A]`, as from `encode_action`. A network that reads it requires it, except on
                a single step with which episodes begin.
            reward: `[...]`, the one that came with each observation. It is required as `previous_action` is.
            action_mask: `[..., choices]`, for envs that do not give it in the observation, or True to allow every
                action. Without it, such a policy's prediction has its `value` and features, but no `policy` and no
                `q_values`.
            task: `[...]`, as in `act`.

        Returns:
            The prediction `[...]`, and the memory after the last step.
        """
        steps = {"first": first, "previous_action": previous_action, "reward": reward, "action_mask": action_mask}
        return pure.apply(self._trained.model, params, observation, memory, task=task, **steps)

    def encode_action(self, action: Any) -> np.ndarray:
        """Actions from the env's space as the rows `[..., A]` that a prediction's `policy` and `action_index` take.

        Args:
            action: one, or many with the same leading axes on every leaf.
        """
        return ActionDecoder(self._spec).encode(action)

    def with_params(self, params: Tree) -> "Policy":
        """A new policy that differs from this one in its parameters alone.

        Args:
            params: in the layout of `policy.params`.
        """
        if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, self.params):
            found, needed = describe_shapes(params)[:300], describe_shapes(self.params)[:300]
            raise OribiError(f"The parameters are {found}, but this policy's are {needed}.")
        return Policy(self._trained._replace(params=params))

    def _refuse_missing_inputs(self, reward: Any, action_mask: Any, task: Any, greedy: bool) -> None:
        if action_mask is None and self._spec.mask_source == "info":
            origin = self._spec.mask_origin or f"info[{MASK_KEY!r}]"
            raise OribiError(f"This policy was trained with the mask in {origin}. Pass action_mask at every step.")
        episodes = self._player.episodes
        is_under_way = episodes is not None and not episodes.beginning.all()
        if reward is _NO_REWARD and self._trained.model.network.previous_reward and is_under_way:
            raise OribiError(
                "This policy was trained with previous_reward. Call act(observation, reward), or reset() if a new "
                "episode begins here."
            )
        if task is _NO_TASK and self._spec.tasks and self._trained.serving.action_reads("task", greedy):
            raise OribiError(f"This policy acts by its task. Pass task, as an index into {list(self._spec.tasks)}.")

    def _show(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: np.asarray(x) if self._batched else np.asarray(x)[0], tree)


def trained_model_of(policy: Policy) -> TrainedModel:
    """What a policy is made of. It is no method, because those of `Policy` are public."""
    return policy._trained  # noqa: SLF001


def serving_of(params: Tree) -> Serving | None:
    """The network and the agent of the policy that these very arrays came from, if they came from one."""
    return _SERVING_BY_ARRAY.get(id(next(iter(jax.tree.leaves(params)), None)))
