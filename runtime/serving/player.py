"""Playing with a trained model: the memory and the previous action of each episode, from one step to the next."""

from typing import Any, NamedTuple

import numpy as np

from oribi.envs.spaces.actions import ActionDecoder
from oribi.errors import OribiError
from oribi.networks.built_model import BuiltModel
from oribi.runtime.keys import make_key
from oribi.runtime.monitoring.progress import Clock
from oribi.runtime.serving.serving import Decision, Serving
from oribi.steps import Array, TimeStep
from oribi.trees import Tree


class TrainedModel(NamedTuple):
    """What a policy is made of: a run at one moment."""

    serving: Serving
    params: Tree
    clock: Clock
    reward_scale: float | None  # the factor on the rewards that the agent learns from, if it is known
    env: Any  # the `TrainingEnv`, from which an evaluation makes the same env
    longest_episode: int = 0  # in steps, among the recent episodes of training

    @property
    def model(self) -> BuiltModel:
        """The network."""
        return self.serving.model


class Episodes(NamedTuple):
    """What a player carries for `N` episodes."""

    beginning: np.ndarray  # [N]: those whose next step is their first
    previous_action: Array  # [N, A]
    memory: Tree  # [N, ...]


class Player:
    """Acts on encoded steps, in any number of episodes at once. After a reset of all, it has none."""

    def __init__(self, trained: TrainedModel, seed: int) -> None:
        self._trained, self._model = trained, trained.model
        self._decode = ActionDecoder(trained.model.spec)
        self.episodes: Episodes | None = None
        self.last: Decision | None = None
        self._may_be_greedy = False
        self.reseed(seed)

    def reseed(self, seed: int) -> None:
        """Starts sampling anew."""
        self._key = make_key(seed)

    def reset(self, where: Array | None = None) -> None:
        """Begins new episodes: all, or those `where` it is true."""
        if where is None:
            self.episodes = self.last = None
        elif self.episodes is not None:
            beginning = self.episodes.beginning
            if np.size(where) != len(beginning):
                rows = len(beginning)
                raise OribiError(f"reset needs one boolean for each of the {rows} rows, not {np.size(where)}.")
            self.episodes = self.episodes._replace(beginning=beginning | np.asarray(where, bool).reshape(-1))

    def go_on_from(self, rows: int, **state: Tree) -> None:
        """Replaces the memory or the previous action of so many episodes, which then count as under way."""
        known = self.episodes if self.episodes and len(self.episodes.beginning) == rows else self._new_episodes(rows)
        self.episodes = known._replace(beginning=np.zeros(rows, bool), **state)

    def act(self, step: TimeStep, greedy: bool, noise: Array | None = None) -> Tree:
        """Actions `[N, ...]` in the env's space. The step's own `first` and `previous_action` are ignored.

        `noise` is as in `Serving.decide`.
        """
        rows, network, trained = len(step.reward), self._model.network, self._trained
        if greedy and not self._may_be_greedy:
            trained.serving.check_greedy(trained.params, trained.clock)
            self._may_be_greedy = True
        if self.episodes is not None and rows != len(self.episodes.beginning):
            if network.memory != "none" or network.previous_action:
                remembered = len(self.episodes.beginning)
                raise OribiError(f"The policy remembers {remembered} episode(s) but got {rows}. Call reset() first.")
            self.reset()
        beginning, previous_action, memory = self.episodes or self._new_episodes(rows)
        step = step._replace(first=beginning, previous_action=previous_action)
        decide = trained.serving.decide(greedy)
        self.last, memory, self._key = decide(trained.params, trained.clock, step, memory, self._key, noise)
        self.episodes = Episodes(np.zeros(rows, bool), self.last.action, memory)
        return self._decode(np.asarray(self.last.action))

    def _new_episodes(self, rows: int) -> Episodes:
        no_action = np.zeros((rows, self._model.spaces.action_size), np.float32)
        return Episodes(np.ones(rows, bool), no_action, self._model.blank_memory(rows))
