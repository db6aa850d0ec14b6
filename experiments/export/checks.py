"""What a user says about an export.

Whether an env's wrappers change what a policy sees or does, which an exported file would leave out.

Env workers import this module, so it imports no JAX.

Steps on which to check an export: from the env that the file is for, or at random where that cannot be made.

Whether an exported file acts as its policy does.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np

from oribi.envs.batched import EnvSource
from oribi.envs.introspection import innermost, layers
from oribi.envs.masks import MASK_KEY, MASK_NAMES
from oribi.envs.spaces import encode_mask
from oribi.envs.wrappers import Wrapper, is_vector_wrapper, name_of
from oribi.errors import OribiError, RunFailed
from oribi.experiments.evaluation import EvaluationSettings, make_arena
from oribi.experiments.export import program as ports
from oribi.experiments.export.program import Arrays
from oribi.experiments.storage.training_env import TrainingEnv
from oribi.networks.distributions import ILLEGAL
from oribi.runtime.serving import Player, TrainedModel, noise_size
from oribi.settings import Settings
from oribi.specs import Leaf, Spec
from oribi.types import TimeStep, leaves, map_tree


class ExportSettings(Settings):
    """The keywords of `export`, and the flags of `oribi export`."""

    greedy: bool = False
    """Take the most likely action, and need no noise."""
    wrapped: bool = False
    """Write the file for the env under the wrappers of training, which you then apply wherever it runs."""
    wrappers: tuple[Callable[..., Any] | str, ...] | None = None
    """Write the file for the env under these wrappers, in place of those of training."""
    env_kwargs: dict[str, Any] | None = None
    """Arguments for the env, as in an evaluation."""

    @classmethod
    def _title(cls) -> str:
        return "The export"


_NEUTRAL = ("TimeLimit", "RecordEpisodeStatistics", "OrderEnforcing")
_FOR_REWARDS = ("TransformReward", "ClipReward", "NormalizeReward")


def is_known_to_be_neutral(name: str, reads_reward: bool) -> bool:
    """Whether an import path is that of one of gymnasium's wrappers that change none of a policy's inputs."""
    module, _, kind = name.partition(":")
    return module.startswith("gymnasium.wrappers") and (kind in _NEUTRAL or (kind in _FOR_REWARDS and not reads_reward))


class WrapperCheck(NamedTuple):
    """A wrapper of training, applied so that the env raises as soon as it changes an input of the policy or an action.

    Attributes:
        wrapper: None if a stored run cannot rebuild it.
        may_be_applied: whether the env may have it already, as from a function that returns the wrapped env.
    """

    name: str
    wrapper: Wrapper | None
    may_be_applied: bool
    reads_reward: bool

    def as_wrapper(self) -> Wrapper:
        """The check as a wrapper of the kind that it checks, for single envs or for vector envs."""
        is_for_vectors = self.wrapper is not None and is_vector_wrapper(self.wrapper)
        return functools.partial(_CheckedVectorEnv, check=self) if is_for_vectors else self.apply

    def apply(self, env: Any) -> Any:
        """The env under the wrapper, or as it is if it has that wrapper already."""
        present = {name_of(type(layer)) for layer in layers(env)} if self.may_be_applied else set()
        if self.name in present or (self.wrapper is None and is_known_to_be_neutral(self.name, self.reads_reward)):
            return env
        if self.wrapper is None:
            raise OribiError(f"the wrapper {self.name} cannot be rebuilt from the run's folder.")
        inner = _Calls(env)
        try:
            wrapped = self.wrapper(env)
        except Exception:
            if self.may_be_applied and env is not innermost(env):  # Some cannot be applied twice.
                return env
            raise
        if wrapped is not env and {name_of(type(layer)) for layer in layers(wrapped)} <= present:
            return env
        _Calls(wrapped, functools.partial(self._compare, inner))
        return wrapped

    def _compare(self, inner: "_Calls", outer: "_Calls") -> None:
        seen = {"observations": (inner.observation, outer.observation), "action masks": (inner.masks, outer.masks)}
        if outer.actions:  # A reset may take steps of its own.
            seen["actions"] = inner.actions, outer.actions
            if self.reads_reward:
                seen["rewards, which this network reads"] = inner.reward, outer.reward
        inner.actions, outer.actions = [], []
        for what, pair in seen.items():
            try:
                np.testing.assert_equal(*pair)
            except (AssertionError, ValueError):
                raise OribiError(f"the wrapper {self.name} changes {what}.") from None


class _CheckedVectorEnv(gymnasium.vector.VectorWrapper):
    """Only a class counts as a wrapper for vector envs."""

    def __init__(self, env: Any, check: WrapperCheck) -> None:
        super().__init__(check.apply(env))


class _Calls:
    """Notes the actions that an env gets and what it last returned, and then calls `after`.

    It replaces the methods of that one object, because a further layer would have to suit each API of envs.
    """

    def __init__(self, env: Any, after: Callable[["_Calls"], None] = lambda calls: None) -> None:
        self.actions: list[Any] = []
        self.observation: Any = None
        self.reward: Any = None
        self.masks: Any = None
        self._step, self._reset, self._after = env.step, env.reset, after
        # Oribi reads the signature of reset, to see how it takes a seed.
        env.step, env.reset = self._note_step, functools.wraps(env.reset)(lambda *a, **k: self._note_reset(*a, **k))

    def _note_step(self, action: Any) -> Any:
        self.actions.append(copy.deepcopy(action))
        result = self._step(action)
        self._note(result[0], result[1], result[-1])
        return result

    def _note_reset(self, *args: Any, **kwargs: Any) -> Any:
        result = self._reset(*args, **kwargs)
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        self._note(result[0] if has_info else result, None, result[1] if has_info else {})
        return result

    def _note(self, observation: Any, reward: Any, info: Mapping[str, Any] | None) -> None:
        masks = {name: value for name, value in (info or {}).items() if name in MASK_NAMES}
        self.observation, self.reward, self.masks = copy.deepcopy((observation, reward, masks))
        self._after(self)


STEPS, _ENVS = 100, 3
_FOR_THE_WRAPPED_ENV = "export with wrapped=True (--wrapped), and wrap the env alike wherever the file runs."


def steps_to_check(trained: TrainedModel, env: Any, settings: ExportSettings) -> list[TimeStep]:
    """Encoded steps `[N]`, in order. Raises unless a file would fit the env as the user has named it."""
    training: TrainingEnv = trained.env
    reads_reward, record = trained.model.network.previous_reward, training.record
    is_explicit = settings.wrapped or settings.wrappers is not None
    names = [] if is_explicit else [wrapper.name for wrapper in record.env.wrappers]
    suspects = [name for name in names if not is_known_to_be_neutral(name, reads_reward)]
    if env is None:
        if not is_explicit:
            _refuse_shrunk_frames(record.env.atari_protocol, record.env_kwargs)
        if suspects:
            raise OribiError(
                f"The policy was trained under {', '.join(suspects)}, and a file holds no wrappers. Name the env, so "
                f"that they can be checked, or {_FOR_THE_WRAPPED_ENV}"
            )
        return list(_random_steps(trained.model.spec))

    source, is_own_env = training.source_for(
        env, settings.env_kwargs, settings.wrappers if is_explicit else (), None, None
    )
    if not is_explicit:
        _refuse_shrunk_frames(source.atari_protocol, source.kwargs)
    try:
        if suspects:
            wrappers: Sequence[Wrapper | None] = [None] * len(names)
            with contextlib.suppress(OribiError):  # The env may have them already.
                wrappers = training.wrappers()
            checks = [WrapperCheck(*pair, not is_own_env, reads_reward) for pair in zip(names, wrappers, strict=True)]
            _record(trained, _under(source, tuple(check.as_wrapper() for check in checks)), is_own_env, greedy=False)
        return _record(trained, source, is_own_env, settings.greedy)
    except OribiError as error:
        if not suspects:
            raise
        raise OribiError(
            f"A file holds no wrappers, and would not fit {source.name} without those of training. {error}\n"
            f"Name a function that returns the wrapped env, or {_FOR_THE_WRAPPED_ENV} "
            "If the env does the wrappers' work itself, pass wrappers=[] (--wrappers '[]')."
        ) from None


def _refuse_shrunk_frames(atari_protocol: str | None, env_kwargs: dict[str, Any]) -> None:
    if atari_protocol == "ale" and "obs_type" not in env_kwargs:
        raise OribiError(
            "Oribi turns the screens of ale-py's games grey, shrinks them to 84x84 and stacks four, which a file does "
            f"not. To give it such frames, {_FOR_THE_WRAPPED_ENV}"
        )


def _under(source: EnvSource, wrappers: tuple[Wrapper, ...]) -> EnvSource:
    """The same env with other wrappers."""
    tasks: dict[str, Any] = {"sources": tuple(_under(task, wrappers) for task in source.tasks.values())}
    return dataclasses.replace(source, wrappers=wrappers, **tasks if source.tasks else {})


def _record(trained: TrainedModel, source: EnvSource, is_own_env: bool, greedy: bool) -> list[TimeStep]:
    """The steps of the policy's own episodes. Several tasks take turns."""
    spec, settings, steps = trained.model.spec, EvaluationSettings(episodes=_ENVS, greedy=greedy), []
    with contextlib.closing(make_arena(trained, source, is_own_env, settings)) as arena:
        for name in arena.tasks:
            envs, index = arena.envs(name, spec), arena.task_index(name, trained)
            task = None if index is None else np.full(envs.num_envs, index, np.int32)
            player, step = Player(trained, seed=0), envs.reset()
            for _ in range(math.ceil(STEPS / len(arena.tasks))):
                steps.append(map_tree(np.array, step._replace(task=task)))  # An env may reuse its arrays.
                player.reset(step.first)
                step = envs.step(player.act(steps[-1], greedy))
            _refuse_illegal_actions(spec, arena.own_specs[name], name)
    return steps


