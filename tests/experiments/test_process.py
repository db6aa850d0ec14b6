"""A library call leaves its process as it found it."""

import contextlib
import gc
import itertools
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
from jax.extend.backend import get_backend

import oribi
from oribi.experiments.signals import STOP_SIGNALS, StopSignals
from support import AGENTS, SMALL, small_network
from toy_envs import Counter

ENV_FILE = """
import numpy as np, toy_envs

class Local(toy_envs.Counter):
    def render(self):
        import only_needed_later
        return np.zeros((16, 16, 3), np.uint8)
"""
USERS_PROGRAM = """
import gc, logging, os, random, signal, sys, threading, warnings
import imageio.v2, jax, numpy as np, orbax.checkpoint, tensorboardX.proto.event_pb2
import oribi, support

def process():
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "path": list(sys.path),
        "variables": dict(os.environ),
        "jax": dict(jax.config.values),
        "threads": [thread.name for thread in threading.enumerate() if "oribi" in thread.name],
        "other": [os.getcwd(), gc.get_threshold(), warnings.filters[:], logging.root.handlers[:], sys.stderr],
        "random": [random.getstate(), str(np.random.get_state())],
    }

oribi.Trainer, oribi.evaluate, oribi.load
before = process()
support.train("impala", "local:Local", 20, out="run", workers=1, evaluate_every=20, evaluation_episodes=1)
oribi.evaluate(oribi.load("run"), "local:Local", 1, video="film.mp4")
try:
    support.train("impala", "local:Local", out="run", seed=1)
except oribi.OribiError:
    pass
after = process()
assert after == before, {name: (before[name], after[name]) for name in before if before[name] != after[name]}

cached = set(os.listdir("cache/oribi"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: 3 * x)(1.0)
assert cached and set(os.listdir("cache/oribi")) == cached
"""


def test_training_loading_and_filming_put_back_all_that_they_change(monkeypatch):
    Path("local.py").write_text(ENV_FILE)
    Path("only_needed_later.py").touch()
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))
    result = subprocess.run([sys.executable, "-P", "-c", USERS_PROGRAM], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


def handlers():
    return [signal.getsignal(number) for number in STOP_SIGNALS]


def trainer(**settings):
    return oribi.Trainer(AGENTS["impala"], Counter, network=small_network(), **SMALL | settings)


@pytest.mark.parametrize("order", list(itertools.permutations(range(2))))
def test_two_open_trainers_may_close_in_any_order(order):
    before = handlers()
    trainers = [trainer(steps=10**6), trainer(steps=10**6)]
    trainers[order[0]].close()
    with pytest.raises(SystemExit):  # The one that is still open answers.
        signal.raise_signal(signal.SIGTERM)
    trainers[order[1]].close()
    assert handlers() == before


@pytest.mark.thorough
def test_a_signal_saves_the_trainer_that_is_at_work_although_another_was_opened_later():
    with trainer(steps=10**6, out="first") as first, trainer(), pytest.raises(SystemExit, match="75"):
        next(iter(first))
        first._loop.episodes.add = lambda *_: signal.raise_signal(signal.SIGTERM)
        before = first.steps
        next(iter(first))
    assert before < first.steps == first.metrics[-1]["step"]
    assert Path(f"first/checkpoints/{first.steps}").exists()


@contextlib.contextmanager
def users_handler():
    heard = []
    previous = signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
    try:
        yield heard
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_handler_that_the_user_sets_meanwhile_stays():
    with users_handler():
        with StopSignals():
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        assert signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN


def test_after_closing_in_another_thread_a_signal_goes_to_the_users_handler():
    with users_handler() as heard:
        before = handlers()
        closer = threading.Thread(target=StopSignals().__enter__().__exit__)
        closer.start()
        closer.join()
        signal.raise_signal(signal.SIGUSR1)
        assert heard == [signal.SIGUSR1] and handlers() == before


@pytest.mark.thorough
def test_a_finished_run_leaves_neither_its_model_nor_its_compiled_code_behind(without_reuse):
    def programs():
        gc.collect()
        return len(get_backend().live_executables())

    before = programs()
    with trainer(steps=20) as finished:
        list(finished)
    model = weakref.ref(finished._experiment.model)
    assert programs() >= before + 3  # for the first state, acting and learning
    del finished
    gc.collect()  # The first collection ends the learner, and the next one what that let go of.
    assert programs() <= before and model() is None
