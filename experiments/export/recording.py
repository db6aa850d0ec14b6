"""Steps on which to check an export: from the policy's own games, or at random where its env cannot be made."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from oribi.experiments.evaluation.evaluate import make_arena
from oribi.experiments.evaluation.settings import EvaluationSettings
from oribi.runtime.serving.player import Player, TrainedModel
from oribi.specs import Leaf, Spec
from oribi.steps import TimeStep
from oribi.trees import map_tree

STEPS, _ENVS = 100, 3


def record_games(trained: TrainedModel, env: Any, greedy: bool) -> list[TimeStep]:
    """Encoded steps `[N]`, in order. Several tasks take turns."""
    spec, settings, steps = trained.model.spec, EvaluationSettings(episodes=_ENVS), []
    with contextlib.closing(make_arena(trained, env, settings)) as arena:
        tasks = list(arena.envs(spec))
        for name, envs in tasks:
            index = spec.tasks.index(name) if name in spec.tasks else 0
            task = np.full(envs.num_envs, index, np.int32) if spec.tasks else None
            player, step = Player(trained, seed=0), envs.reset()
            for _ in range(math.ceil(STEPS / len(tasks))):
                steps.append(map_tree(np.array, step._replace(task=task)))  # An env may reuse its arrays.
                player.reset(step.first)
                step = envs.step(player.act(steps[-1], greedy))
    return steps


def random_steps(spec: Spec) -> Iterator[TimeStep]:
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
