import jax
import jax.numpy as jnp
from hypothesis import given
from hypothesis import strategies as st
from stablenum._tracer.survey import Query, Survey
from stablenum._tracer.walk import Options

from stablenum._jaxpr.nodes import Body
from stablenum._jaxpr.phases import Phases
from tests import programs
from tests.support import assert_close, failure

# No step of a random program uses these primitives.
FAULTS = {"acos": jnp.arccos, "atanh": jnp.arctanh, "rsqrt": lambda x: jax.lax.rsqrt(-x)}


@programs.quick
@given(
    programs.stages,
    st.sampled_from(sorted(FAULTS)),
    programs.wrappers,
    st.integers(0, 15),
    programs.stages,
    programs.inputs,
)
def test_the_tracer_keeps_the_values_and_names_the_planted_fault(before, fault, wrappers, where, after, x):
    def plant(x):  # Every element goes bad, and one is kept.
        return jnp.where(jnp.arange(16).reshape(4, 4) == where, FAULTS[fault](x + 1), x)

    def program(x):
        return programs.run(after, programs.wrapped(plant, wrappers)(programs.run(before, x)))

    def traced(x):
        body = Body(jax.make_jaxpr(program)(x))
        return Survey(body, Phases(body), Options(), [], Query(), {}, census=False).start([x])[0].value

    assert_close(jax.jit(traced)(x), jax.jit(program)(x), 1e-4)
    origin = failure(program, x).report.origin
    assert (origin.primitive, origin.index[-2:]) == (fault, divmod(where, 4))
