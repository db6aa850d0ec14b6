"""Cores and clusters."""

import os

import pytest

import oribi
from oribi.experiments.settings.run import RunSettings
from oribi.runtime.hardware.cluster import Cluster, find_cluster
from support import AGENTS, experiment
from toy_envs import Counter


def test_default_workers_follow_the_cores_that_the_process_may_use(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5, 6}, raising=False)
    assert [
        experiment(AGENTS["impala"], env, workers=None).layout.workers for env in (Counter, "Ant-v4", "CartPole-v1")
    ] == [
        2,
        2,
        1,
    ]


SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_JOB_ID": "1230042", "SLURM_STEP_NUM_NODES": "4"}


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-05,09]", "gpu03"), ("a1,b[2-4]", "a1"), ("r[1,2]n[7-8]", "r1n7")]
)
def test_a_cluster_is_read_from_slurm(nodes, first):
    assert find_cluster(RunSettings(), SRUN | {"SLURM_STEP_NODELIST": nodes}) == Cluster(f"{first}:20042", 4, 3)


def test_flags_win_over_slurm_and_must_be_complete():
    assert find_cluster(RunSettings(), {"SLURM_NTASKS": "8"}) is None
    assert find_cluster(RunSettings(num_hosts=1), SRUN) is None
    assert find_cluster(RunSettings(coordinator="127.0.0.1:9", num_hosts=2, rank=1), SRUN) == Cluster(
        "127.0.0.1:9", 2, 1
    )
    with pytest.raises(oribi.OribiError, match="all three"):
        find_cluster(RunSettings(num_hosts=2), {})
