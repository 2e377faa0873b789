"""Take the plain formula's result where it is known to be right.

Careful formulas pass over the data more often, and XLA:CPU gives each pass a kernel of its own. So a CPU runs
them only when some result needs it. An accelerator always does, as a branch would make it wait for the host.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir

Result = TypeVar("Result")

# The identity on a boolean, and under `vmap` its conjunction: a mapped predicate would run both branches.
_all_lanes_p = core.Primitive("stablenum_all_lanes")
_all_lanes_p.def_impl(lambda flag: flag)
_all_lanes_p.def_abstract_eval(lambda flag: flag)
mlir.register_lowering(_all_lanes_p, lambda ctx, flag: [flag])
batching.primitive_batchers[_all_lanes_p] = lambda flags, dims: (_all_lanes_p.bind(flags[0].all()), None)


def on_cpu() -> jax.Array:
    """Return a constant that is known once the platform is, so that XLA drops the unused formula."""
    return lax.platform_dependent(cpu=lambda: jnp.array(True), default=lambda: jnp.array(False))


def plain_or_careful(trusted: jax.Array, plain: Result, careful: Callable[[], Result]) -> Result:
    """Return the arrays of `plain` where `trusted` holds, and those of `careful()` elsewhere."""
    return either(trusted, lambda: plain, careful)


def either(trusted: jax.Array, plain: Callable[[], Result], careful: Callable[[], Result]) -> Result:
    """As `plain_or_careful`, with the plain formula inside the branch, where its derivative then is too."""
    trusted = trusted & on_cpu()
    choose = functools.partial(jax.tree.map, functools.partial(jnp.where, trusted))

    def plain_alone() -> Result:
        result = plain()
        return choose(result, result)  # This gives both branches one sharding and one set of varying axes.

    return lax.cond(_all_lanes_p.bind(trusted.all()), plain_alone, lambda: choose(plain(), careful()))


def is_whole(total: jax.Array) -> jax.Array:
    """Tell whether a sum has neither overflowed nor lost anything that matters to underflow."""
    size = abs(total)
    return (size >= 2.0 ** (jnp.finfo(total.dtype).minexp * 9 // 16)) & (size < jnp.inf)
