"""What holds for the batches of every backend."""

import numpy as np
import pytest

from batches import opened, run_steps
from oribi.envs.batched import env_seeds


@pytest.mark.parametrize(("backend", "workers"), [("envpool", 1), ("gymnasium", 0), ("gymnasium", 2)])
def test_every_backend_has_the_same_step_convention(backend, workers):
    with opened("CartPole-v1", workers, backend=backend, max_episode_steps=3) as envs:
        steps = run_steps(envs, 7)
    assert [step.first[1] for step in steps] == [1, 0, 0, 0] * 2
    assert [step.reward[1] for step in steps] == [0, 1, 1, 1] * 2
    assert [step.truncated[1] for step in steps] == [step.game_over[1] for step in steps] == [0, 0, 0, 1] * 2
    assert not any(step.terminated.any() for step in steps)
    speeds = [step.observation[1, 1] for step in steps]  # Each push to the left takes about 0.2 off.
    assert np.round(np.array(speeds) / -0.195).tolist() == [0, 1, 2, 3] * 2


def test_no_two_envs_of_any_two_runs_share_a_seed():
    assert len({seed for run in range(10) for seed in env_seeds(range(64), run).values()}) == 640
