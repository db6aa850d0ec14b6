"""What the learner's diagnostics cost: taskset -c 0 python benchmarks/diagnostics_cost.py [ROUNDS]

One of two trainers is compiled with only the metrics that training needs, so that XLA drops the work for the others.
They take turns of one report each, and so meet the same load on the machine. CartPole's steps cost next to nothing,
which makes the learner's share as large as it gets.
"""

import contextlib
import sys
from unittest import mock

import numpy as np
from turns import take_turn

import oribi
from oribi.runtime import reuse
from oribi.runtime.metrics import COUNT, FIRST_APPLIED, SKIPPED, SKIPPED_AT_THE_END, UPDATES, Metrics

NEEDED = (COUNT, UPDATES, SKIPPED, SKIPPED_AT_THE_END, FIRST_APPLIED, "loss", "advantage", "advantage_square")
STEPS_A_TURN = {oribi.Impala: 51_200, oribi.A3C: 25_600, oribi.PPO: 20_480, oribi.R2D2: 5_120}


def without_diagnostics():
    stack = Metrics.stack
    return mock.patch.object(Metrics, "stack", lambda arrays: stack({n: x for n, x in arrays.items() if n in NEEDED}))


def extra_cpu(kind, rounds):
    """For each round, the share of CPU time that diagnostics add."""
    settings = {"steps": 10**9, "report_every": STEPS_A_TURN[kind], "lag": 0, "quiet": True}
    with contextlib.ExitStack() as trainers:
        runs = []
        for compiling, has_diagnostics in ((without_diagnostics(), False), (contextlib.nullcontext(), True)):
            with compiling, mock.patch.object(reuse, "_can_reuse", return_value=False):
                runs.append(iter(trainers.enter_context(oribi.Trainer(kind(), "CartPole-v1", **settings))))
                assert ("gradient_norm" in next(runs[-1])) == has_diagnostics
        cpu = np.array([[take_turn(reports)[1] for reports in runs] for _ in range(rounds + 2)])[2:]
    return cpu[:, 1] / cpu[:, 0] - 1


if __name__ == "__main__":
    for kind in STEPS_A_TURN:
        low, median, high = np.quantile(extra_cpu(kind, int(sys.argv[1]) if sys.argv[1:] else 30), [0.25, 0.5, 0.75])
        print(f"{kind.__name__:<7} {median:+.1%} (quartiles {low:+.1%} and {high:+.1%})")
