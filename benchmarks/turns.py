"""Timing trainers that take turns. With `lag=0`, one that is waiting for its turn does no work."""

import time

import numpy as np


def take_turn(reports):
    """Seconds on the clock and of CPU for one report. They include the unroll that the actor goes on to collect."""
    began = np.array([time.perf_counter(), time.process_time()])
    next(reports)
    while True:
        busy, now = time.process_time(), time.perf_counter()
        time.sleep(0.05)
        if time.process_time() - busy < 0.005:
            return np.array([now, busy]) - began
