"""Kills runs at seeded random moments with mixed signals, and checks that each still ends whole.

Usage: chaos.py [KILLS] [SEED] [SCENARIO ...]. Runs go side by side, one for each core.
"""

import concurrent.futures
import contextlib
import csv
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

SMALL = "--num-envs 4 --batch-size 4 --dense 16 --no-separate-value --checkpoint-seconds 0.2 --report-every 200 --quiet"
IN_WORKERS = "--env CartPole-v1 --backend gymnasium --workers 1"
# Each scenario's command, its number of hosts, and its share of the kills.
SCENARIOS = {
    "impala": ("impala --env CartPole-v1", 1, 0.25),
    "r2d2 with replay": ("r2d2 --env CartPole-v1 --replay-min-size 100 --replay-capacity 5000", 1, 0.2),
    "ppo with evaluation": ("ppo --env CartPole-v1 --evaluate-every 1000 --evaluation-episodes 2", 1, 0.2),
    "a3c with workers and evaluation": (f"a3c {IN_WORKERS} --evaluate-every 2000 --evaluation-episodes 1", 1, 0.2),
    "r2d2 on two hosts": (f"r2d2 {IN_WORKERS} --workers 0 --replay-min-size 100 --replay-capacity 5000", 2, 0.15),
}
EXIT_CODES = {signal.SIGKILL: -9, signal.SIGINT: 130, signal.SIGTERM: 75, signal.SIGUSR1: 75, signal.SIGHUP: 75}
ENDLESS, PATIENCE = 10**9, 120


def saved_step(out):
    return max((int(found.name) for found in out.glob("checkpoints/*") if found.name.isdigit()), default=0)


def logged_steps(out):
    lines = (out / "metrics.jsonl").read_text().splitlines(keepends=True) if (out / "metrics.jsonl").exists() else []
    return [json.loads(line)["step"] for line in lines if line.endswith("\n")]


def launch(words, num_hosts, out, steps):
    command = [sys.executable, "-m", "oribi", "train", *f"{words} {SMALL} --steps {steps}".split(), "--out", out]
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = f"--coordinator 127.0.0.1:{free.getsockname()[1]} --num-hosts {num_hosts} --rank".split()
    commands = [[*command, *cluster, str(rank)] for rank in range(num_hosts)] if num_hosts > 1 else [command]
    with out.with_suffix(".log").open("a") as log:
        marked = os.environ | {"ORIBI_CHAOS": str(out)}
        return [subprocess.Popen(command, stdout=log, stderr=log, env=marked) for command in commands]


def processes_of(out):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("ORIBI_CHAOS") == str(out) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.02)


def kill_once(words, num_hosts, out, chance):
    """One kill in four falls in start-up, and the others in training, where a save is nearly always under way."""
    before, training = saved_step(out), chance.random() > 0.25
    number, victim = chance.choice(list(EXIT_CODES)), chance.randrange(num_hosts)
    hosts = launch(words, num_hosts, out, ENDLESS)
    try:
        if training:
            wait_until(lambda: saved_step(out) > before or hosts[0].poll() is not None, "a new checkpoint")
        time.sleep(chance.uniform(0, 0.5) if training else chance.uniform(0.3, 3))
        assert all(host.poll() is None for host in hosts), "a host ended by itself"
        for host in [hosts[victim]] if training else hosts:  # One that is still connecting would wait for the other.
            host.send_signal(number)
        codes = [host.wait(PATIENCE) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    # A host that has lost rank 0 saves in a process of its own, whose checkpoint must not pass for the next start's.
    wait_until(lambda: not processes_of(out), "all processes to end")
    # Python itself takes a moment to start, and until then a signal has its default effect.
    assert codes[victim] == EXIT_CODES[number] or not training, f"{number.name} gave the exit codes {codes}"
    assert saved_step(out) >= before, "a checkpoint was lost"
    if training and number != signal.SIGKILL:
        assert saved_step(out) == logged_steps(out)[-1], f"{number.name} did not save"
    return number.name


def torment(name, kills, seed, scratch):
    words, num_hosts, _ = SCENARIOS[name]
    out, chance = Path(scratch, name.replace(" ", "-")), random.Random(f"{seed} {name}")
    try:
        signals = Counter(kill_once(words, num_hosts, out, chance) for _ in range(kills))
        end = saved_step(out) + 1000
        assert [host.wait(PATIENCE) for host in launch(words, num_hosts, out, end)] == [0] * num_hosts
        wait_until(lambda: not processes_of(out), "all processes to end")
        steps, last = logged_steps(out), json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
        assert steps == sorted(set(steps)) and steps[-1] == saved_step(out) == end, "a step is missing or logged twice"
        episodes = sum(len(list(csv.DictReader(file.read_text().splitlines()))) for file in out.glob("episodes/*.csv"))
        assert num_hosts > 1 or episodes == last["episodes"], f"{episodes} episodes are logged, of {last['episodes']}"
        assert "Traceback" not in out.with_suffix(".log").read_text(), "there was a traceback"
    except (AssertionError, subprocess.TimeoutExpired) as error:
        log = out.with_suffix(".log").read_text()
        print(f"{name}: FAILED: {error}\n{log[max(log.find('Traceback'), len(log) - 3000, 0) :][:3000]}", flush=True)
        return False
    print(f"{name}: {kills} kills {dict(signals)}, ended at step {end:,} with {episodes:,} episodes logged", flush=True)
    return True


def main():
    kills, seed = (int(sys.argv[1]) if sys.argv[1:] else 200), (int(sys.argv[2]) if sys.argv[2:] else 0)
    for number in (signal.SIGHUP, signal.SIGINT):  # Under nohup or in the background, the runs would ignore them too.
        signal.signal(number, signal.SIG_DFL)
    slowest_first = sys.argv[3:] or list(SCENARIOS)[::-1]
    with tempfile.TemporaryDirectory() as scratch, concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        outcomes = pool.map(lambda name: torment(name, round(kills * SCENARIOS[name][2]), seed, scratch), slowest_first)
        sys.exit(not all(list(outcomes)))


if __name__ == "__main__":
    main()
