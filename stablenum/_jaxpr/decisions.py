"""Decisions: orderings and casts to an integer, which silently turn a NaN into an ordinary result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from stablenum import _compat
from stablenum._finite import widen
from stablenum._jaxpr import dataflow, source
from stablenum._jaxpr.dataflow import Place
from stablenum._jaxpr.nodes import Equation, Node, Value
from stablenum._jaxpr.sites import Site, holds_floats
from stablenum._primitives import Kind

T = TypeVar("T")


def is_decision(node: Node) -> bool:
    casts = node.name == "convert_element_type" and jnp.issubdtype(
        node.eqn.outvars[0].aval.dtype, jnp.integer
    )
    if not (node.op.orders or casts) or not compared(node, node.eqn.invars):
        return False
    return not _expects_nan(node)


def compared(node: Node, operands: Sequence[T]) -> list[T]:
    """Picks the float operands that a decision goes by. A sort only carries its others along."""
    keys = node.eqn.invars[: node.eqn.params.get("num_keys")]
    return [x for x, atom in zip(operands, keys, strict=False) if holds_floats(atom.aval) and atom.aval.size]


def arbitrary(eqn: Equation, operands: Sequence[Value]) -> list[jax.Array]:
    """Takes the compared operands, and returns them with 0 for each element that decides nothing arbitrarily.

    What is left is each NaN, and each infinity that wins or ties. One that merely loses, as the logarithm of
    a zero probability does in an `argmax`, is in its right place.
    """
    name, wide = eqn.primitive.name, [widen(x) for x in operands]

    def wins_or_ties(x: jax.Array) -> jax.Array:
        if name == "convert_element_type":
            return jnp.array(True)
        if name in ("argmax", "argmin"):
            extreme = jnp.max if name == "argmax" else jnp.min
            return x == extreme(x, eqn.params["axes"], keepdims=True)
        if name in ("sort", "top_k", "approx_top_k") and not jnp.iscomplexobj(x):
            return x == (jnp.inf if eqn.params.get("is_max_k", True) else -jnp.inf)
        return wide[0] == wide[-1] if jnp.shape(wide[0]) == jnp.shape(wide[-1]) == jnp.shape(x) else x != x

    return [jnp.where(jnp.isnan(x) | (jnp.isinf(x) & wins_or_ties(x)), x, 0) for x in wide]


def is_misled_by(node: Node, site: Site) -> bool:
    """Tells whether an infinity from `site` makes the decision wrong, if it wins or ties there.

    One that the user wrote or passed does not. Logarithms of 0 that tie stand for zeros that tie.
    """
    is_exact = site.node is not None and site.node.name in ("log", "log1p", "log2")
    picks_one = node.name in ("argmax", "argmin", "convert_element_type")
    return site.kind == "operation" and (picks_one or not is_exact)


def unseen(nodes: Iterable[Node], checked: Iterable[Place]) -> list[Node]:
    """Returns the decisions among `nodes` that may meet a NaN which none of the `checked` floats would show.

    A ReLU compares values that go on to the loss, so it is not among them. An `argmax` that samples is.
    """
    found = [node for node in nodes if is_decision(node) and not _is_a_solvers_test(node)]
    clean = {place.key for place in dataflow.backward(checked, _float_sources)} if found else set()

    def may_hide_a_nan(node: Node) -> bool:
        starts, way = compared(node, dataflow.operands(node)), []
        for place in dataflow.backward(starts, lambda at: () if at.key in clean else _float_sources(at)):
            if place.key not in clean and _may_bring_a_nan(place):
                return True
            way.append(place.key)
        clean.update(way)
        return False

    return list(filter(may_hide_a_nan, found))


def _float_sources(place: Place) -> list[Place]:
    node = place.producer
    before = dataflow.operands(node) if node and not node.bodies else dataflow.passed_from(place)
    return [source for source in before if holds_floats(source.atom.aval)]


def _may_bring_a_nan(place: Place) -> bool:
    """Sums and products of finite numbers do not count, nor does what `jax.random` makes of its bits."""
    if place.is_constant:
        return bool(place.atom.aval.shape) or _is_nan(place.constant)
    if (node := place.producer) is None:
        return place.argument is not None
    op, last = node.op, dataflow.operands(node)[-1:]
    if node.bodies or op.tame or op.exact or (node.name == "div" and last[0].is_constant):
        return False
    if node.name == "sqrt" and _is_a_sum_of_squares(last[0]):  # As the norm by which Optax clips.
        return False
    is_risky = op.domain or op.kind in (Kind.OPAQUE, Kind.MATRIX, Kind.EFFECT) or op.flow == "gather"
    is_risky = is_risky and not (node.name == "integer_pow" and node.eqn.params["y"] >= 0)
    modules = (source.module_of(frame.file) or "" for frame in source.stack(node))
    return bool(is_risky and last) and not any(map(_compat.is_random_module, modules))


def _is_a_sum_of_squares(start: Place) -> bool:
    def passes_on(node: Node | None) -> bool:
        sums = node is not None and node.name in ("add", "reduce_sum", "convert_element_type", "real")
        return node is None or sums or bool(node.bodies) or node.op.kind in (Kind.MOVE, Kind.IDENTITY)

    def is_fine(place: Place) -> bool:
        node = place.producer
        if node is None:
            is_constant = place.is_constant and isinstance(place.atom, core.Literal)
            return bool(np.all(place.constant >= 0)) if is_constant else bool(dataflow.passed_from(place))
        is_square = node.name == "mul" and node.eqn.invars[0] is node.eqn.invars[1]
        is_even = node.name == "integer_pow" and node.eqn.params["y"] == 2
        return passes_on(node) or is_square or is_even or node.name in ("square", "abs")

    way = dataflow.backward([start], lambda place: _float_sources(place) if passes_on(place.producer) else ())
    return all(map(is_fine, way))


def _is_nan(value: Value) -> bool:
    return isinstance(value, jax.core.Tracer) or bool(value != value)


def _is_a_solvers_test(node: Node) -> bool:
    """A library's line search or step-size control tries a step, and compares to reject one that gave NaN."""
    if node.op.flow != "elementwise" or not any(loop.name == "while" for loop in node.loops()):
        return False
    packages = (source.package_of(frame) for frame in reversed(source.stack(node)))
    return next((package for package in packages if package != "jax"), None) is not None


def _expects_nan(node: Node) -> bool:
    """Our own functions are written for a NaN operand, and so are a few of JAX's."""
    for frame in (frame for level in node.lineage() for frame in source.own_frames(level)):
        package, _, module = (source.module_of(frame.file) or "").partition(".")
        if package == "jax" and _compat.ignores_nan(frame.function):
            return True
        if package not in ("jax", "python"):
            return package == "stablenum" and not module.startswith("_step")  # That one only calls the step.
    return False
