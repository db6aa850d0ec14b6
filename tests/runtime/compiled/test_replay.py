"""Replay on the device holds what the host's does, and draws by priority."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from oribi.agents import Replay
from oribi.envs.spaces import describe_spaces
from oribi.runtime.compiled.batches import Shards, merge_shards
from oribi.runtime.compiled.replay import Ring
from oribi.runtime.replay.buffer import ReplayBuffer, SequenceIds
from oribi.runtime.replay.rules import ReplaySizes
from oribi.types import Trajectory
from toy_envs import UNIT

SPEC, ENVS = describe_spaces(UNIT, UNIT, {}), 4


@pytest.mark.parametrize(("burn_in", "period", "length"), [(0, 4, 4), (3, 2, 5)])
def test_it_draws_the_hosts_sequences_in_proportion_to_their_priorities(burn_in, period, length):
    random, shards = np.random.default_rng(0), Shards(2, ENVS)
    options = {"priority_exponent": 0.5, "importance_exponent": 1.0}
    replay = Replay(capacity=ENVS * period * 9, min_size=0, period=period, burn_in=burn_in, ratio=1, **options)
    dummy = Trajectory(SPEC.dummy_step(2, 1), {"x": np.zeros((1, 1), "f")}, np.zeros((1, 3), "f"))
    sizes = ReplaySizes(replay, length, SPEC, dummy, ENVS, 1)
    ring, buffer = Ring(sizes, shards), ReplayBuffer(sizes)
    state = ring.initial_state((0,))
    add = jax.jit(lambda state, unroll: ring.add(state, unroll, replay, lambda sequences: sequences.extras["x"][-1]))
    draw = jax.jit(lambda state: ring.draw(state.priorities, 2000, replay)[1:])
    for rounds in range(1, 25):
        steps = jax.tree.map(lambda x: (random.random(x.shape) * 9).astype(x.dtype), SPEC.dummy_step(period + 1, ENVS))
        unroll = Trajectory(
            steps, {"x": random.uniform(1, 9, (period, ENVS)).astype("f")}, random.random((ENVS, 3), "f")
        )
        state = add(state, unroll)
        if completed := buffer.add(np.arange(ENVS), unroll):
            buffer.set_priorities(completed, buffer.gather(completed).extras["x"][-1])
        assert_allclose(state.priorities.weights.ravel(), buffer.get_state()["priorities"], rtol=1e-6)
        assert ring.has_seen(state, 0) == buffer.has_seen(0) and ring.steps_held(rounds) == buffer.size
    slots, importance_weights = draw(state)
    shares = state.priorities.weights / state.priorities.weights.sum(1, keepdims=True)
    assert_allclose([np.bincount(own, minlength=18) / 2000 for own in slots], shares, atol=1e-3)
    assert_allclose(importance_weights, 1 / jnp.take_along_axis(shares, slots, 1), rtol=1e-5)
    envs, places = np.divmod(np.asarray(slots[:, ::40]) + np.array([[0], [18]]), 9)
    ours = jax.jit(lambda: merge_shards(ring.gather(state.stored, slots[:, ::40])))()
    jax.tree.map(assert_array_equal, ours, buffer.gather(SequenceIds(envs.ravel(), places.ravel())))
