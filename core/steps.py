"""What flows from envs to the learner."""

from typing import Any, NamedTuple

from oribi.trees import Tree

Array = Any  # NumPy or JAX


class TimeStep(NamedTuple):
    """What a batch of envs shows after one step. Every array has the same leading axes.

    The step that ends an episode carries its final observation. The next one has `first` set, and the move
    between the two is no transition. An episode that was cut short is followed by `first` with no end before it.
    """

    observation: Tree
    reward: Array  # received on arriving here; 0 on a first step
    first: Array
    terminated: Array
    truncated: Array
    game_over: Array  # the score is final. An Atari life can end an episode without ending the game.
    action_mask: Array | None  # the legal choices of all discrete parts, side by side
    previous_action: Array  # float32: the index of each discrete choice, then each continuous value
    task: Array | None = None  # int32, where a run has several: the index of the env's in `Spec.tasks`


class Trajectory(NamedTuple):
    """B unrolls of T transitions. The last step of one unroll is the first of that env's next."""

    steps: TimeStep  # [T + 1, B, ...]
    extras: dict[str, Array]  # [T, B, ...]: what the agent recorded as it acted
    memory: Tree  # [B, ...]: the state before the first step

    @property
    def valid(self) -> Array:
        """[T, B]: true for transitions, false for resets and padding."""
        return ~self.steps.first[1:]

    @property
    def num_unrolls(self) -> int:
        """B."""
        return self.steps.first.shape[1]
