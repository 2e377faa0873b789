"""All that differs between the supported JAX versions, found by feature and not by number."""

from __future__ import annotations

from typing import Any

import jax
from jax.extend import core


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """Returns a jaxpr and its constants. On JAX 0.10 only a `ClosedJaxpr` has any."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def scan_arity(eqn: core.JaxprEqn) -> tuple[int, int]:
    """Returns how many operands of a `scan` are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return len(list(consts)), len(list(carry))


def plain_jaxpr(traced: jax.stages.Traced) -> Any:
    """Returns the jaxpr with the high-level primitives of JAX 0.12 (`ldexp`, `custom_root`) expanded."""
    return traced.lojax.jaxpr if traced.jaxpr.is_high else traced.jaxpr


def pruned_equation(arguments: tuple[Any, ...]) -> core.JaxprEqn:
    """Finds the equation among the arguments of a dead-code rule, of which JAX 0.12 has one more."""
    return next(x for x in arguments if isinstance(x, core.JaxprEqn))
