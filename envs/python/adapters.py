"""What a group of Python envs needs from each of its objects.

One row of a batch, for envs that show one observation at a time: a single env, or one player of a game.

One Python env, as people write them: on gymnasium's API or on the old one.

An env on DeepMind's dm_env API as a gymnasium env, through shimmy's conversions.

A game on PettingZoo's parallel API, in which every player has a row and all share one policy.

A vector env among a group of Python envs.

Which API an object follows.
"""

import abc
import copy
import dataclasses
import functools
import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from oribi.envs import masks
from oribi.envs.actions import ActionGuard, like_sample, refuse_beyond_first
from oribi.envs.batched import EnvEvents, enough_seeds
from oribi.envs.introspection import call_method, class_names, find_mask_method, owner_of, takes_keyword
from oribi.envs.jax.env import JaxEnv
from oribi.envs.jax.suites import suite_of
from oribi.envs.masks import as_picture, encode_scalar
from oribi.envs.spaces import describe_spaces, encode_observation
from oribi.envs.vector.autoreset import is_vector_env, standardize
from oribi.envs.vector.envs import VectorEnvs
from oribi.envs.vector.rows import call_each
from oribi.envs.wrappers import Wrapper, is_vector_wrapper, wrap_one, wrap_vector
from oribi.errors import OribiError
from oribi.specs import Spec
from oribi.types import TimeStep, Tree, map_tree


@dataclasses.dataclass(frozen=True)
class Place:
    """Where in its group an object stands, and what the group wants from it."""

    row: int  # its first
    seeds: list[int]  # for that row and those after it. There may be fewer or more than the object has rows.
    info_keys: tuple[str, ...]
    events: EnvEvents
    first_copy: Spec | None = None  # the spaces of the run's first env, in training


class Adapter(abc.ABC):
    """One object, which fills `width` neighbouring rows of each step. Those rows come to it as blank first steps."""

    width = 1
    are_players = False
    is_between_games = False  # whether its next step is only a reset

    def __init__(self, env: Any, place: Place) -> None:
        self.env, self.place = env, place

    @abc.abstractmethod
    def start(self) -> Spec:
        """Seeds and resets the env, since only that shows whether it has a mask. The first `reset` shows this start."""

    @abc.abstractmethod
    def conform_to(self, spec: Spec) -> None:
        """As in `BatchedEnv`. It follows `start`."""

    @abc.abstractmethod
    def reset(self, step: TimeStep) -> None:
        """Starts new games, and writes their observations."""

    @abc.abstractmethod
    def step(self, step: TimeStep, actions: Tree) -> None:
        """Takes its rows of the group's actions, and writes what follows."""

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Calls a method of the env, and gives the result for each row."""
        return [call_method(self.env, name, args, kwargs)] * self.width

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The env's own, if it has any."""
        return getattr(self.env, "metadata", None) or {}

    def render(self) -> np.ndarray:
        """A uint8 picture `[H, W, 3]`."""
        try:
            picture = self._draw(getattr(self.env, "render", lambda: None))
        except NotImplementedError:
            picture = None
        except (ImportError, gymnasium.error.Error) as error:
            raise OribiError(f"it cannot render: {error}") from None
        try:
            return as_picture(picture)
        except OribiError as error:
            raise OribiError(
                f"it cannot render: {error} To be filmed, an env's render() must return pixels [height, width, 3] from "
                '0 to 255 or from 0 to 1, under render_mode="rgb_array". Leave out the video to evaluate it.'
            ) from None

    def _draw(self, render: Callable[..., Any]) -> Any:
        return render(mode="rgb_array") if "mode" in inspect.signature(render).parameters else render()

    def close(self) -> None:
        """Closes the env, if it has a way to."""
        if hasattr(self.env, "close"):
            self.env.close()


