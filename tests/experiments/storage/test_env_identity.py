"""Envs that differ in anything that shapes them have different identities, and an evaluation makes the same env."""

import dataclasses
import functools
import json
import multiprocessing
import runpy
import shutil
import sys
import types
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest

import oribi
from jax_envs import walk
from odd_envs import Plain
from oribi.envs.lookup import find_env
from oribi.experiments import cli
from oribi.experiments.storage.env_identity import describe_env, env_differences, identities
from oribi.experiments.storage.record import parse_record, plain_json
from oribi.experiments.storage.training_env import StoredEnv
from oribi.experiments.storage.trust import Trust
from stored_runs import HOME, Line
from support import AGENTS, experiment, train

TEMPLATE = json.loads((HOME / "1/impala/settings.json").read_text())


def record(env, env_kwargs=None, wrappers=()):
    """The record of a run on that env, as it is read back."""
    described = plain_json(describe_env(find_env(env, env_kwargs or {}, wrappers=wrappers)))
    return parse_record(TEMPLATE | described, "settings.json")


@dataclasses.dataclass
class Prices:
    sale: float

    def make(self):
        return Line(self.sale)

    def __call__(self):
        return self.make()


def local_class(price):
    class Local(Line):
        def step(self, action):
            return *super().step(action)[:1], price, True, False, {}

    return Local


def registered(price):
    gym.registry.pop("Priced-v0", None)
    gym.register("Priced-v0", Line, kwargs={"price": price})
    return "Priced-v0"


def gymnax_pair(gravity):
    env, params = pytest.importorskip("gymnax").make("CartPole-v1")
    return env, params.replace(gravity=gravity)


def shaped(function):
    return [functools.partial(gym.wrappers.TransformReward, func=function)]


def by_attribute(price):
    args = types.SimpleNamespace(price=price, steps=np.random.default_rng().integers(2**62))
    return lambda: Line(args.price)


def by_key(price):
    config = {"price": price, "steps": np.random.default_rng().integers(2**62)}
    return lambda: Line(config["price"])


def jitted_walk(drift):
    env = walk()
    return dataclasses.replace(env, step=jax.jit(lambda key, state, action: env.step(key, state, action + drift)))


def vector_object(price):
    return gym.vector.SyncVectorEnv([lambda: Line(price)] * 2)


