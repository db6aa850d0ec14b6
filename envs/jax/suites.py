"""The envs of gymnax, Craftax, Jumanji, XLand-MiniGrid and Brax, each converted to a `JaxEnv`.

Most suites' `step` resets by itself and loses the final observation, so the conversions call the step that does not
reset. A suite's package is imported only when it is used. To add a suite, write its three functions, and list it in
`SUITES` at the end of this file, in `SUITE_MEMBERS` in `env.py`, and in the setting `backend`.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from oribi.envs.jax.env import JaxEnv, copy_of, is_from, jax_layers, rewrapped, without_resets_and_batches
from oribi.envs.masks import MASK_KEY
from oribi.envs.wrappers import class_names
from oribi.errors import OribiError, suggestion

_NO_LIMIT = 2**31 - 1


class Suite(NamedTuple):
    """The functions through which Oribi uses a suite of JAX envs."""

    ids: Callable[[], list[str]]
    make: Callable[[str, dict[str, Any]], JaxEnv]  # from an id and `env_kwargs`
    adapt: Callable[[Any, Any, dict[str, Any]], JaxEnv]  # from an env, its parameters or None, and `env_kwargs`


# gymnax has two interfaces. Before 1.0, `step_env` folds the time limit into `done`.

_Transition = tuple[Any, Any, Any, Any, Any, dict[str, Any]]  # observation, state, reward, terminated, truncated, info
_BASE_MODULES = ("gymnax.environments.environment", "craftax.environment_base.environment_bases")
_GYMNAX_LIMIT = "max_steps_in_episode"


def _gymnax_ids() -> list[str]:
    import gymnax

    return list(gymnax.registered_envs)


def _make_gymnax(env_id: str, kwargs: dict[str, Any]) -> JaxEnv:
    """Makes a gymnax env. An argument sets the env's parameter of that name, or else goes to the env's class."""
    import gymnax

    parameters = _field_names(gymnax.make(env_id)[1])
    env, params = gymnax.make(env_id, **{name: value for name, value in kwargs.items() if name not in parameters})
    return _adapt_gymnax(env, params, {name: value for name, value in kwargs.items() if name in parameters})


def _adapt_gymnax(env: Any, params: Any, kwargs: dict[str, Any]) -> JaxEnv:
    params = _with_fields(getattr(env, "default_params", None) if params is None else params, kwargs)
    return _from_gymnax_interface(env, params, _gymnax_transition)


def _gymnax_transition(
    env: Any, step_env: Callable[..., Any], key: Any, state: Any, action: Any, params: Any
) -> _Transition:
    observation, next_state, reward, ended, info = step_env(key, state, action, params)
    if hasattr(env, "is_truncated"):
        return observation, next_state, reward, ended, env.is_truncated(next_state, params), info
    terminated = ended
    if _GYMNAX_LIMIT in _field_names(
        params
    ):  # The limit may shape the step, so only the flag comes from a step without it.
        terminated &= step_env(key, state, action, dataclasses.replace(params, **{_GYMNAX_LIMIT: _NO_LIMIT}))[3]
    return observation, next_state, reward, terminated, ended, info


def _from_gymnax_interface(env: Any, params: Any, transition: Callable[..., _Transition]) -> JaxEnv:
    """Converts an env that has `reset_env` and `step_env`, under any wrappers.

    `transition` takes the innermost env, its `step_env` and that method's arguments, and tells why an episode ends.
    """
    is_plain = _is_suites_own(env, "step")
    advance = functools.partial(transition, env, env.step_env) if is_plain else _own_step(env, transition)
    start = env.reset_env if _is_suites_own(env, "reset") else env.reset

    def reset(key: jax.Array) -> tuple[Any, Any]:
        observation, state = start(key, params)
        return state, observation

    def step(key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        observation, state, reward, terminated, truncated, info = advance(key, state, action, params)
        truncated = jnp.logical_or(truncated, info.get("truncated", False))
        return state, observation, reward, terminated, info | {"truncated": truncated}

    _, shown = jax.eval_shape(reset, jax.random.PRNGKey(0))
    return JaxEnv(
        reset, step, _gymnax_space(env.observation_space(params), shown), _gymnax_space(env.action_space(params))
    )


def _is_suites_own(env: Any, method: str) -> bool:
    """Whether the env's `step` or `reset` is the suite's own, so that `step_env` or `reset_env` can stand for it."""
    owner = next((kind for kind in type(env).__mro__ if method in vars(kind)), None)
    is_suites = method not in vars(env) and (owner is None or owner.__module__ in _BASE_MODULES)
    return is_suites and f"{method}_env" in dir(env)


def _own_step(env: Any, transition: Callable[..., _Transition]) -> Callable[..., _Transition]:
    """A transition through the user's `step`, which resets the env at an episode's end.

    The reward and the end come from the env as it is. The final observation comes from the same step of a copy whose
    `step_env` never reports an end, and the cause of the end from that of a copy whose `step_env` has no time limit.
    """
    *_, core = (layer for layer in jax_layers(env) if "step_env" in dir(layer))
    reached = set()

    def copy_with(may_terminate: bool) -> Any:
        def step_env(key: Any, state: Any, action: Any, params: Any) -> tuple[Any, ...]:
            reached.add(may_terminate)
            observation, state, reward, terminated, _, info = transition(
                core, core.step_env, key, state, action, params
            )
            return observation, state, reward, jnp.logical_and(terminated, may_terminate), info

        members = {"step_env": step_env} | ({"is_truncated": lambda *_: False} if hasattr(core, "is_truncated") else {})
        # With a class of its own, the copy never equals the env, so `jit` traces it anew.
        changed = copy_of(core, type(type(core).__name__, (type(core),), {}), **members)
        return rewrapped(env, lambda layer: changed if layer is core else layer)

    endless, unlimited = copy_with(may_terminate=False), copy_with(may_terminate=True)

    def advance(*arguments: Any) -> _Transition:
        observation, state, reward, *flags, info = env.step(*arguments)
        ended = jnp.logical_or(flags[0], flags[-1])
        terminated = flags[0] if len(flags) == 2 else ended & jnp.asarray(unlimited.step(*arguments)[3], bool)
        final = endless.step(*arguments)[0]
        if not reached:
            raise OribiError(
                "its step does not call step_env, so an episode's final observation cannot be told from the next "
                "one's first. Put the transition into step_env, without a reset, and leave step as the suite has it."
            )
        observation = jax.tree.map(functools.partial(jnp.where, ended), final, observation)
        return observation, state, reward, terminated, ended, info

    return advance


def _gymnax_space(space: Any, shown: Any = None) -> spaces.Space:
    if isinstance(getattr(space, "spaces", None), dict):
        return spaces.Dict({key: _gymnax_space(part, shown and shown[key]) for key, part in space.spaces.items()})
    if hasattr(space, "spaces"):
        return spaces.Tuple([_gymnax_space(part, shown and shown[index]) for index, part in enumerate(space.spaces)])
    if isinstance(space, spaces.Space):
        return space
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if shown is None:
        shape = (space.shape,) if isinstance(space.shape, int) else space.shape
        shown = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(space.dtype))
    return _box_of(shown, space.low, space.high)


# Craftax follows gymnax's old interface, with another name for the time limit.


def _craftax_ids() -> list[str]:
    return [f"Craftax{game}-{view}-v1" for game in ("", "-Classic") for view in ("Symbolic", "Pixels")]


def _make_craftax(env_id: str, kwargs: dict[str, Any]) -> JaxEnv:
    from craftax.craftax_env import make_craftax_env_from_name

    return _adapt_craftax(make_craftax_env_from_name(env_id, auto_reset=False), None, kwargs)


def _adapt_craftax(env: Any, params: Any, kwargs: dict[str, Any]) -> JaxEnv:
    params = _with_fields(env.default_params if params is None else params, kwargs)
    return dataclasses.replace(_from_gymnax_interface(env, params, _craftax_transition), costly_reset=True)


def _craftax_transition(
    env: Any, step_env: Callable[..., Any], key: Any, state: Any, action: Any, params: Any
) -> _Transition:
    observation, state, reward, ended, info = step_env(key, state, action, params)
    unlimited = dataclasses.replace(params, max_timesteps=_NO_LIMIT)
    is_only_late = env.is_terminal(state, params) & ~env.is_terminal(state, unlimited)
    return observation, state, reward, ended & ~is_only_late, ended, info


# Jumanji. The rewards of several agents are summed, and one policy acts for them all.

# Parts that leave their declared space: a count at the time limit, and TSP's position of -1 before the first move.
_OUT_OF_SPACE = {"Snake": "step_count", "Tetris": "step_count", "TSP": "position"}
_CHEAP_RESETS = {"CVRP", "Game2048", "Knapsack", "Snake", "Tetris", "TSP"}  # Their resets are a few random draws.


def _jumanji_ids() -> list[str]:
    import jumanji

    return sorted(jumanji.registered_environments())


def _make_jumanji(env_id: str, kwargs: dict[str, Any]) -> JaxEnv:
    import jumanji

    return _adapt_jumanji(jumanji.make(env_id, **kwargs), None, {})


def _adapt_jumanji(env: Any, params: Any, kwargs: dict[str, Any]) -> JaxEnv:
    """Converts a Jumanji env. If its mask has an entry for each combination of choices, they become one choice."""
    _refuse_arguments(kwargs)
    env = without_resets_and_batches(env, "jumanji", "AutoResetWrapper", "VmapWrapper", "VmapAutoResetWrapper")
    *_, core = jax_layers(env)
    shown = _as_dicts(jax.eval_shape(env.reset, jax.random.PRNGKey(0))[1].observation)
    mask_shape = shown[MASK_KEY].shape if isinstance(shown, dict) and MASK_KEY in shown else None
    choices = np.asarray(getattr(env.action_spec, "num_values", ()))
    is_joint = choices.size > 1 and mask_shape == tuple(choices.ravel())
    is_masked = is_joint or (mask_shape is not None and np.prod(mask_shape) == choices.sum())
    games = {kind.__name__ for kind in type(core).__mro__ if kind.__module__.startswith("jumanji.")}
    strays = [_OUT_OF_SPACE[game] for game in games if isinstance(shown, dict) and _OUT_OF_SPACE.get(game) in shown]
    last_values = {name: getattr(core.observation_spec, name).maximum for name in strays}

    def observe(timestep: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = _as_dicts(timestep.observation), dict(timestep.extras or {})
        for name, last in last_values.items():
            observation[name] = jnp.clip(observation[name], 0, last)
        if mask_shape is not None:
            observation["allowed"] = mask = observation.pop(MASK_KEY)
            if is_masked:  # A player may be walled in from the start, and then plays on to the time limit.
                parts = mask.reshape(1 if is_joint or np.ptp(choices) else choices.size, -1).astype(bool)
                info[MASK_KEY] = (parts | ~parts.any(1, keepdims=True)).ravel()
        return observation, info

    def reset(key: jax.Array) -> tuple[Any, ...]:
        state, timestep = env.reset(key)
        return state, *observe(timestep)

    def step(key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        action = jnp.stack(jnp.unravel_index(action, choices.ravel().tolist())) if is_joint else action
        state, timestep = env.step(state, action.astype(env.action_spec.dtype))
        observation, info = observe(timestep)
        terminated = timestep.last() & (timestep.discount == 0).all()
        return state, observation, timestep.reward.sum(), terminated, info | {"truncated": timestep.last()}

    observation_space = _jumanji_space(env.observation_spec, jax.eval_shape(reset, jax.random.PRNGKey(0))[1])
    action_space = (
        spaces.Discrete(int(choices.prod())) if is_joint else _jumanji_space(env.action_spec, env.action_spec)
    )
    is_costly = not (games & _CHEAP_RESETS and _is_on_accelerator())
    return JaxEnv(reset, step, observation_space, action_space, costly_reset=is_costly)


def _as_dicts(observation: Any) -> Any:
    if dataclasses.is_dataclass(observation) or hasattr(observation, "_fields"):
        fields = observation._asdict() if hasattr(observation, "_fields") else vars(observation)
        return {name: _as_dicts(part) for name, part in fields.items()}
    return jnp.asarray(observation) if isinstance(observation, int | float) else observation


def _jumanji_space(spec: Any, shown: Any) -> spaces.Space:
    if isinstance(shown, dict):
        return spaces.Dict({name: _jumanji_space(getattr(spec, name, None), part) for name, part in shown.items()})
    if hasattr(spec, "num_values") and np.shape(spec.num_values) == shown.shape:
        counts = np.asarray(spec.num_values)
        return spaces.MultiDiscrete(counts) if shown.shape else spaces.Discrete(int(counts))
    return _box_of(shown, getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf))


# XLand-MiniGrid.

_LAST_SYMBOL = 15  # The suite has fewer tiles than that, and fewer colours.
_RULESET_SHAPES = {"goal": (5,), "rules": (-1, 7), "init_tiles": (-1, 2)}  # as the suite encodes them
_NO_GOAL = (
    "it needs a ruleset with a goal, or it never gives a reward. Name one of a benchmark's, with "
    "env_kwargs={'benchmark': 'trivial-21k', 'ruleset': 0}. Or spell one out in the suite's encoding, as in "
    "env_kwargs={'ruleset': {'goal': [1, 3, 1], 'init_tiles': [[3, 1]]}}, which asks to pick up a red ball."
)


def _xminigrid_ids() -> list[str]:
    import xminigrid

    return list(xminigrid.registered_environments())


def _make_xminigrid(env_id: str, kwargs: dict[str, Any]) -> JaxEnv:
    import xminigrid

    env, params = xminigrid.make(env_id)
    return _adapt_xminigrid(env, params, kwargs)


def _adapt_xminigrid(env: Any, params: Any, kwargs: dict[str, Any]) -> JaxEnv:
    """Converts an XLand-MiniGrid env. The arguments set its parameters, but `benchmark` and `ruleset` name a task."""
    env = without_resets_and_batches(env, "xminigrid", "GymAutoResetWrapper", "DmEnvAutoResetWrapper")
    kwargs = _with_ruleset(**kwargs) if kwargs.keys() & {"benchmark", "ruleset"} else kwargs
    params = _with_fields(env.default_params() if params is None else params, kwargs)
    may_add_rewards = not all(is_from(layer, "xminigrid") for layer in jax_layers(env))
    if hasattr(params, "ruleset") and params.ruleset.goal[0] == 0 and not may_add_rewards:
        raise OribiError(_NO_GOAL)

    def reset(key: jax.Array) -> tuple[Any, Any]:
        timestep = env.reset(params, key)
        return timestep, timestep.observation

    def step(key: jax.Array, timestep: Any, action: Any) -> tuple[Any, ...]:
        timestep = env.step(params, timestep, action)
        return timestep, timestep.observation, timestep.reward, timestep.discount == 0, {"truncated": timestep.last()}

    def space_of(shown: Any) -> spaces.Space:
        if isinstance(shown, dict):  # as from the suite's wrappers
            return spaces.Dict({key: space_of(part) for key, part in shown.items()})
        is_a_view = shown.shape == (params.view_size, params.view_size, 2)
        return _box_of(shown, 0, _LAST_SYMBOL) if is_a_view else _box_of(shown)

    _, shown = jax.eval_shape(reset, jax.random.PRNGKey(0))
    return JaxEnv(
        reset,
        step,
        space_of(shown),
        spaces.Discrete(int(env.num_actions(params))),
        costly_reset=not _is_on_accelerator(),
    )


def _with_ruleset(benchmark: str | None = None, **kwargs: Any) -> dict[str, Any]:
    """The parameters to change, with any ruleset that is named by number or spelled out as the suite's `RuleSet`."""
    from xminigrid import benchmarks
    from xminigrid.types import RuleSet

    ruleset = kwargs.get("ruleset")
    if benchmark is None and isinstance(ruleset, RuleSet):
        return kwargs
    if benchmark is None:
        if not (isinstance(ruleset, dict) and "goal" in ruleset and ruleset.keys() <= _RULESET_SHAPES.keys()):
            raise OribiError(_NO_GOAL)
        parts = {name: _padded(ruleset.get(name, [[0]]), shape) for name, shape in _RULESET_SHAPES.items()}
        return kwargs | {"ruleset": RuleSet(**parts)}
    if benchmark not in benchmarks.registered_benchmarks():
        raise OribiError(f"there is no benchmark {benchmark!r}. Choose from {benchmarks.registered_benchmarks()}.")
    if not Path(benchmarks.DATA_PATH, benchmarks.NAME2HFFILENAME[benchmark]).exists():
        raise OribiError(
            f"the benchmark {benchmark} is not in {benchmarks.DATA_PATH}. Download it once with: "
            f"python -c 'import xminigrid; xminigrid.load_benchmark(\"{benchmark}\")'"
        )
    rulesets = benchmarks.load_benchmark(benchmark)
    if not (isinstance(ruleset, int) and 0 <= ruleset < rulesets.num_rulesets()):
        raise OribiError(f"set ruleset in env_kwargs to a number from 0 to {rulesets.num_rulesets() - 1:,}.")
    return kwargs | {"ruleset": rulesets.get_ruleset(ruleset)}


