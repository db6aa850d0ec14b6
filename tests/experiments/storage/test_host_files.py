"""Wherever a save is cut short, each host resumes from a checkpoint and host files of one step."""

import errno
import functools
import itertools
import os
import shutil
import threading
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal, assert_equal

import oribi
from jax_envs import WALK
from oribi.experiments.config import RunSettings
from oribi.experiments.storage import checkpoints as checkpoints_module
from oribi.experiments.storage.checkpoints import Checkpointer, Checkpoints, resume
from oribi.experiments.storage.run_folder import read_reports
from oribi.runtime.component import ENV_STATES, REPLAY, Component, State
from oribi.runtime.hosts import Hosts
from oribi.runtime.metrics import Progress
from oribi.settings import given_values
from support import AGENTS, SMALL, flat, small_network, train
from toy_envs import Counter

RUN = Path("run")
OPERATIONS = [(os, name) for name in ("fsync", "rename", "replace", "unlink", "mkdir", "rmdir")] + [(Path, "open")]


class Stamped(Component):
    """Each of its arrays holds the step at which it was saved."""

    def __init__(self, progress, has_env_states):
        self.progress, self.has_env_states, self.restored = progress, has_env_states, {}

    def get_state(self):
        def stamp():
            return {"x": np.full(2000, self.progress.steps, jnp.bfloat16)}

        numbers = {"seconds": self.progress.steps}
        return State(numbers, {"weights": np.ones(1)}, stamp if self.has_env_states else None, stamp)

    def set_state(self, stored):
        for kind in (ENV_STATES, REPLAY):
            arrays = {"x": np.zeros(2000, jnp.bfloat16)}
            self.restored[kind] = int(arrays["x"][-1]) if stored.read_host_arrays(kind, arrays) else None


class Host(list):
    """One host's components and its checkpointer."""

    def __init__(self, hosts=Hosts(), has_env_states=True, run=RUN, **settings):  # noqa: B008
        self.progress, self.hosts, self.run = Progress(1000), hosts, run
        super().__init__([self.progress, Stamped(self.progress, has_env_states)])
        self.settings = RunSettings(out=run, steps=1000, **settings)
        self.checkpointer = Checkpointer(run, self, hosts, self.settings, None, say=len)
        run.mkdir(exist_ok=True)

    def save(self, *steps, report=None):
        for self.progress.steps in steps:
            self.checkpointer.on_save(report or {})

    def resume(self):
        """The steps of its checkpoint, its env states and its replay, or None if it begins again."""
        if resume(self.run, self, self.hosts, self.settings):
            return self.progress.steps, *self[1].restored.values()


@pytest.fixture
def quick_arrays(monkeypatch):
    """One file stands in for orbax's folder, which is slow to write."""
    monkeypatch.setattr(checkpoints_module, "available_memory", lambda: 2**40)  # It opens files that are not the run's.
    monkeypatch.setattr(checkpoints_module, "_save_arrays", lambda path, arrays: np.savez(path, **arrays))
    monkeypatch.setattr(checkpoints_module, "_restore_arrays", lambda path: dict(np.load(f"{path}.npz")))


def before_each_operation(patch, call):
    is_inside = threading.Lock()

    def watched(operation, *arguments, **keywords):
        if is_inside.acquire(blocking=False):
            try:
                call()
            finally:
                is_inside.release()
        return operation(*arguments, **keywords)

    for owner, name in OPERATIONS:
        patch.setattr(owner, name, lambda *a, own=getattr(owner, name), **k: watched(own, *a, **k))  # noqa: B008


def folders_left_by_kills(save, monkeypatch):
    """Copies of the run from before each operation on a file."""
    copies = []
    with monkeypatch.context() as patch:
        before_each_operation(patch, lambda: copies.append(shutil.copytree(RUN, Path(f"killed{len(copies)}"))))
        save()
    assert len(copies) > 15
    return copies


