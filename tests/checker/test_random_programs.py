import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import programs
from tests.support import failure

# No step of a random program uses these primitives.
FAULTS = {"acos": jnp.arccos, "atanh": jnp.arctanh, "rsqrt": lambda x: jax.lax.rsqrt(-x)}


@pytest.mark.slow
@programs.quick
@given(
    programs.stages,
    st.sampled_from(sorted(FAULTS)),
    programs.wrappers,
    st.integers(0, 15),
    programs.stages,
    programs.inputs,
)
def test_the_replay_names_the_planted_fault(before, fault, wrappers, where, after, x):
    def plant(x):  # Every element goes bad, and one is kept.
        return jnp.where(jnp.arange(16).reshape(4, 4) == where, FAULTS[fault](x + 1), x)

    def program(x):
        return programs.run(after, programs.wrapped(plant, wrappers)(programs.run(before, x)))

    report = failure(program, x).report
    assert (report.origin.primitive, report.origin.index[-2:], report.notes) == (fault, divmod(where, 4), ())
