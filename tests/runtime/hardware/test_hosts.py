"""Two processes of two simulated devices each, on the loopback address."""

import contextlib
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from oribi.experiments.storage.checkpoints import Checkpoints
from oribi.experiments.storage.run_folder import read_reports
from support import wait_until

HOST = """
import sys, numpy as np, oribi, support, toy_envs
from oribi.experiments import cli
from oribi.experiments.cli import train as command
from oribi.runtime.hardware import hosts

def train(*arguments, **settings):
    with oribi.Trainer(*arguments, **settings) as trainer:
        try:
            list(trainer)
        except SystemExit:
            keep(trainer)
            raise
    keep(trainer)

def keep(trainer):
    np.savez(f"host{trainer._hosts.rank}", params=support.flat(trainer.policy.params), steps=trainer.steps)

command.train = train
hosts._HEARTBEAT_SECONDS = 10  # The survivor of a kill waits this long.
cli.main()
"""


@contextlib.contextmanager
def two_hosts(agent, steps):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = (
        f"train {agent} --env toy_envs:Sampler --out run --steps {steps} --num-envs 4 --batch-size 6 --unroll-length 4 "
        f"--dense 8 --workers 0 --devices 2 --checkpoint-seconds 0.3 --report-every 200 --quiet "
        f"--coordinator 127.0.0.1:{port} --num-hosts 2 --rank"
    )
    hosts = [subprocess.Popen([sys.executable, "-c", HOST, *words.split(), rank]) for rank in "01"]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.wait()


def agreed_steps():
    first, second = (np.load(f"host{rank}.npz") for rank in "01")
    np.testing.assert_array_equal(first["params"], second["params"])
    assert first["steps"] == second["steps"]
    return int(first["steps"])


@pytest.mark.parametrize(("agent", "victim"), [("impala", 0), ("r2d2 --replay-min-size 40 --replay-capacity 2000", 1)])
def test_hosts_train_as_one_and_resume_after_one_is_killed(agent, victim):
    run = Path("run")
    with two_hosts(agent, 10**7) as hosts:
        wait_until(lambda: len(Checkpoints(run).steps()) > 1 or hosts[0].poll() is not None)
        hosts[victim].kill()
        assert hosts[1 - victim].wait(120) != 0
    saved = Checkpoints(run).steps()[0]

    with two_hosts(agent, 10**7) as hosts:
        wait_until(lambda: Checkpoints(run).steps()[0] > saved or hosts[0].poll() is not None)
        hosts[1].send_signal(signal.SIGTERM)
        assert [host.wait(120) for host in hosts] == [75, 75]
    end = agreed_steps() + 501
    assert Checkpoints(run).steps()[0] == end - 501

    with two_hosts(agent, end) as hosts:
        assert [host.wait(120) for host in hosts] == [0, 0]
    assert agreed_steps() == end
    reports = read_reports(run)
    assert (np.diff([report["step"] for report in reports]) > 0).all()
    assert reports[-1]["step"] == end
    assert reports[-1]["episodes"] == pytest.approx(end / 4, rel=0.25)  # Episodes last 4 steps on average.
    assert len(list(run.glob("replay/*.npz"))) == (2 if victim else 0)
