"""Runs `oribi check` on one id of every family that this envpool has, and prints a table of the outcomes.

python benchmarks/envpool_families.py [ID...]
"""

import re
import subprocess
import sys
import tempfile

from oribi.envs import envpool_registry as registry

# Ids that show a family's conventions. Any other family is tried with its first id.
CHOSEN = {
    "atari": "Breakout-v5",
    "box2d": "BipedalWalker-v3",
    "craftax": "Craftax-Symbolic-v1",
    "gfootball": "gfootball/academy_empty_goal_close-v1",
    "jumanji": "Tetris-v0",
    "pgx": "Play2048-v1",
    "toy_text": "FrozenLake-v1",
}


def one_id_of_each_family():
    ids = {}
    for env_id in registry.all_ids():
        family = registry.family_of(env_id)
        ids.setdefault(family, CHOSEN.get(family, env_id))
    return list(ids.values())


def check(env_id):
    """Each runs in a process and a folder of its own, since a family may crash, hang or leave files."""
    command = [sys.executable, "-m", "oribi", "check", "impala", f"--env={env_id}"]
    with tempfile.TemporaryDirectory() as scratch:
        try:
            result = subprocess.run(command, cwd=scratch, capture_output=True, text=True, timeout=300)
        except subprocess.TimeoutExpired:
            return "", "", "WRONG: it hangs"
    if result.returncode:
        verdict = "refused" if result.returncode == 2 else "WRONG"
        return "", "", f"{verdict}: {''.join(result.stderr.strip().splitlines()[-1:])}"
    rows = dict(re.split(r"\s{2,}", line, maxsplit=1) for line in result.stdout.splitlines() if "  " in line)
    verdict = "right" if rows["faults"].startswith("none") else f"WRONG: {rows['faults']}"
    return rows.get("action", "a nest"), rows.get("action mask", ""), verdict


if __name__ == "__main__":
    print("| family | id | action | mask | outcome |\n| --- | --- | --- | --- | --- |")
    any_wrong = False
    for env_id in sys.argv[1:] or one_id_of_each_family():
        *cells, verdict = check(env_id)
        any_wrong |= verdict.startswith("WRONG")
        print("|", " | ".join([registry.family_of(env_id), env_id, *cells, verdict]), "|", flush=True)
    sys.exit(any_wrong)
