"""Arrays that cross to a device in one piece arrive as they would one by one."""

import jax
import numpy as np
import pytest

from oribi.runtime.devices import PackedArrays

DTYPES = [bool, np.uint8, np.int8, np.int16, np.int32, np.int64, np.float16, np.float32, np.float64]


@pytest.mark.parametrize("seed", range(4))
def test_packed_arrays_arrive_as_device_put_would_send_them(seed):
    random = np.random.default_rng(seed)

    def array(dtype):
        shape = random.integers(0 if seed else 1, 4, size=random.integers(4))
        values = 100 * random.random((*shape, 2)) * random.integers(2, size=(*shape, 2))
        return values.astype(dtype)[..., 0].T  # Most are not contiguous, and odd sizes leave the next unaligned.

    tree = {"arrays": [array(DTYPES[i]) for i in random.permutation(len(DTYPES))], "absent": None, "row": np.int64(7)}
    packed = PackedArrays.of(tree)
    assert len(jax.tree.leaves(packed)) == 1
    arrived = jax.jit(PackedArrays.unpack)(packed)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), arrived, jax.device_put(tree))
