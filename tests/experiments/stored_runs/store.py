"""Stores a small run of each agent in the current format. Run it once for each new format, from this folder."""

import json
import shutil
import sys
from pathlib import Path

sys.path.append("../..")

import oribi
from oribi.experiments.run_folder import FORMAT_VERSION
from support import AGENTS, small_network, train
from toy_envs import Counter

home, expected = Path(str(FORMAT_VERSION)), {}
home.mkdir()  # A released format's runs are never made again.
for name in AGENTS:
    network = small_network(memory="gru" if name == "ppo" else "lstm", previous_action=True, previous_reward=True)
    policy = train(name, Counter, 100, network, out=home / name, report_every=50).policy
    shutil.rmtree(home / name / "tensorboard")
    (home / name / ".lock").unlink(missing_ok=True)
    for marker in home.glob(f"{name}/**/commit_success.txt"):
        marker.write_text("")  # orbax puts an absolute path there.
    for count in range(3):
        policy.act({"count": [count]}, reward=1.0, greedy=True)
    expected[name] = [*policy.outputs.tolist(), policy.value.item()]
(home / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
print(f"Stored format {FORMAT_VERSION} with Oribi {oribi.__version__}.")