def _refuse_illegal_actions(spec: Spec, own: Spec, name: str) -> None:
    """An evaluation keeps actions within another env's bounds and mask, and a file knows only those of training."""
    remedy = "Name the env of training, or none (--no-env), and restrict the file's actions yourself."
    if own.mask_source and not spec.mask_source:
        raise OribiError(f"{name} offers an action mask, and the policy was trained without one. {remedy}")
    for trained, leaf in zip(leaves(spec.action), leaves(own.action), strict=True):
        for bound, own_bound, is_beyond in ((trained.low, leaf.low, np.less), (trained.high, leaf.high, np.greater)):
            if (is_beyond(bound, own_bound) & ~np.isclose(bound, own_bound)).any():
                raise OribiError(f"The file's actions would be {trained}, but {name} takes {leaf}. {remedy}")


def _random_steps(spec: Spec) -> Iterator[TimeStep]:
    """Encoded steps `[N]` from anywhere in the spaces."""
    rng = np.random.default_rng(0)
    for _ in range(STEPS):
        dummy = spec.dummy_step(_ENVS)
        yield dummy._replace(
            observation=map_tree(lambda leaf: _random_values(leaf, rng), spec.observation),
            reward=rng.standard_normal(_ENVS, np.float32),
            first=np.zeros(_ENVS, bool),
            action_mask=map_tree(lambda mask: rng.random(mask.shape) < 0.7, dummy.action_mask),
            task=map_tree(lambda _: rng.integers(len(spec.tasks), size=_ENVS, dtype=np.int32), dummy.task),
        )