def _padded(encodings: Any, shape: tuple[int, ...]) -> jax.Array:
    rows = encodings if len(shape) == 2 else [encodings]
    return jnp.array([[*row, *[0] * (shape[-1] - len(row))] for row in rows], "uint8").reshape(shape)


# Brax.

_BRAX_LIMIT, _BRAX_DEFAULT_LIMIT = "episode_length", 1000  # as in `brax.envs.create`


def _brax_ids() -> list[str]:
    from brax import envs

    return list(envs._envs)  # noqa: SLF001 - Brax has no public list.


def _make_brax(env_id: str, kwargs: dict[str, Any]) -> JaxEnv:
    """Makes a Brax env. The arguments are `episode_length`, `action_repeat` and those of the env's class."""
    from brax import envs

    limit = kwargs.get(_BRAX_LIMIT, _BRAX_DEFAULT_LIMIT) or _NO_LIMIT  # With None, Brax drops the repeat too.
    return _adapt_brax(envs.create(env_id, **kwargs | {_BRAX_LIMIT: limit}), None, {})


def _adapt_brax(env: Any, params: Any, kwargs: dict[str, Any]) -> JaxEnv:
    """Converts a Brax env. Without a wrapper that counts steps, its time limit is that of `brax.envs.create`."""
    env = rewrapped(without_resets_and_batches(env, "brax", "AutoResetWrapper", "VmapWrapper", "EvalWrapper"), _unbatch)
    limit = kwargs.get(_BRAX_LIMIT, getattr(env, _BRAX_LIMIT, _BRAX_DEFAULT_LIMIT))
    if is_from(env, "brax", "EpisodeWrapper") and env.action_repeat == 1:
        env = env.env  # Oribi's own count does the same with less state.
    counts_steps = any("brax.EpisodeWrapper" in class_names(layer) for layer in jax_layers(env))
    _refuse_arguments({name: value for name, value in kwargs.items() if counts_steps or name != _BRAX_LIMIT})

    def reset(key: jax.Array) -> tuple[Any, Any]:
        state = env.reset(key)
        return state, state.obs

    def step(key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        state = env.step(state, action)
        truncated = getattr(state, "info", {}).get("truncation", 0) > 0
        terminated = jnp.where(truncated, False, state.done > 0)
        return state, state.obs, state.reward, terminated, {**state.metrics, "truncated": truncated}

    def unbounded(shown: Any) -> spaces.Space:
        if isinstance(shown, dict):
            return spaces.Dict({key: unbounded(part) for key, part in shown.items()})
        return spaces.Box(-np.inf, np.inf, shown.shape)

    _, shown = jax.eval_shape(reset, jax.random.PRNGKey(0))
    actions = spaces.Box(-1, 1, (env.action_size,))
    return JaxEnv(reset, step, unbounded(shown), actions, None if counts_steps else limit, costly_reset=True)


def _unbatch(layer: Any) -> Any:
    """Replaces Brax's batch of randomised systems with one env, which draws one of the systems for each episode."""
    if not is_from(layer, "brax", "DomainRandomizationVmapWrapper"):
        return layer
    systems, axes = layer._sys_v, layer._in_axes  # noqa: SLF001 - Brax has no public way to them.
    count = jax.eval_shape(jax.vmap(lambda system: 0, (axes,)), systems).size

    def env_with(index: jax.Array) -> Any:
        def take(axis: int | None, part: Any) -> Any:
            return part if axis is None else jax.tree.map(lambda x: jnp.take(x, index, axis), part)

        system = jax.tree.map(take, axes, systems, is_leaf=lambda axis: axis is None)
        return rewrapped(layer.env, lambda inner: copy_of(inner, sys=system) if inner is layer.unwrapped else inner)

    class Randomized(type(layer)):  # type: ignore[misc]
        def reset(self, rng: jax.Array) -> Any:
            choosing, resetting = jax.random.split(rng)
            index = jax.random.randint(choosing, (), 0, count)
            state = env_with(index).reset(resetting)
            return state.replace(info=state.info | {"system": index})

        def step(self, state: Any, action: Any) -> Any:
            return env_with(state.info["system"]).step(state, action)

    return copy_of(layer, Randomized)


# What several suites need.


def _with_fields(params: Any, changes: dict[str, Any]) -> Any:
    """An env's parameters with some of their fields replaced."""
    known = _field_names(params)
    for name in changes:
        if name not in known:
            hint = suggestion(name, known) or f" It has {', '.join(known) or 'none'}."
            raise OribiError(f"env_kwargs names {name!r}, which is no parameter of the env.{hint}")
    return dataclasses.replace(params, **changes) if changes else params


def _field_names(params: Any) -> list[str]:
    """The names of a dataclass's fields. Anything else has none."""
    return [field.name for field in dataclasses.fields(params)] if dataclasses.is_dataclass(params) else []


def _refuse_arguments(kwargs: dict[str, Any]) -> None:
    """Raises for any argument to an env that is made already and has no separate parameters."""
    if kwargs:
        raise OribiError(f"The env is made already, so it cannot take env_kwargs such as {next(iter(kwargs))!r}.")


def _is_on_accelerator() -> bool:
    """Whether JAX runs on an accelerator, which a loop over the due resets makes wait for the host on every step."""
    return jax.default_backend() != "cpu"


def _box_of(shown: Any, low: Any = -np.inf, high: Any = np.inf) -> spaces.Box:
    """A Box with the shape and type of an array that an env gives, which suites often declare otherwise."""
    dtype = np.dtype(shown.dtype)
    if dtype.kind != "f":
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        low, high = np.clip(np.float64(low), least, most), np.clip(np.float64(high), least, most)

    def fitted(bound: Any, extreme: Any) -> np.ndarray:
        bound = np.asarray(bound)
        bound = bound.reshape(shown.shape) if bound.size == np.prod(shown.shape) else extreme(bound)
        return np.broadcast_to(bound, shown.shape).astype(dtype)

    return spaces.Box(fitted(low, np.min), fitted(high, np.max), shown.shape, dtype.type)


SUITES = {
    "gymnax": Suite(_gymnax_ids, _make_gymnax, _adapt_gymnax),
    "craftax": Suite(_craftax_ids, _make_craftax, _adapt_craftax),
    "jumanji": Suite(_jumanji_ids, _make_jumanji, _adapt_jumanji),
    "xminigrid": Suite(_xminigrid_ids, _make_xminigrid, _adapt_xminigrid),
    "brax": Suite(_brax_ids, _make_brax, _adapt_brax),
}
