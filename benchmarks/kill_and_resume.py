"""Kills a CartPole run with SIGKILL at 20 random moments, and checks that it still ends solved with a clean log."""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KILLS, STEPS = 20, 3_000_000


def steps_in(folder):
    return max((int(found.name) for found in folder.glob("checkpoints/*") if found.name.isdigit()), default=0)


with tempfile.TemporaryDirectory() as scratch:
    out, oribi, chance = Path(scratch, "run"), [sys.executable, "-m", "oribi"], random.Random(0)
    words = f"train impala --env CartPole-v1 --steps {STEPS} --out {out} --checkpoint-seconds 0.1 --quiet"
    train = [*oribi, *words.split()]
    for kill in range(KILLS):
        before = steps_in(out)
        with subprocess.Popen(train) as trainer:
            # One kill in four falls in start-up. The others fall in training, where a save is nearly always under way.
            while kill % 4 != 3 and steps_in(out) == before and trainer.poll() is None:
                time.sleep(0.02)
            time.sleep(chance.uniform(0, 4 if kill % 4 == 3 else 1))
            assert trainer.poll() is None, f"the trainer ended by itself with code {trainer.returncode}"
            trainer.kill()
        assert steps_in(out) >= before
        saving = any(out.glob("checkpoints/*.partial"))
        print(f"kill {kill + 1}: saved up to step {steps_in(out):,}" + ", in the middle of a save" * saving)
    subprocess.run(train, check=True)
    logged = [json.loads(line)["step"] for line in (out / "metrics.jsonl").read_text().splitlines()]
    mean = json.loads(subprocess.check_output([*oribi, "eval", out, "--json"]))["mean"]
    print(f"ended at step {logged[-1]:,} with return {mean}; {len(logged) - len(set(logged))} steps logged twice")
    assert logged == sorted(set(logged)) and logged[-1] == STEPS and mean >= 475
