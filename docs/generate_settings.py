"""Writes settings.md from the settings' own definitions: python docs/generate_settings.py"""

from pathlib import Path

import oribi
from oribi.experiments.config import RunSettings
from oribi.experiments.evaluation import EvaluationSettings
from oribi.experiments.search.trials import SearchSettings

INTRODUCTION = """\
# Settings

Generated from the code by `docs/generate_settings.py`.

Each setting is a keyword in Python, a flag on the command line and a key in a TOML file. Flags win over the file,
the file over a resumed run's stored settings, those over the [preset](agents.md#presets), and the preset over the
defaults below. A run's `settings.json` shows the outcome. Those of a search stand only in [its file](search.md).

```toml fast.toml
env = "CartPole-v1"
steps = 1e6

[agent]
learning_rate = 1e-3

[network]
dense = [128, 128]

[env_kwargs]
max_episode_steps = 200
```

```sh
oribi train impala --config fast.toml --seed 3 --no-normalize-observations --max-gradient-norm none
```

The `[agent]` and `[network]` headings may be left out, and `"none"` switches a setting off. Files are UTF-8, with or
without a byte-order mark. On the command line, write lists as `--dense 128 128`,
layers as `--convolutions 32,8,4 64,4,2`, and dicts as `--env-kwargs size=8 mode=hard` or as JSON. An agent's
float settings also take [schedules](runs.md#steering). If an agent of yours has a setting with the name of the
network's or the run's, the bare name is the agent's. The other is then `--network.NAME` or `--run.NAME`, or
stands under its heading.
"""
GROUPS = {
    "Run": RunSettings,
    "Network": oribi.Network,
    "Every agent": oribi.Agent,
    "IMPALA, A3C and PPO": oribi.agents.ActorCritic,
    "IMPALA": oribi.Impala,
    "PPO": oribi.PPO,
    "R2D2": oribi.R2D2,
    "SAC": oribi.SAC,
    "Evaluation": EvaluationSettings,
    "Search": SearchSettings,
}


def page():
    lines = [INTRODUCTION]
    for title, kind in GROUPS.items():
        inherited = next((base.model_fields for base in kind.__mro__[1:] if base in GROUPS.values()), {})
        lines += [f"## {title}\n", "| setting | default | meaning |", "| --- | --- | --- |"]
        for name, field in kind.model_fields.items():
            if name not in inherited:
                meaning = field.description.replace("|", "\\|")
                lines.append(f"| `{name}` | `{field.get_default(call_default_factory=True)!r}` | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page())
