import jax
import pytest

import stablenum as sn


def gradient(f, *args):
    return jax.jit(jax.grad(sn.stabilize(f)))(*args)


def slow_except(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]
