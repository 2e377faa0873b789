"""A fault has the same cause wherever it sits inside a differentiated function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support import failure


@jax.custom_jvp
def own_root(x):
    return jnp.sqrt(x)


own_root.defjvps(lambda dx, root, x: dx / (2 * root))

FAULTS = {
    "derivative of sqrt at 0": jnp.linalg.norm,
    "derivative of a power at 0": lambda x: (x**0.5).sum(),
    "derivative of arccos at 1 or -1": lambda x: jnp.arccos(x + 1).sum(),
    "division by zero in your derivative rule": lambda x: own_root(x).sum(),
}
PLACES = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "a branch": lambda f: lambda x: lax.cond(x[0] < 1, f, jnp.sum, x),
    "a scan": lambda f: lambda x: lax.map(f, x[None]).sum(),
    "what a scan hoists": lambda f: lambda x: lax.scan(lambda c, _: (c + f(x), None), 0.0, length=2)[0],
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("cause", FAULTS)
def test_cause_and_phase(cause, place):
    if "your" in cause and place == "a scan" and jax.__version_info__ < (0, 12):
        pytest.skip("an older JAX leaves no sign of a custom rule in a differentiated scan")
    origin = failure(jax.value_and_grad(PLACES[place](FAULTS[cause])), np.zeros(2, np.float32)).report.origin
    assert (origin.cause, origin.phase) == (cause, "backward")


@pytest.mark.parametrize("name", ["svd", "eigh"])
def test_the_tangent_of_a_factorization_is_backward(name):
    matrix = np.eye(2, dtype=np.float32)
    origin = failure(lambda x: jax.jvp(getattr(jnp.linalg, name), (x,), (x + 1,)), matrix).report.origin
    assert origin.phase == "backward" and origin.cause.startswith(f"derivative of {name} at repeated")
