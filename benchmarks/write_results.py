"""Rewrites the table and the curves of docs/results.md from the runs of results.toml: write_results.py FOLDER"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

from oribi.experiments import figures, tables
from oribi.experiments.cells import read_cells

DOCS = Path(__file__).resolve().parent.parent / "docs"
METRIC = "evaluation_return"
TARGETS = {"CartPole-v1": 475, "Acrobot-v1": -100, "Pendulum-v1": -200, "HalfCheetah-v4": 2000}
TARGETS |= {"MiniGrid-DoorKey-6x6-v0": 0.9, "popgym-PositionOnlyCartPoleEasy-v0": 0.9}


def row(cell):
    shown, target = tables.shown_row(cell, METRIC), TARGETS[cell.task.env]
    verdict = f"{target:,}: {'met' if cell.finished and cell.scores.mean() >= target else 'MISSED'}"
    return {name: shown[name] for name in ("task", "method", "seeds", "steps", "seconds")} | {
        "mean": tables.show_number(cell.scores.mean()),
        "each seed": "; ".join(map(tables.show_number, cell.scores)),
        "target": "none" if "memory=none" in cell.method else verdict,
    }


cells = read_cells([Path(sys.argv[1])], METRIC)
page, table = DOCS / "results.md", tables.markdown_table([row(cell) for cell in cells])
page.write_text(re.sub(r"^\| task \|.*?\n\n", lambda _: f"{table}\n\n", page.read_text(), count=1, flags=re.M | re.S))
with tempfile.TemporaryDirectory() as scratch:
    for axis in ("steps", "seconds"):
        figures.draw_curves(cells, METRIC, axis, Path(scratch, axis))
        shutil.copy(Path(scratch, f"{axis}.png"), DOCS / f"results-{axis}.png")