WAYS = {
    "env_kwargs": lambda x: record(Line, {"price": x}),
    "object in env_kwargs": lambda x: record(Line, {"price": Prices(x)}),
    "closure in env_kwargs": lambda x: record(Line, {"price": lambda: x}),
    "partial in env_kwargs": lambda x: record(Line, {"price": [functools.partial(by_key, x)]}),
    "keyword of a partial": lambda x: record(functools.partial(Line, price=x)),
    "positional of a partial": lambda x: record(functools.partial(Line, x)),
    "second task": lambda x: record([Line, functools.partial(Line, price=x)]),
    "closure": lambda x: record(lambda: Line(x)),
    "closure in a closure": lambda x: record((lambda make: lambda: make())(lambda: Line(x))),
    "default": lambda x: record(lambda price=x: Line(price)),
    "text of a lambda": lambda x: record((lambda: Line(1)) if x == 1 else (lambda: Line(2))),
    "attribute": lambda x: record(by_attribute(x)),
    "key": lambda x: record(by_key(x)),
    "bound method": lambda x: record(Prices(x).make),
    "callable object": lambda x: record(Prices(x)),
    "local class": lambda x: record(local_class(x)),
    "registration": lambda x: record(registered(x)),
    "argument of a wrapper": lambda x: record(
        Line, wrappers=[functools.partial(gym.wrappers.ClipReward, min_reward=x)]
    ),
    "closure of a wrapper": lambda x: record(Line, wrappers=shaped(lambda reward: x * reward)),
    "operator of a wrapper": lambda x: record(
        Line, wrappers=shaped((lambda r: r + 2) if x == 1 else (lambda r: r * 2))
    ),
    "wrapper as a closure": lambda x: record(Line, wrappers=[lambda env: gym.wrappers.TimeLimit(env, x)]),
    "limit of a JAX env": lambda x: record(walk(max_steps=x)),
    "closure of a JAX env": lambda x: record(walk(masked=x == 1)),
    "jitted step": lambda x: record(jitted_walk(x)),
    "parameters of a JAX env": lambda x: record(gymnax_pair(x)),
    "vector object": lambda x: record(vector_object(x)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_value_that_shapes_the_env_is_part_of_its_identity(way):
    one, again, other = (WAYS[way](value) for value in (1, 1, 2))
    gym.registry.pop("Priced-v0", None)
    assert identities(one) == identities(again) and env_differences(one, again) == []
    assert identities(one) != identities(other) and env_differences(one, other)


def test_a_partial_and_env_kwargs_are_the_same_env():
    bound, given = record(functools.partial(Line, price=3.0)), record("stored_runs:Line", {"price": 3})
    assert env_differences(bound, given) == env_differences(given, bound) == []
    assert env_differences(bound, record(Line)) == ["the env's price: 3.0 there, absent here"]


def test_what_a_factory_logs_counts_or_shares_is_not_part_of_its_identity():
    def factory():
        made, counts, total, queue = [], [0], 0, multiprocessing.SimpleQueue()

        def make():
            nonlocal total
            made.append(len(made))
            counts[0] += 1
            total += 1
            return Line(float(queue.empty()))

        return make

    fresh, used = factory(), factory()
    used()
    assert identities(record(fresh)) == identities(record(used))


SCRIPT = """
import stored_runs, test_record
PRICE, UNREAD = {price}, {unread}
def make():
    return stored_runs.Line(PRICE {edit})
class Mine(stored_runs.Line):
    def step(self, action):
        return None, PRICE, True, False, {{}}
records = test_record.record(make), test_record.record(Mine)
"""


def test_a_scripts_globals_count_where_they_are_read_and_its_code_may_change_on_resuming(monkeypatch):
    monkeypatch.setitem(sys.modules, "test_record", types.SimpleNamespace(record=record))

    def run(price=1, unread=0, edit=""):
        Path("script.py").write_text(SCRIPT.format(price=price, unread=unread, edit=edit))
        return runpy.run_path("script.py", run_name="__main__")["records"]

    (function, kind), unread, dearer, edited = run(), run(unread=1), run(price=2), run(edit="+ 0")
    assert [identities(each) for each in unread] == [identities(function), identities(kind)]
    assert env_differences(function, dearer[0]) == ["the env's PRICE: 1 there, 2 here"]
    assert identities(kind) != identities(dearer[1])
    assert env_differences(function, edited[0]) == [] and identities(function) != identities(edited[0])


def stored_env(record):
    return StoredEnv(record, Trust(Path("run").resolve(), is_own=False))


def prices_in_evaluation(training, env, **settings):
    options = {"env_kwargs": None, "wrappers": None, "backend": None, "atari_protocol": None} | settings
    source, _ = training.source_for(env, **options)
    tasks = source.tasks.values() or [source]
    return [task.maker(**task.kwargs).price for task in tasks], list(map(training.position_of, tasks))


def test_an_evaluation_gets_the_arguments_of_each_task():
    cheap, dear = (functools.partial(Line, price=price) for price in (10, 30))
    one, two = stored_env(record(cheap)), stored_env(record([cheap, dear]))
    assert prices_in_evaluation(one, Line) == prices_in_evaluation(one, "stored_runs:Line") == ([10], [0])
    assert prices_in_evaluation(one, Line, env_kwargs={"price": 5})[0] == [5]
    assert prices_in_evaluation(one, Line, env_kwargs={})[0] == [1]
    assert prices_in_evaluation(one, dear)[0] == [30]
    assert prices_in_evaluation(two, two.record.env.name) == ([10, 30], [0, 1])
    assert prices_in_evaluation(two, [dear, cheap]) == ([30, 10], [1, 0])
    assert prices_in_evaluation(two, functools.partial(Line, price=20)) == ([20], [None])
    with pytest.raises(oribi.OribiError, match="several tasks of stored_runs:Line"):
        prices_in_evaluation(two, Line)
    with pytest.raises(oribi.OribiError, match="by itself: price"):
        prices_in_evaluation(stored_env(record(functools.partial(Line, price=Prices(2)))), Line)


@pytest.mark.parametrize("env", [Prices(2), Prices(2).make, walk(), lambda: Line(2)])
def test_an_env_is_not_made_from_a_name_that_has_lost_its_values(env):
    with pytest.raises(oribi.OribiError, match=r"does not bring back|put together in a script"):
        stored_env(record(env)).check_name()


def test_tasks_whose_arguments_an_older_release_lost_are_not_made_from_their_names(capsys):
    shutil.copytree(HOME / "1-a433bad/tasks", "run")
    assert cli.run(["eval", "run"]) == 2
    assert "did not record how its tasks of stored_runs:Line differ" in capsys.readouterr().err


def test_a_run_on_partials_is_evaluated_on_them_and_resumed_on_no_others(capsys):
    def tasks(*prices):
        return [functools.partial(Plain, pay=price / 5) for price in prices]

    train("impala", tasks(10, 30), 32, out="run")
    assert cli.run(["eval", "run", "--episodes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == [10, 10, 30, 30]
    with pytest.raises(oribi.OribiError, match=r"the env's pay: 6\.0 there, 7\.0 here"):
        experiment(AGENTS["impala"], tasks(10, 35), out="run")
