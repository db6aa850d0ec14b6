"""A game on PettingZoo's parallel API, in which every player has a row and all share one policy."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from oribi.envs.adapters.adapter import Adapter, Place
from oribi.envs.adapters.seat import Seat
from oribi.envs.spaces.describe import describe_spaces
from oribi.errors import OribiError
from oribi.specs import Spec
from oribi.steps import TimeStep
from oribi.trees import Tree


class PlayersAdapter(Adapter):
    """The row of a player who has left, or has yet to join, shows first steps. No transition leads to those."""

    are_players = True

    def __init__(self, env: Any, place: Place) -> None:
        super().__init__(env, place)
        if not getattr(env, "possible_agents", None):
            raise OribiError("it has no possible_agents. List every agent that can appear, since each needs a row.")
        self._agents = list(env.possible_agents)
        self.width = len(self._agents)
        self._unused_start: tuple[Mapping[Any, Any], Mapping[Any, Any]] | None = None
        self._playing: dict[Any, Any] = {}  # the latest observation of each player who is in the game

    def start(self) -> Spec:
        self._unused_start = observations, infos = self._begin_game(seed=self.place.seeds[0])
        first, *others = self._agents
        shared = describe_spaces(*self._spaces(first), {})
        for agent in others:
            if differences := shared.differences(describe_spaces(*self._spaces(agent), {})):
                raise OribiError(
                    f"its players cannot share a policy, because the spaces of {agent!r} are not those of {first!r}: "
                    f"{'; '.join(differences)}. Pad them, as SuperSuit's pad_observations and pad_action_space do."
                )
        self._seats = {
            agent: Seat(dataclasses.replace(self.place, row=row), functools.partial(self._spaces, agent))
            for row, agent in enumerate(self._agents, self.place.row)
        }
        # Players who join later are taken to offer a mask as the first one does.
        present = self.env.agents[0]
        specs = [seat.describe(observations[present], infos.get(present) or {}) for seat in self._seats.values()]
        return specs[0]

    def conform_to(self, spec: Spec) -> None:
        for seat in self._seats.values():
            seat.conform_to(spec)

    def reset(self, step: TimeStep) -> None:
        start, self._unused_start = self._unused_start, None
        self._playing = {}
        self._seat_newcomers(step, *(start or self._begin_game()), gone=set())

    def step(self, step: TimeStep, actions: Tree) -> None:
        if not self._playing:
            self.reset(step)
            return
        result = self.env.step({agent: self._seats[agent].action(actions) for agent in self._playing})
        if len(result) != 5 or not all(isinstance(part, Mapping) for part in result):
            raise OribiError("step must return five dicts: observations, rewards, terminations, truncations and infos.")
        observations, rewards, terminations, truncations, infos = result
        gone = set()
        for agent in list(self._playing):
            truncated = truncations.get(agent, False)
            has_left = agent not in self.env.agents and not truncated
            observation = self._playing[agent] = observations.get(agent, self._playing[agent])
            outcome = rewards.get(agent, 0.0), terminations.get(agent, False) or has_left, truncated
            if self._seats[agent].write_transition(step, observation, *outcome, infos.get(agent) or {}):
                del self._playing[agent]
                gone.add(agent)
        # Some envs go on listing a player who has finished.
        gone |= {agent for agent in self.env.agents if terminations.get(agent) or truncations.get(agent)}
        self._seat_newcomers(step, observations, infos, gone)

    def _seat_newcomers(
        self, step: TimeStep, observations: Mapping[Any, Any], infos: Mapping[Any, Any], gone: set[Any]
    ) -> None:
        for agent in self.env.agents:
            if agent in self._playing or agent in gone or agent not in observations:
                continue
            if agent not in self._seats:
                raise OribiError(f"the agent {agent!r} has appeared, but possible_agents does not list it.")
            self._playing[agent] = observations[agent]
            self._seats[agent].write_start(step, observations[agent], infos.get(agent) or {})

    def _begin_game(self, **seed: int) -> tuple[Mapping[Any, Any], Mapping[Any, Any]]:
        result = self.env.reset(**seed)
        observations, infos = result if isinstance(result, tuple) else (result, {})
        if not self.env.agents or any(agent not in observations for agent in self.env.agents):
            raise OribiError("after a reset, `agents` must list at least one player, and each needs an observation.")
        return observations, infos or {}

    def _spaces(self, agent: Any) -> tuple[Any, Any]:
        return self.env.observation_space(agent), self.env.action_space(agent)