class Seat:
    """`spaces` gives the observation space and the action space as they are now, since a reset may change them."""

    def __init__(
        self,
        place: Place,
        spaces: Callable[[], tuple[Any, Any]],
        ask_for_mask: Callable[[], masks.Offer] | None = None,
        frames: int = 1,
    ) -> None:
        self._place, self._row = place, place.row
        self._spaces, self._ask_for_mask, self._frames = spaces, ask_for_mask, frames
        self._unseen_mask: np.ndarray | None = None  # one that the policy was trained without

    def describe(self, observation: Any, info: Mapping[str, Any]) -> Spec:
        """Reads its own spec, given what a reset has shown. This comes before all else."""
        observation_space, action_space = self._spaces()
        spec = describe_spaces(observation_space, action_space, info, self._frames)
        self._known_spaces = self._fingerprint()
        self._sample = copy.deepcopy(action_space).sample()  # of a copy, so that the env's own draws stay the same
        self._masks = masks.MaskReader(spec, self._place.events.warn, self._ask_for_mask if spec.choices else None)
        encode_observation(spec.observation, observation)
        self._masks.read(observation, info)
        self._own = self._masks.complete_spec()
        refuse_beyond_first(self._own, self._place.first_copy)
        return self._own

    def conform_to(self, spec: Spec) -> None:
        """As in `BatchedEnv`."""
        self._spec = spec
        self._guard = ActionGuard(self._own, spec, self._place.seeds[0], self._place.events.warn)

    def action(self, actions: Tree) -> Any:
        """This row's, as the env's own space would give it."""
        if self._unseen_mask is None and not self._guard.is_needed:
            return like_sample(self._sample, actions, self._row)
        own_row = map_tree(lambda batch: batch[self._row, None], actions)
        mask = None if self._unseen_mask is None else self._unseen_mask[None]
        return like_sample(self._sample, self._guard(own_row, mask), 0)

    def write_start(self, step: TimeStep, observation: Any, info: Mapping[str, Any]) -> None:
        """Writes the first step of an episode."""
        if self._fingerprint() != self._known_spaces:
            self.describe(observation, info)
            self.conform_to(self._spec)
        self._write_observation(step, observation, info)

    def write_transition(
        self, step: TimeStep, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Mapping[str, Any]
    ) -> bool:
        """Writes any other step, and returns whether it ends the episode."""
        row = self._row
        step.first[row] = False
        step.reward[row] = encode_scalar(reward, "the reward")
        step.terminated[row] = terminated = bool(encode_scalar(terminated, "terminated"))
        step.truncated[row] = truncated = bool(encode_scalar(truncated, "truncated")) and not terminated
        step.game_over[row] = terminated or truncated
        self._write_observation(step, observation, info)
        for key in self._place.info_keys:
            if info.get(key) is not None:
                self._place.events.add_info(key, [row], [float(encode_scalar(info[key], f"info[{key!r}]"))])
        return terminated or truncated

    def _write_observation(self, step: TimeStep, observation: Any, info: Mapping[str, Any]) -> None:
        row = self._row
        encoded = encode_observation(self._spec.observation, observation)
        map_tree(lambda batch, value: batch.__setitem__(row, value), step.observation, encoded)
        # Targets bootstrap from a truncated episode's final state, so its mask counts, if the env gives one.
        if step.terminated[row]:
            return
        mask = self._masks.read(observation, info)
        if step.action_mask is None:
            if self._own.mask_source:
                self._unseen_mask = mask
            elif mask is not None and not (mask.all() or step.truncated[row]):
                raise OribiError(self._masks.describe_late_mask())
        elif mask is not None:
            step.action_mask[row] = mask
            if not (mask.any() or step.truncated[row]):
                raise OribiError(masks.ALLOWS_NOTHING)
        elif not step.truncated[row]:
            raise OribiError(masks.MISSING)

    def _fingerprint(self) -> Any:
        observation_space, action_space = self._spaces()
        sizes = ("shape", "n", "nvec", "start")
        return _outline(observation_space, sizes), _outline(action_space, (*sizes, "low", "high", "dtype"))


def _outline(space: Any, attributes: tuple[str, ...]) -> Any:
    """Those attributes of all its parts, as a value that compares quickly and does not change with the space."""
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        return {key: _outline(part, attributes) for key, part in parts.items()}
    if parts is not None:
        return [_outline(part, attributes) for part in parts]
    values = [getattr(space, name, None) for name in attributes]
    return [value.tobytes() if isinstance(value, np.ndarray) else value for value in values]