def on_two_hosts(call):
    """The result of `call(hosts)` for each rank, with threads for hosts."""
    barrier, numbers, results = threading.Barrier(2, timeout=60), [None, None], [None, None]

    class Pair(Hosts):
        def gather(self, **own):
            numbers[self.rank] = own
            barrier.wait()
            gathered = {name: np.array([each[name] for each in numbers], float) for name in own}
            barrier.wait()
            return gathered

    def work(rank):
        results[rank] = call(Pair(2, rank))

    threads = [threading.Thread(target=work, args=[rank]) for rank in (0, 1)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    return results


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("earlier", [(), (1, 2)])
def test_a_kill_at_any_point_leaves_arrays_of_one_step(earlier, is_large, monkeypatch, quick_arrays):
    monkeypatch.setattr(checkpoints_module, "_MOST_COPIED_BYTES", 0 if is_large else 2**30)
    host = Host(keep_checkpoints=1)
    host.save(*earlier)
    outcomes = [Host(run=folder).resume() for folder in folders_left_by_kills(lambda: host.save(3), monkeypatch)]
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [(2, 2, 2) if earlier else None, (3, 3, 3)]
    assert sorted(map(str, RUN.glob("*/*"))) == [
        *("run/checkpoints/3", "run/env_states/host-0-of-1.3.npz", "run/replay/host-0-of-1.3.npz")
    ]


def test_a_write_that_fails_at_any_point_is_told_or_harmless_and_the_next_save_is_whole(monkeypatch, quick_arrays):
    outcomes = set()
    for failing in itertools.count():
        shutil.rmtree(RUN, ignore_errors=True)
        host, operations, failed = Host(), itertools.count(), False
        host.save(1, 2)

        def fail(operations=operations, failing=failing):
            if next(operations) == failing:
                raise OSError(errno.ENOSPC, "No space left")

        with monkeypatch.context() as patch:
            before_each_operation(patch, fail)
            try:
                host.save(3)
            except oribi.OribiError:
                failed = True
        outcomes.add((failed, Host(run=shutil.copytree(RUN, Path(f"copy{failing}"))).resume()))
        host.save(3)
        assert Host().resume() == (3, 3, 3)
        if next(operations) <= failing:
            break
    assert (
        {(True, (2, 2, 2)), (False, (3, 3, 3))}
        <= outcomes
        <= {(True, (2, 2, 2)), (True, (3, 3, 3)), (False, (3, 3, 3))}
    )


def test_the_weights_are_saved_where_replay_cannot_be_and_earlier_replay_is_used_with_a_warning(quick_arrays, caplog):
    host = Host(has_env_states=False)
    host.save(1)
    (RUN / "replay/host-0-of-1.2.npz.partial").mkdir()
    with pytest.raises(oribi.OribiError, match="FAILED"):
        host.save(2)
    (RUN / "replay/host-0-of-1.2.npz.partial").rmdir()
    assert Host(has_env_states=False).resume() == (2, None, 1) and "earlier replay" in caplog.text


def test_hosts_go_back_together_to_the_checkpoint_that_the_slower_one_completed(quick_arrays):
    first, second = (Host(Hosts(2, rank), keep_checkpoints=1) for rank in (0, 1))
    for step in (1, 2, 3):
        first.save(step)
        second.save(*[step - 1] * (step > 1))
    first.save(4, 5)
    assert on_two_hosts(lambda hosts: Host(hosts).resume()) == [(2, 2, 2)] * 2
    assert Checkpoints(RUN).steps() == [2] and len(list(RUN.glob("*/*.npz"))) == 4


def test_the_last_host_to_finish_removes_the_older_replay(quick_arrays):
    hosts = [Host(Hosts(2, rank)) for rank in (0, 1)]
    for step, host in itertools.product((1, 2), hosts):
        host.save(step)
    assert sorted(os.listdir(RUN / "replay")) == ["host-0-of-2.2.npz", "host-1-of-2.2.npz"]


def test_after_a_host_is_lost_the_weights_are_saved_and_nothing_else_is_fetched(quick_arrays):
    host = Host(Hosts(2, 0), checkpoint_seconds=0)
    host[1].get_state = lambda: State({}, {"weights": np.ones(1)}, pytest.fail, pytest.fail)
    host.progress.steps = 5
    host.checkpointer.on_report({"step": 5}, Hosts())
    host.checkpointer.on_stop({"step": 5}, alone=True)
    assert_equal(Checkpoints(RUN).read(5).arrays, {"weights": [1]})


def damage(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("harm", [damage, Path.unlink])
def test_a_long_run_that_cannot_resume_exactly_is_refused_with_a_remedy_that_works(harm, quick_arrays):
    Host(checkpoint_seconds=1).save(100, 200)
    harm(RUN / "replay/host-0-of-1.200.npz")
    with pytest.raises(oribi.OribiError, match=r"200\.npz is (damaged|missing)\. Restore .* checkpoint_replay=False"):
        Host(checkpoint_seconds=1).resume()
    assert Host(checkpoint_replay=False).resume() == (200, 200, None)
    harm(RUN / "env_states/host-0-of-1.200.npz")
    with pytest.raises(oribi.OribiError, match="init_from"):
        Host(checkpoint_seconds=1).resume()
    assert Host(checkpoint_replay=False).resume() == (100, 100, None)


def test_a_checkpoint_has_no_score_from_another_step(quick_arrays):
    Host().save(1, 2, report={"step": 1, "evaluation_return": 7})
    assert [Checkpoints(RUN).read(step).progress["score"] for step in (1, 2)] == [7, None]


def test_replay_that_is_damaged_in_its_middle_leaves_nothing_in_the_buffer():
    train("r2d2", Counter, 200, out=RUN)
    damage(next(RUN.glob("replay/*")))
    with oribi.Trainer(AGENTS["r2d2"], Counter, steps=400, out=RUN, **SMALL) as trainer:
        state = trainer._loop.batch_source.get_state().replay()
        assert not any(state[name].any() for name in state if name.startswith(("steps.observation", "priorities")))


def untimed(reports):
    named = {(index, name): value for index, report in enumerate(reports) for name, value in report.items()}
    return {key: value for key, value in named.items() if "second" not in key[1] and "wait" not in key[1]}


@pytest.mark.parametrize("many_kills", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_run_on_a_jax_env_that_is_killed_in_a_save_ends_as_an_unbroken_one(many_kills, monkeypatch):
    settings = SMALL | {"steps": 300, "report_every": 50, "network": small_network(), "info_keys": ["place"]}
    start = functools.partial(oribi.Trainer, AGENTS["r2d2"], WALK, **settings)
    with start(out=RUN) as whole:
        for number, _ in enumerate(whole):
            if number == 1:
                whole.save()
                whole.set(learning_rate=3e-3)
            if number == 2:
                killed = folders_left_by_kills(whole.save, monkeypatch)
    # The last of many resumes with other info_keys.
    for folder in [*killed[1:-1:3], killed[-1]] if many_kills else [killed[20]]:
        with start(out=folder, **{"info_keys": []} if folder == killed[-1] else {}) as resumed:
            assert resumed.steps >= 100 and list(resumed)
        assert_array_equal(flat(resumed.policy.params), flat(whole.policy.params))
        assert folder == killed[-1] or untimed(read_reports(folder)) == pytest.approx(untimed(whole.metrics), 1e-5)
        assert (folder / "episodes/host-0.csv").read_text() == (RUN / "episodes/host-0.csv").read_text()


@pytest.mark.thorough
def test_a_diverged_run_on_a_jax_env_resumes_with_new_episodes_and_not_with_those_that_it_stopped_counting():
    with pytest.raises(oribi.OribiError, match="lower learning_rate"):
        train(AGENTS["impala"].replace(learning_rate=1e30), WALK, 3000, out=RUN, report_every=3000)
    assert not list(RUN.glob("env_states/*"))
    assert train(AGENTS["impala"].replace(learning_rate=1e-3), WALK, 3000, out=RUN).steps == 3000
    assert np.loadtxt(RUN / "episodes/host-0.csv", delimiter=",", skiprows=1)[:, 1].max() == 7


class Stumbling(oribi.Impala):
    """Its updates are not finite for a few rounds."""

    def make_optimizer(self, context):
        is_bad = (context.steps > 70) & (context.steps < 130)
        return optax.chain(super().make_optimizer(context), optax.scale(jnp.where(is_bad, jnp.nan, 1.0)))


@pytest.mark.thorough
def test_a_run_on_a_jax_env_resumes_exactly_from_just_after_a_skipped_update():
    agent = Stumbling(**given_values(AGENTS["impala"]))
    with oribi.Trainer(agent, WALK, steps=200, out=RUN, report_every=100, network=small_network(), **SMALL) as whole:
        next(iter(whole))
        whole.save()
        stopped = shutil.copytree(RUN, Path("stopped"))
        list(whole)
    assert Checkpoints(stopped).has_diverged()
    assert_array_equal(flat(train(agent, WALK, 200, out=stopped).policy.params), flat(whole.policy.params))
