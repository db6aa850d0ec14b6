"""Envs that break, die or hang are replaced, and no worker is left behind."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import oribi
from batches import column, opened, run_steps
from oribi.envs.batched import EnvOptions, env_seeds
from oribi.envs.lookup import find_env
from support import flat, train, wait_until
from toy_envs import Counter


def test_a_factory_may_ask_for_its_index_and_workers_import_no_jax():
    source = find_env(Counter, {})
    with contextlib.closing(source.open(env_seeds(range(2, 6), 0), 2, EnvOptions(("index", "jax")))) as envs:
        run_steps(envs, 1)
        events = envs.take_events()
    assert (events.info, events.info_rows["index"]) == ({"index": [2, 3, 4, 5], "jax": [0] * 4}, [0, 1, 2, 3])


FAULTS = [("raises", 0), ("raises", 2), ("exits", 2), ("sleeps", 2)]


def traced(event):
    """The (process id, env index) of each env that noted the event."""
    return {tuple(map(int, path.name.split("-")[1:])) for path in Path().glob(f"{event}-*")}


def workers_left():
    def running(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    return [pid for pid, _ in traced("made") if running(pid)]


@pytest.mark.parametrize(("how", "workers"), FAULTS)
def test_a_broken_episode_is_cut_and_never_terminal(how, workers):
    source = find_env(Counter, {"limit": 100, "at": 20, "how": how, "once_in": "broke"})
    with contextlib.closing(
        source.open(env_seeds(range(2), 0), workers, EnvOptions(restart=True, timeout=1.5))
    ) as envs:
        steps = [envs.reset()] + [envs.step(np.zeros(2, np.int64)) for _ in range(22)]
        assert len(envs.take_events().faults) == 1
    assert [step.observation["count"][:, 0].tolist() for step in steps[19:]] == [[19, 19], [0, 20], [1, 21], [2, 22]]
    assert steps[20].first.tolist() == [True, False]
    assert not any(step.terminated.any() or step.truncated.any() for step in steps)


def test_a_restart_is_counted_and_its_partial_game_has_no_score(caplog):
    kwargs = {"limit": 30, "at": 20, "how": "exits", "once_in": "broke", "trace": "."}
    last = train("impala", Counter, 400, workers=2, env_kwargs=kwargs).metrics[-1]
    assert (last["step"], last["env_restarts"], last["episode_return"]) == (400, 1, 30)
    assert "exit code 3" in caplog.text
    assert not workers_left()


def test_past_the_budget_the_run_saves_and_stops_with_the_envs_traceback():
    kwargs = {"at": 20, "how": "raises", "trace": "."}
    with pytest.raises(oribi.OribiError, match=r'(?s)max_restarts=2.*toy_envs.py", line.*ZeroDivisionError: the sim'):
        train("impala", Counter, 10_000, workers=2, max_restarts=2, env_kwargs=kwargs, out="run")
    assert np.isfinite(flat(oribi.load("run").params)).all()
    assert not workers_left()
    assert traced("closed") == traced("made")


def test_resets_that_always_fail_stop_the_run_at_once():
    with pytest.raises(oribi.OribiError, match="no licence"):
        train("impala", Counter, workers=2, env_kwargs={"how": "reset raises", "trace": "."}, out="run")
    assert len(traced("made")) == 1
    assert not Path("run").exists()


def test_a_slow_first_reset_is_waited_for():
    with opened(Counter, 1, count=1, options={"restart": True, "timeout": 0.9}, how="slow start", trace=".") as envs:
        assert column(run_steps(envs, 1), "reward") == [0, 1]
        assert not envs.take_events().faults
    assert traced("closed") == traced("made")


def test_no_worker_outlives_a_killed_trainer_even_if_its_env_is_stuck():
    script = "from batches import *; run_steps(opened('toy_envs:Counter', 2, at=5, how='sleeps', trace='.').thing, 9)"
    with subprocess.Popen([sys.executable, "-c", script]) as trainer:
        wait_until(lambda: traced("asleep"))
        trainer.kill()
    wait_until(lambda: not workers_left(), 30)
    assert 1 in {index for _, index in traced("closed")}