class SingleAdapter(Adapter):
    """It seeds the env once."""

    def __init__(self, env: Any, place: Place) -> None:
        for needed in ("observation_space", "action_space", "reset", "step"):
            if getattr(env, needed, None) is None:
                raise OribiError(f"the {type(env).__name__} that was made has no `{needed}`, so it is not an env.")
        super().__init__(env, place)
        self._unused_start: tuple[Any, Mapping[str, Any]] | None = None

    def start(self) -> Spec:
        env, seed = self.env, self.place.seeds[0]
        takes_seed = takes_keyword(env.reset, "seed")
        spaces = [env.action_space, env.observation_space]
        for offset, owner in enumerate(spaces if takes_seed else [env, *spaces]):
            if callable(getattr(owner, "seed", None)):
                owner.seed(seed + offset)
        observation, info = self._with_info(env.reset(seed=seed) if takes_seed else env.reset())
        frames = getattr(owner_of(env, "stack_size"), "stack_size", 1)
        self._seat = Seat(
            self.place,
            lambda: (env.observation_space, env.action_space),
            find_mask_method(env),
            frames if isinstance(frames, int) and frames > 0 else 1,
        )
        spec = self._seat.describe(observation, info)
        self._unused_start = copy.deepcopy(observation), info  # The next copy's start may refill the same array.
        return spec

    def conform_to(self, spec: Spec) -> None:
        self._seat.conform_to(spec)

    def reset(self, step: TimeStep) -> None:
        start, self._unused_start = self._unused_start, None
        self._seat.write_start(step, *(start or self._with_info(self.env.reset())))
        self.is_between_games = False

    def step(self, step: TimeStep, actions: Tree) -> None:
        if self.is_between_games:
            self.reset(step)
        else:
            result = _five_values(self.env.step(self._seat.action(actions)))
            self.is_between_games = self._seat.write_transition(step, *result)

    def _with_info(self, result: Any) -> tuple[Any, Mapping[str, Any]]:
        """The observation and the info of a reset, on either API."""
        if not (isinstance(result, tuple | list) and len(result) == 2):
            return result, {}
        if result[1] is None:
            return result[0], {}
        # On the old API, an observation of Tuple(anything, Dict) looks like (observation, info).
        parts = getattr(self.env.observation_space, "spaces", None)
        second = getattr(parts[1], "spaces", None) if isinstance(parts, tuple) and len(parts) == 2 else None
        is_info = isinstance(result[1], Mapping) and not (isinstance(second, Mapping) and set(second) == set(result[1]))
        return (result[0], dict(result[1])) if is_info else (result, {})


def _five_values(result: Any) -> tuple[Any, Any, Any, Any, Mapping[str, Any]]:
    """The observation, reward, terminated, truncated and info of a step, on either API."""
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        raise OribiError(
            f"step returned {reprlib.repr(result)}. Return (observation, reward, terminated, truncated, info)."
        )
    observation, reward, *flags, info = result
    info = {} if info is None else info
    if not isinstance(info, Mapping):
        raise OribiError(f"the last value that step returned is a {type(info).__name__}, not the info dict.")
    if len(flags) == 2:
        terminated, truncated = flags
    elif info.get("TimeLimit.truncated", False):
        terminated, truncated = False, flags[0]
    else:
        terminated, truncated = flags[0], False
    return observation, reward, terminated, truncated, info


class DeepMindEnv(gymnasium.Env):
    """A dm_env. That API has no seed, so the env is seeded only if it has a `seed` method or is DM Control's."""

    def __init__(self, env: Any) -> None:
        try:
            from shimmy.utils import dm_env as conversions
        except ImportError:
            raise OribiError("it is a dm_env, and those need shimmy: pip install shimmy.") from None
        self.env, self._conversions = env, conversions
        if isinstance(env.action_spec(), list | tuple):
            raise OribiError(
                "its action spec is a list, as for several players. Make it a PettingZoo parallel env, as shimmy's "
                "DmControlMultiAgentCompatibilityV0 does."
            )
        try:
            self.observation_space = conversions.dm_spec2gym_space(env.observation_spec())
            self.action_space = conversions.dm_spec2gym_space(env.action_spec())
        except (NotImplementedError, TypeError) as error:
            raise OribiError(f"shimmy cannot convert its specs: {error} Use arrays, or dicts of them.") from None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._seed(seed)
        return self._conversions.dm_obs2gym_obs(self.env.reset().observation), {}

    def _seed(self, seed: int) -> None:
        if callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        # DM Control's suite keeps its generator in the task, and its composer in the env.
        for owner, name in ((getattr(self.env, "task", None), "random"), (self.env, "random_state")):
            if isinstance(generator := getattr(owner, name, None), np.random.RandomState):
                generator.seed(seed)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._conversions.dm_env_step2gym_step(self.env.step(action))

    def render(self) -> Any:
        return self.env.render() if hasattr(self.env, "render") else None

    def close(self) -> None:
        self.env.close()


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


