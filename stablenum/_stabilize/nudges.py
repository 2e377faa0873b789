"""Where each primitive is singular, and how to step off that point and into its domain."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from stablenum._jaxpr.nodes import Node
from stablenum._tree import is_inexact


class Edge(NamedTuple):
    """A singular value of one operand, and the side of it on which the domain lies."""

    operand: int
    point: float
    side: float = 1


_UNIT_INTERVAL = Edge(0, 1, -1), Edge(0, -1)
_EDGES = {
    **dict.fromkeys(("sqrt", "rsqrt", "cbrt", "pow", "integer_pow", "log", "log2"), (Edge(0, 0),)),
    **dict.fromkeys(("asin", "acos", "atanh", "erf_inv"), _UNIT_INTERVAL),
    **dict.fromkeys(("lgamma", "digamma"), (Edge(0, 0),)),
    **dict.fromkeys(("div", "polygamma"), (Edge(1, 0),)),
    **dict.fromkeys(("igamma", "igammac", "igamma_grad_a"), (Edge(0, 0), Edge(1, 0))),
    "log1p": (Edge(0, -1),),
    "acosh": (Edge(0, 1),),
    "regularized_incomplete_beta": (Edge(2, 0), Edge(2, 1, -1)),
}
# The result that holds the eigenvalues or the singular values.
_SPECTRA = {"eigh": 1, "eig": 0, "svd": 0}


def edges(node: Node) -> tuple[Edge, ...]:
    found = _EDGES.get(node.name, ())
    if node.name == "integer_pow" and node.eqn.params["y"] >= 0:
        return ()
    return tuple(edge for edge in found if is_inexact(node.eqn.invars[edge.operand].aval))


def spectrum(node: Node) -> int | None:
    """Returns the position of a result whose repeated elements make the derivative singular."""
    return _SPECTRA.get(node.name) if len(node.eqn.outvars) > 1 else None


def off_edge(x: jax.Array, edge: Edge, h: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `x` with the step `h` taken, and where it is singular. A root of it then moves by `h`."""
    singular = x == edge.point
    return _moved(x, singular, edge.side * (h * h).astype(x.dtype), h), singular


def into_domain(x: jax.Array, node: Node, h: jax.Array) -> jax.Array:
    """Gives a logarithm a positive operand. A power's slope in its exponent takes that of the base."""
    if node.name not in ("log", "log1p") or jnp.iscomplexobj(x):
        return x
    return jnp.where((h > 0) & (x < edges(node)[0].point), 1, x)


def spread(values: jax.Array, name: str, h: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Pulls repeated values apart. With the same vectors, they are the factors of a matrix nearby."""
    size = abs(values).max(-1, keepdims=True, initial=0)
    close = (
        abs(values[..., :, None] - values[..., None, :]) <= 4 * jnp.finfo(size.dtype).eps * size[..., None]
    )
    singular = close.sum(-1) > 1
    if name == "svd":  # These fall, and each is next to its own negative.
        rank, singular = jnp.triu(close).sum(-1), singular | (values == 0)
    else:
        rank = jnp.tril(close).sum(-1)
    # A second derivative divides by the gap twice, so few gaps are free of rounding. The root takes more.
    step = rank.astype(size.dtype) * jnp.where(size > 0, size, 1) * jnp.sqrt(h).astype(size.dtype) / 16
    return _moved(values, singular, step.astype(values.dtype), h), singular


def _moved(x: jax.Array, singular: jax.Array, step: jax.Array, h: jax.Array) -> jax.Array:
    # A step that rounding swallows would pass for a limit that has been reached.
    moved = jnp.where(abs(step) < abs(x) * jnp.finfo(x.dtype).eps, jnp.nan, x + step)
    return jnp.where(singular & (h > 0), moved, x)
