"""A policy's network as a pure function of what its env gives, which JAX can compile and differentiate.

A trained policy, in the env's own spaces.
"""

import functools
import operator
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oribi.envs.actions import ActionDecoder, single_action
from oribi.envs.masks import MASK_KEY, as_mask, mask_keys
from oribi.envs.spaces import encode_mask, encode_observation
from oribi.errors import OribiError
from oribi.networks import Prediction
from oribi.networks.built_model import BuiltModel
from oribi.networks.parts import describe_shapes
from oribi.runtime.serving import Player, Serving, TrainedModel
from oribi.specs import Leaf
from oribi.types import TimeStep, Tree, leaves, map_tree


def leading_axes(spec: Tree, value: Any) -> tuple[int, ...]:
    """The axes that the observation's first leaf has before those of its space."""
    try:
        while not isinstance(spec, Leaf):
            key = next(iter(spec)) if isinstance(spec, dict) else 0
            spec, value = spec[key], value[key]
        if spec.kind == "text":
            single = isinstance(value, str | bytes) or (np.ndim(value) == 1 and np.asarray(value).dtype == np.uint8)
            return () if single else (len(value),)
        return np.shape(value)[: max(0, np.ndim(value) - len(spec.shape))]
    except (LookupError, TypeError, ValueError):
        return ()  # Encoding names what is wrong with it.


def shown_memory(memory: Tree) -> Tree:
    """The memory as users see it: with separate_value a dict of "policy" and "value", and otherwise the one state."""
    return memory.get("shared", memory)


def memory_by_tower(model: BuiltModel, shown: Tree) -> tuple[Tree, tuple[int, ...]]:
    """The inverse of `shown_memory`, always with an axis of rows, and the batch axis that it came with, if any."""
    dummy, given = model.initial_memory(1), jax.tree.leaves(shown)
    wanted, structure = jax.tree.flatten(dummy)
    batch = np.shape(given[0])[: max(0, np.ndim(given[0]) - wanted[0].ndim + 1)] if given and wanted else ()
    if len(batch) > 1 or [np.shape(x) for x in given] != [batch + x.shape[1:] for x in wanted]:
        one = describe_shapes(shown_memory(jax.tree.map(lambda x: x[0], dummy)))
        raise OribiError(f"The memory is {describe_shapes(shown)}, but that of one episode is {one}.")
    rows = [jnp.asarray(x, like.dtype).reshape(-1, *like.shape[1:]) for x, like in zip(given, wanted, strict=True)]
    return jax.tree.unflatten(structure, rows), batch


def apply(model: BuiltModel, params: Tree, observation: Any, memory: Tree, **given: Any) -> tuple[Prediction, Tree]:
    """`Policy.apply`. `given` has the other fields of the steps, of which any may be None."""
    leading = leading_axes(model.spec.observation, observation)
    if len(leading) > 2:
        raise OribiError(f"The observation has the axes {leading} before its own. Give none, [N] or [T, N].")
    length, rows = (1, 1, *leading)[-2:]
    has_memory = bool(jax.tree.leaves(model.initial_memory(1)))
    read = {"previous_action": model.network.previous_action, "reward": model.network.previous_reward}
    if missing := [name for name in read if read[name] and given[name] is None]:
        # Neither is read on an episode's first step. Without a memory, a step is one if it comes with nothing else.
        begins = memory is None if has_memory else all(given[name] is None for name in (*read, "first"))
        if length > 1 or not begins:
            raise OribiError(f"This policy's network reads {' and '.join(missing)}. Pass that to apply.")
        given = given | {"first": True}
    steps = encode_steps(model, observation, leading, given)
    if model.spec.mask_source == "info" and given["action_mask"] is None:
        steps = steps._replace(action_mask=None)  # The prediction then refuses what depends on the mask.
    steps = jax.tree.map(lambda x: jnp.asarray(x).reshape(length, rows, *x.shape[len(leading) :]), steps)
    if has_memory and memory is not None:
        state, batch = memory_by_tower(model, memory)
        if batch != leading[-1:]:
            raise OribiError(f"The memory has the batch axis {batch}, but the observation has {leading[-1:]}.")
    else:
        state = model.initial_memory(rows)
    if has_memory and memory is None:
        steps = steps._replace(first=steps.first.at[0].set(True))

    prediction, state = model.unroll(params, steps, state)
    for _ in range(2 - len(leading)):
        prediction = prediction[0]
    return prediction, shown_memory(state if leading else jax.tree.map(lambda x: x[0], state))


def encode_steps(model: BuiltModel, observation: Any, leading: tuple[int, ...], given: dict[str, Any]) -> TimeStep:
    """Steps from an env's own observations, which may be traced. `given` is as in `apply`."""
    spec = model.spec
    if spec.mask_source == "observation":
        mask = functools.reduce(operator.getitem, mask_keys(spec), observation)
        parts = [jnp.reshape(jnp.asarray(part), (*leading, -1)) for part in leaves(mask)]
        mask, further = jnp.concatenate(parts, axis=-1), given.get("action_mask")
        given = given | {"action_mask": mask if further is None else jnp.logical_and(mask, jnp.asarray(further))}
    dummy = spec.dummy_step(*leading)._replace(first=np.zeros(leading, bool))
    fields = {}
    for name, value in given.items():
        like = getattr(dummy, name)
        if value is not None and (like is None or np.shape(value) not in ((), like.shape)):
            needed = "this policy takes none" if like is None else f"{like.shape} is needed"
            raise OribiError(f"{name} has the shape {np.shape(value)}, but {needed}.")
        if value is not None:
            fields[name] = jnp.broadcast_to(jnp.asarray(value).astype(like.dtype), like.shape)
    try:
        encoded = map_tree(lambda leaf, x: _encode(leaf, x, leading), spec.observation, observation)
    except (LookupError, TypeError, ValueError):
        encoded = encode_observation(spec.observation, observation, leading)  # It names what is wrong.
    return dummy._replace(observation=encoded, **fields)


def _encode(leaf: Leaf, value: Any, leading: tuple[int, ...]) -> Any:
    """Values that JAX holds may be traced, so only their shape is checked."""
    if not isinstance(value, jax.Array):
        return encode_observation(leaf, value, leading)
    if value.shape != leading + leaf.shape:
        raise OribiError(f"The observation has the shape {value.shape}, but its space says {leading + leaf.shape}.")
    offset = leaf.low.reshape((1,) * len(leading) + leaf.shape) if leaf.kind == "discrete" else 0
    return (value - offset).astype(leaf.encoded_dtype)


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
        return None if episodes is None else self._show(shown_memory(episodes.memory))

    @memory.setter
    def memory(self, state: Tree) -> None:
        if not jax.tree.leaves(state):
            self._player.reset()
            return
        memory, batch = memory_by_tower(self._trained.model, state)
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
        leading = leading_axes(self._spec.observation, observation)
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
        step = self._spec.dummy_step(rows)._replace(observation=encoded, action_mask=mask)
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
        return apply(self._trained.model, params, observation, memory, task=task, **steps)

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
