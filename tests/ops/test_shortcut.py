"""The choice between a plain formula and a careful one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stablenum._ops.shortcut import plain_or_careful
from tests.ops.platforms import without_flushing


def negate_the_negative(x):
    return plain_or_careful(x > 0, x, lambda: -x)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU takes the shortcut")
def test_under_vmap_the_careful_formula_runs_only_if_a_lane_needs_it():
    runs = []

    def absolute(x):
        def careful():
            jax.debug.callback(lambda: runs.append(1))
            return -x

        return plain_or_careful(x > 0, x, careful)

    mapped = jax.jit(jax.vmap(jax.vmap(absolute)))
    for x, count in (([[1.0, 2.0]], 0), ([[1.0, -2.0]], 1)):
        assert mapped(jnp.array(x)).tolist() == [[1, 2]]
        jax.effects_barrier()
        assert len(runs) == count


def test_an_accelerator_always_takes_the_careful_formula():
    (got,) = without_flushing(negate_the_negative, [(np.float32([1, 2]),)])
    assert got.tolist() == [-1, -2]
