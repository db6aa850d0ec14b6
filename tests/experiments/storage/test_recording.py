"""What a resumed run takes from its record, what it notices, and what it adds."""

import dataclasses
import importlib
import json
import sys
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_equal

import oribi
from oribi.experiments.config import OF_THE_MACHINE, RunSettings
from oribi.experiments.setup import set_up
from oribi.experiments.storage.recording import describe_value, rebuild_value
from oribi.experiments.storage.trust import Trust
from support import AGENTS, experiment, small_network, train
from toy_envs import Counter


class Takes(Counter):
    def __init__(self, **anything):
        super().__init__()


def record():
    return json.loads(Path("run/settings.json").read_text())


def test_every_setting_that_is_left_out_is_kept_unless_it_describes_the_machine():
    given = {"evaluate_every": 10**6, "evaluation_episodes": 1, "checkpoint_seconds": 5, "keep_checkpoints": 3}
    given |= {"max_restarts": 99, "report_every": 7, "info_keys": ["index"], "host_timeout": 9, "actors": 2}
    kwargs = {"size": (3, 4), "costs": {1: [0.5]}, "prices": np.array([[np.nan, 1]], np.float32), "file": Path("a")}
    train("impala", Takes, 20, out="run", env_kwargs=kwargs, **given)
    resumed = set_up(oribi.Impala(), Takes, None, RunSettings(out="run", workers=0))
    assert_equal(resumed.source.kwargs, kwargs)
    assert (type(resumed.source.kwargs["size"]), resumed.source.kwargs["prices"].dtype) == (tuple, np.float32)
    differing = {name for name, value in resumed.record.run.items() if value != record()["run"][name]}
    assert differing == {"actors", "devices"} < set(OF_THE_MACHINE)


@dataclasses.dataclass
class Market:
    prices: object


def test_changed_data_is_refused_briefly_and_what_cannot_be_stored_is_asked_for():
    prices = np.arange(50_000.0)
    prices[0] = np.nan

    def resume(**kwargs):
        return experiment(AGENTS["impala"], Takes, out="run", env_kwargs=kwargs)

    train("impala", Takes, 20, out="run", env_kwargs={"prices": prices, "market": Market(prices)})
    assert resume(prices=prices.copy(), market=Market(prices.copy())).source.kwargs["prices"][7] == 7
    changed = np.where(prices == 40_000, 0, prices)
    with pytest.raises(oribi.OribiError, match=r"(?s)prices: 'data-\w+' there.*market: 'Market-\w+' there") as refusal:
        resume(prices=changed, market=Market(changed))
    assert len(str(refusal.value)) < 500
    with pytest.raises(oribi.OribiError, match=r"by itself: market\. Pass them again"):
        resume()


def test_a_resumed_run_keeps_the_source_of_its_first_weights_and_takes_no_other():
    weights = [train("impala", Counter, 1, seed=seed).policy.params for seed in (1, 2)]
    train("impala", Counter, 20, out="run", init_from=weights[0])
    source = record()["run"]["init_from"]
    with pytest.raises(oribi.OribiError, match="Leave out init_from to resume it"):
        train("impala", Counter, 40, out="run", init_from=weights[1])
    assert train("impala", Counter, 40, out="run").steps == 40
    assert record()["run"]["init_from"] == source is not None


class Scaling(nn.Module):
    function: object

    def __call__(self, observation):
        return self.function(observation["count"])


def test_a_module_whose_function_has_changed_is_refused():
    def network(factor):
        return oribi.Network(torso=Scaling(lambda x: factor * x))

    train("impala", Counter, 20, network(2.0), out="run")
    experiment(AGENTS["impala"], Counter, network(2.0), initialize=False, out="run")
    with pytest.raises(oribi.OribiError, match=r"other settings:\n  torso: "):
        experiment(AGENTS["impala"], Counter, network(3.0), initialize=False, out="run")


def test_each_start_is_recorded_and_changed_code_is_pointed_out(caplog, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("my_env.py").write_text("import toy_envs\nclass Mine(toy_envs.Counter): pass\n")
    for steps in (20, 40):
        train("impala", "my_env:Mine", steps, out="run")
    assert not caplog.text
    Path("my_env.py").write_text("import toy_envs\nclass Mine(toy_envs.Counter): changed = True\n")
    importlib.reload(sys.modules["my_env"])
    train("impala", "my_env:Mine", 60, small_network(), out="run")
    assert "changed since it last started: the env's code." in caplog.text
    first, second, third = record()["starts"]
    assert [(start["step"], start["steps"]) for start in (first, second, third)] == [(0, 20), (20, 40), (40, 60)]
    assert (first["command"], first["versions"]["numpy"]) == (sys.orig_argv, np.__version__)
    assert first["code"]["agent"] is None and first["code"] == second["code"] != third["code"]


def test_a_module_has_the_stored_form_of_every_release_and_comes_back_equal():
    module = nn.Sequential([nn.Dense(np.int64(3), dtype=jnp.bfloat16), nn.tanh, {"sizes": (1, 2)}])
    dense = {"module": "flax.linen.linear:Dense", "fields": {"features": 3, "dtype": {"dtype": "bfloat16"}}}
    layers = [dense, {"function": "tanh"}, {"dict": {"sizes": {"tuple": [1, 2]}}}]
    stored = describe_value(module)
    assert stored == {"module": "flax.linen.combinators:Sequential", "fields": {"layers": {"list": layers}}}
    assert rebuild_value(stored, Trust(Path("run").resolve(), is_own=False)) == module
