"""Steps on which to check an export: from the env that the file is for, or at random where that cannot be made."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from oribi.envs.source import EnvSource
from oribi.envs.wrappers import Wrapper
from oribi.errors import OribiError
from oribi.experiments.evaluation.evaluate import make_arena
from oribi.experiments.evaluation.settings import EvaluationSettings
from oribi.experiments.export.settings import ExportSettings
from oribi.experiments.export.wrappers import WrapperCheck, is_known_to_be_neutral
from oribi.experiments.storage.training_env import TrainingEnv
from oribi.runtime.serving.player import Player, TrainedModel
from oribi.specs import Leaf, Spec
from oribi.steps import TimeStep
from oribi.trees import leaves, map_tree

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
        blank = spec.blank_step(_ENVS)
        yield blank._replace(
            observation=map_tree(lambda leaf: _random_values(leaf, rng), spec.observation),
            reward=rng.standard_normal(_ENVS, np.float32),
            first=np.zeros(_ENVS, bool),
            action_mask=map_tree(lambda mask: rng.random(mask.shape) < 0.7, blank.action_mask),
            task=map_tree(lambda _: rng.integers(len(spec.tasks), size=_ENVS, dtype=np.int32), blank.task),
        )


def _random_values(leaf: Leaf, rng: np.random.Generator) -> np.ndarray:
    shape = (_ENVS, *leaf.shape)
    if leaf.encoded_dtype == np.float32:  # Its bounds may be infinite.
        return rng.standard_normal(shape).clip(leaf.low, leaf.high).astype(np.float32)
    values = rng.integers(leaf.low, leaf.high, shape, endpoint=True)
    return (values - leaf.low if leaf.kind == "discrete" else values).astype(leaf.encoded_dtype)