class VectorAdapter(Adapter):
    """It copies each step into the group's, so the env may go on to refill its arrays."""

    def __init__(self, env: Any, place: Place, wrappers: Sequence[Wrapper] = ()) -> None:
        super().__init__(wrap_vector(standardize(env), wrappers), place)
        self.width = self.env.num_envs
        self._rows = slice(place.row, place.row + self.width)

    def start(self) -> Spec:
        self._envs = VectorEnvs(self.env, enough_seeds(self.place.seeds, self.width), self.place.info_keys)
        refuse_beyond_first(self._envs.spec, self.place.first_copy)
        return self._envs.spec

    def conform_to(self, spec: Spec) -> None:
        self._envs.conform_to(spec)

    def reset(self, step: TimeStep) -> None:
        self._write(step, self._envs.reset())

    def step(self, step: TimeStep, actions: Tree) -> None:
        self._write(step, self._envs.step(map_tree(lambda batch: batch[self._rows].copy(), actions)))

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return call_each(self.env, name, args, kwargs)

    def _draw(self, render: Callable[..., Any]) -> Any:
        pictures = render()
        return None if pictures is None else pictures[0]

    def _write(self, step: TimeStep, own: TimeStep) -> None:
        own = own._replace(previous_action=None, task=None)
        map_tree(lambda rows, batch: batch.__setitem__(self._rows, rows), own, step)
        self.place.events.merge(self._envs.take_events(), range(self._rows.start, self._rows.stop))


_OTHER_APIS = {
    "pettingzoo.AECEnv": (
        "its players take turns, on PettingZoo's AEC API, and Oribi needs all to act at once. Use the game's "
        "parallel_env if it has one, or make it a single env that plays the opponents itself."
    ),
    "ray.MultiAgentEnv": "it has several players, on RLlib's API. Give it PettingZoo's parallel API.",
    "stable_baselines3.VecEnv": "it is a VecEnv of Stable-Baselines3. Give one of its envs, or a gymnasium VectorEnv.",
}


def refuse_other_apis(env: Any, subject: str = "") -> None:
    """Raises for an object on an API that Oribi cannot train on. The message begins with `subject`."""
    kinds = class_names(env)
    for kind, reason in _OTHER_APIS.items():
        if kind in kinds:
            raise OribiError(subject + reason)


def adapt(env: Any, wrappers: Sequence[Wrapper], place: Place) -> Adapter:
    """The object under its wrappers, with the adapter that suits it."""
    refuse_other_apis(env)
    if isinstance(env, JaxEnv) or suite_of(env[0] if isinstance(env, tuple) and env else env):
        raise OribiError("it makes an env that is written in JAX. Set backend='jax'.")
    if is_vector_env(env):
        return VectorAdapter(env, place, wrappers)
    if hasattr(env, "possible_agents") or "pettingzoo.ParallelEnv" in class_names(env):
        if callable(getattr(env, "observation_space", None)):
            return PlayersAdapter(wrap_one(env, wrappers), place)
        if isinstance(env.possible_agents, Sequence) and len(env.possible_agents) > 1 and _has_no_spaces(env):
            raise OribiError("it has several players, but not PettingZoo's parallel API, which Oribi needs for them.")
    if hasattr(env, "observation_spec") and not hasattr(env, "observation_space"):
        env = DeepMindEnv(env)
    for position, wrapper in enumerate(wrappers):
        if is_vector_wrapper(wrapper):
            inner = wrap_one(env, wrappers[:position])
            return VectorAdapter(gymnasium.vector.SyncVectorEnv([lambda: inner]), place, wrappers[position:])  # noqa: B023
    return SingleAdapter(wrap_one(env, wrappers), place)


def _has_no_spaces(env: Any) -> bool:
    """A single env may list agents too, and control them all with one action."""
    return not hasattr(getattr(env, "action_space", None), "sample")
