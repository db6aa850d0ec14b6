"""Every table of every preset trains on a real env of its family, changed only in sizes."""

import numpy as np
import pytest

import oribi
from support import flat

DISCRETE = (oribi.Impala, oribi.APPO, oribi.A3C, oribi.PPO, oribi.R2D2, oribi.QRDQN, oribi.PQN)
CONTINUOUS = (oribi.Impala, oribi.APPO, oribi.A3C, oribi.PPO, oribi.SAC, oribi.SimbaV2)
FAMILIES = [
    ("vector", "popgym-MineSweeperEasy-v0", DISCRETE),
    ("control", "Pendulum-v1", CONTINUOUS),
    ("locomotion", "WalkerWalk-v1", CONTINUOUS),
    ("grid", "MiniGrid-DoorKey-6x6-v0", DISCRETE),
    ("planes", "Breakout-MinAtar", DISCRETE),
    ("pixels", "D1Basic-v1", DISCRETE),
    *((preset, "Breakout-v5", DISCRETE) for preset in ("atari", "atari_small", "atari_gpu", "paper")),
    ("paper", "Hopper-v4", (oribi.SAC, oribi.SimbaV2, oribi.PPO)),
]
SMALL_REPLAY = {"replay_capacity": 2_000, "replay_min_size": 64, "replay_ratio": 1.0}
QUICK = ("grid", oribi.R2D2, "none")
CASES = [
    pytest.param(preset, env, kind, memory, marks=() if (preset, kind, memory) == QUICK else pytest.mark.thorough)
    for preset, env, kinds in FAMILIES
    for kind in kinds
    for memory in ("none", "gru")
    if memory == "none" or kind is oribi.R2D2 or preset in ("vector", "locomotion", "grid")
]


@pytest.mark.parametrize(("preset", "env", "kind", "memory"), CASES)
def test_a_preset_makes_finite_updates(preset, env, kind, memory):
    replay = SMALL_REPLAY if "replay_ratio" in kind.model_fields else {}
    burn_in = {"burn_in": 2} if kind is oribi.R2D2 else {}
    agent, network = kind(batch_size=8, unroll_length=4, **replay, **burn_in), oribi.Network(memory=memory)
    steps = 1_280 if kind in (oribi.SAC, oribi.SimbaV2) else 320  # These learn from 16 batches at once.
    sizes = {"steps": steps, "num_envs": 8, "actors": 1, "devices": 1, "workers": 0}
    backend = {"backend": "gymnax"} if preset == "planes" else {}
    run = oribi.train(agent, env, network=network, preset=preset, quiet=True, **sizes, **backend)
    assert run.metrics[-1]["updates"] > 0 and run.metrics[-1]["skipped_updates"] == 0
    assert np.isfinite(flat(run.policy.params)).all()
