"""Python envs spread over worker processes, which are replaced when they die or hang."""

import dataclasses
import functools
import itertools
import math
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from oribi.envs.backends.python.group import EnvGroup, keep_replacing
from oribi.envs.backends.python.worker import Worker, WorkerLost, close_workers, pickle_for_worker
from oribi.envs.batched import BatchedEnv, EnvEvents
from oribi.errors import OribiError
from oribi.specs import Spec
from oribi.steps import TimeStep
from oribi.trees import Tree, map_tree


class WorkerEnvs(BatchedEnv):
    """The group's objects, divided evenly among up to `workers` processes."""

    def __init__(self, group: EnvGroup, workers: int) -> None:
        self.events, self._options = EnvEvents(), group.options
        self._interrupted = threading.Event()
        self._workers: list[Worker] = []
        began, seeds = time.monotonic(), list(group.seeds.items())
        objects = math.ceil(len(seeds) / group.width)
        try:
            for share in np.array_split(np.arange(objects), min(workers, objects)):
                own_seeds = dict(seeds[share[0] * group.width : (share[-1] + 1) * group.width])
                self._workers.append(Worker(dataclasses.replace(group, seeds=own_seeds), self._interrupted))
            answers = [worker.receive() for worker in self._workers]  # A first start may take any time.
            # A replacement may take ten times as long to start as these did.
            self._start_timeout = self._options.timeout + 10 * (time.monotonic() - began)
            (spec, _, self.width, self.are_players), _ = answers[0]
            edges = [0, *itertools.accumulate(rows for (_, rows, *_), _ in answers)]
            self.num_envs, self._rows = edges[-1], [range(*pair) for pair in itertools.pairwise(edges)]
            for _, events in answers:
                self.events.merge(events)
            self.conform_to(spec)
        except BaseException:
            self.close()
            raise

    def conform_to(self, spec: Spec) -> None:
        self._ask_all("conform_to", spec)
        self.spec = spec

    def reset(self) -> TimeStep:
        for worker in self._workers:
            worker.send(("reset",))
        return self._gather(self._start_timeout)

    def step(self, actions: Tree) -> TimeStep:
        return self.begin_step(actions)()

    def begin_step(self, actions: Tree) -> Callable[[], TimeStep]:
        for worker, rows in zip(self._workers, self._rows, strict=True):
            worker.send(("step", map_tree(lambda batch, rows=rows: batch[rows.start : rows.stop], actions)))
        return functools.partial(self._gather, self._options.timeout)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        name = str.__str__(name)  # A member of an enum would reach the workers as a reference to its class.
        arguments = pickle_for_worker((args, kwargs), f"An argument of {name}")
        answers = self._ask_all("call", name, arguments)
        for worker in self._workers:  # The arguments are kept as they were sent, whatever the caller does to them.
            worker.group = worker.group.after_call(name, *pickle.loads(arguments))
        return [result for answer in answers for result in pickle.loads(answer)]

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        close_workers(self._workers)

    def _ask_all(self, *request: Any) -> list[Any]:
        """Every answer is read before any error is raised, so that none is taken for that of the next request."""
        for worker in self._workers:
            worker.send(request)
        results, errors = [], []
        for worker, rows in zip(self._workers, self._rows, strict=True):
            try:
                result, events = worker.receive(self._start_timeout)
            except OribiError as error:
                errors.append(error)
            else:
                results.append(result)
                self.events.merge(events, rows)
        if errors:
            raise errors[0]
        return results

    def _gather(self, timeout: float) -> TimeStep:
        steps, began = [], time.monotonic()
        for position, worker in enumerate(self._workers):
            try:
                step, events = worker.receive(timeout)
                worker.patience.note_step(time.monotonic() - began)
            except WorkerLost as fault:
                replace = functools.partial(self._replace, position)
                step, events = keep_replacing(replace, fault, self._options, self.events)
                began = time.monotonic()
            steps.append(step)
            self.events.merge(events, self._rows[position])
        return map_tree(lambda *parts: np.concatenate(parts), *steps)

    def _replace(self, position: int) -> tuple[TimeStep, EnvEvents]:
        """Starts a new worker. Its envs show first steps with no end before them, so their episodes are cut."""
        old = self._workers[position]
        close_workers([old])
        worker = self._workers[position] = Worker(old.group.reseeded(), self._interrupted)
        (_, rows, *_), _ = worker.receive(self._start_timeout)
        if rows != len(self._rows[position]):
            raise OribiError(
                f"{worker.group.name} had {len(self._rows[position])} envs or players, and now has {rows}."
            )
        worker.send(("conform_to", self.spec))
        worker.receive(self._start_timeout)
        worker.send(("reset",))
        return worker.receive(self._start_timeout)
