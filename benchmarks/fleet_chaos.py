"""Trains on CartPole while remote actors are killed at seeded random moments, and a node crashes halfway.

Usage: python tests/local_ray.py 2 python benchmarks/fleet_chaos.py [KILLS] [SEED] [PACING]
Two actors fit on the head, and the third needs a further node. A new one comes after the crash.
"""

import contextlib
import random
import sys
import time
from pathlib import Path

import psutil

import oribi

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from local_ray import actor_processes, further_node

STEPS, ACTORS = 400_000, 3


def main(kills="50", seed="0", pacing="fixed"):
    chance = random.Random(seed)
    due = sorted(chance.uniform(0, 0.9 * STEPS) for _ in range(int(kills)))
    settings = {"remote_actors": ACTORS, "ray_address": "auto", "pacing": pacing, "seed": int(seed), "quiet": True}
    with contextlib.ExitStack() as stack:
        crash, killed = stack.enter_context(further_node(cpus=1)), set()
        trainer = oribi.Trainer(
            oribi.Impala(), "CartPole-v1", backend="gymnasium", steps=STEPS, report_every=1, **settings
        )
        for report in stack.enter_context(trainer):
            # Free pacing would finish the run on the last actor while the others were still starting.
            time.sleep(0.1 * (pacing == "free" and report["fleet/actors"] < ACTORS))
            if crash and report["step"] > STEPS / 2 and report["fleet/actors"] == ACTORS:
                crash()
                crash = None
                stack.enter_context(further_node(cpus=1))
            elif due and report["step"] > due[0] and (alive := [p for p in actor_processes() if p not in killed]):
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim = chance.choice(alive)
                    victim.kill()
                    killed.add(victim)
                    due.pop(0)
    time.sleep(2)
    left, score = len(actor_processes()), oribi.evaluate(trainer.policy, "CartPole-v1", 100).mean
    print(
        f"{len(killed)} kills, {0 if crash else 1} node lost, {report['fleet/restarts']} restarts, {left} actors left. "
        f"At step {report['step']:,}, return {report['episode_return']:.1f} in training and {score:.1f} in evaluation."
    )
    sys.exit(bool(due or crash or left or score < 475))


if __name__ == "__main__":
    main(*sys.argv[1:])