def _random_values(leaf: Leaf, rng: np.random.Generator) -> np.ndarray:
    shape = (_ENVS, *leaf.shape)
    if leaf.encoded_dtype == np.float32:  # Its bounds may be infinite.
        return rng.standard_normal(shape).clip(leaf.low, leaf.high).astype(np.float32)
    values = rng.integers(leaf.low, leaf.high, shape, endpoint=True)
    return (values - leaf.low if leaf.kind == "discrete" else values).astype(leaf.encoded_dtype)


TOLERANCE = 1e-4  # of an array's largest value, or absolute where that is below 1
_MOST_TIES = 0.01  # the share of actions that may differ, because rounding decides between choices that are level
_EXTRA_FIRST_EVERY = 17  # A game may last longer than the recording, so one row's episodes are cut this short.


def check_file(
    run_file: Callable[[Arrays], Arrays], trained: TrainedModel, steps: list[TimeStep], greedy: bool
) -> float:
    """Returns the largest difference from the policy, on the scale of `TOLERANCE`. Raises if they disagree."""
    differences = collections.defaultdict(list)
    for inputs, wanted in _policys_steps(trained, steps, greedy):
        found = run_file(inputs)
        for name in wanted:
            differences[name].append(_difference_by_row(found[name], wanted[name]))
    # The last step is taken again by one row alone, since the batch may have any size.
    found = run_file({name: x[:1] for name, x in inputs.items()})
    for name in wanted:
        differences[name].append(_difference_by_row(found[name], wanted[name][:1]))

    by_name = {name: np.concatenate(parts) for name, parts in differences.items()}
    actions = [x for name, x in by_name.items() if name.partition(".")[0] == "action"]
    ties = ~(np.max(actions, axis=0) <= TOLERANCE)
    if ties.mean() > _MOST_TIES:
        raise RunFailed(f"The file chose otherwise than the policy in {ties.sum()} of {len(ties)} actions.")
    largest = {name: x[~ties].max() for name, x in by_name.items()}
    for name, difference in largest.items():
        if not difference <= TOLERANCE:  # It may be NaN.
            raise RunFailed(f"The file's {name} differs from the policy's by {difference:.2g}, over {TOLERANCE:g}.")
    return float(max(largest.values()))


