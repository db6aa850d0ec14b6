"""The peak memory and time of a report over a long run: report_memory.py [ROWS]

The run has that many lines of metrics, a million by default, and as many episodes in its episode log.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STORED = Path(__file__).resolve().parent.parent / "tests/releases/stored_runs/1/impala"
rows = int(float(sys.argv[1])) if sys.argv[1:] else 1_000_000
logged = json.loads((STORED / "metrics.jsonl").read_text().splitlines()[-1])
num_envs = json.loads((STORED / "settings.json").read_text())["run"]["num_envs"]

with tempfile.TemporaryDirectory() as run:
    shutil.copy(STORED / "settings.json", run)
    Path(run, "episodes").mkdir()
    with open(f"{run}/metrics.jsonl", "w") as metrics, open(f"{run}/episodes/host-0.csv", "w") as episodes:
        episodes.write("step,length,return,task,env\n")
        for row in range(1, rows + 1):
            metrics.write(json.dumps(logged | {"step": 10 * row, "seconds": row / 10, "episodes": row}) + "\n")
            episodes.write(f"{10 * row},10,{row % 7},0,{row % num_envs}\n")
    for metric in ("episode_return", "loss"):
        started = time.monotonic()
        command = [sys.executable, "-m", "oribi", "report", run, "--metric", metric]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        assert status == 0
        print(f"{metric}, {rows:,} rows: {usage.ru_maxrss * 1024 / 1e6:.0f} MB, {time.monotonic() - started:.0f} s")