def _policys_steps(trained: TrainedModel, steps: list[TimeStep], greedy: bool) -> Iterator[tuple[Arrays, Arrays]]:
    """The file's inputs at each step, and the policy's answer. The state is the policy's, so rounding cannot add up."""
    model, player, rng = trained.model, Player(trained, seed=0), np.random.default_rng(0)
    for index, step in enumerate(steps):
        rows = len(step.first)
        if player.episodes is None or rows != len(player.episodes.beginning):
            player.reset()
            player.go_on_from(rows)
        player.reset(step.first | ((np.arange(rows) == 0) & (index % _EXTRA_FIRST_EVERY == 0)))
        assert player.episodes
        first, previous_action, memory = player.episodes
        noise = None if greedy else rng.standard_normal((rows, noise_size(model)), np.float32)
        inputs = ports.name_inputs(model, step._replace(first=first, previous_action=previous_action), memory, noise)
        # As in `Policy.act`, a mask in the observation is the only one, whatever else the env has offered.
        observation = ports.observation_in(inputs, model.spec)
        mask = encode_mask(model.spec, observation, {MASK_KEY: step.action_mask}, (rows,))
        action = player.act(step._replace(action_mask=mask), greedy, noise)
        assert player.last
        yield jax.tree.map(np.asarray, (inputs, ports.name_outputs(model, action, player.last, player.episodes.memory)))


def _difference_by_row(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    found, wanted = (np.asarray(x, np.float64).reshape(len(wanted), -1) for x in (found, wanted))
    # An illegal action's Q-value is huge, and must not set the scale for the others.
    size = np.abs(wanted)
    scale = np.maximum(size, size.max(-1, keepdims=True, initial=1, where=wanted > ILLEGAL / 2))
    return (np.abs(found - wanted) / scale).max(-1, initial=0)
