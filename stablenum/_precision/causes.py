"""Says why the rounding of one operation matters, and what to write instead."""

from __future__ import annotations

import linecache
from collections.abc import Iterator, Sequence

import jax.numpy as jnp

from stablenum._jaxpr import dataflow, source
from stablenum._jaxpr.dataflow import Place
from stablenum._jaxpr.nodes import Node
from stablenum._precision.growth import Growth
from stablenum._precision.result import RoundingOrigin, percent
from stablenum._precision.search import Culprit, Flips
from stablenum._primitives import SUMS, Kind
from stablenum._replay.describe import library_line, public_functions
from stablenum._replay.replay import Replay
from stablenum._report import render
from stablenum._report.diagnosis import Action, Cause, Fix, in_words
from stablenum._wide import constants, operations
from stablenum._wide.run import Line, line_of

_SMALL_TERM = Cause.SMALL_TERM, "a small term lost in a large sum"
_LEAST_SQUARES = "If this is least squares, use jnp.linalg.lstsq, which does not square the condition number."


def _is_sum(node: Node) -> bool:
    is_reduction = node.op.kind is Kind.REDUCTION and not node.op.underflows
    return is_reduction or node.name in SUMS


def makers(places: Sequence[Place], with_casts: bool = False) -> list[Node]:
    """Returns the arithmetic that made these values, behind any moves and casts."""

    def only_moves(node: Node) -> bool:
        return node.op.kind in (Kind.MOVE, Kind.IDENTITY) or node.name == "convert_element_type"

    def before(place: Place) -> list[Place]:
        if (maker := place.producer) is None or maker.bodies:
            return dataflow.passed_from(place)
        return dataflow.operands(maker) if only_moves(maker) else []

    found = (place.producer for place in dataflow.backward(places, before))
    return [node for node in found if node and not node.bodies and (with_casts or not only_moves(node))]


def _makers(node: Node) -> list[Node]:
    return makers(dataflow.operands(node))


def _has_one(node: Node) -> bool:
    return any(
        p.is_constant and not p.atom.aval.ndim and abs(p.constant) == 1 for p in dataflow.operands(node)
    )


def _is_square(node: Node) -> bool:
    is_product = node.name == "mul" and node.eqn.invars[0] is node.eqn.invars[1]
    return is_product or node.name == "square" or (node.name == "integer_pow" and node.eqn.params["y"] == 2)


def _is_one_pass_variance(node: Node) -> bool:
    terms = _makers(node)
    return any(map(_is_square, terms)) and any(
        e.name == "reduce_sum" for term in terms for e in _makers(term)
    )


def _variance_beside(replay: Replay, node: Node) -> Node | None:
    """Several operations of a norm layer can lose every digit, so the named one may not be its variance."""
    differences = (n for n in replay.body.walk() if n.name == "sub" and line_of(n) == line_of(node))
    return next(
        (n for n in differences if replay.scope(n) == replay.scope(node) and _is_one_pass_variance(n)), None
    )


def _rewrite_of_difference(node: Node) -> str:
    terms = _makers(node)
    names, earlier = {term.name for term in terms}, {each.name for term in terms for each in _makers(term)}
    if _has_one(node) and "exp" in names:
        return "Write exp(x) - 1 as jnp.expm1(x)."
    if _has_one(node) and "cos" in names:
        return "Write 1 - cos(x) as 2 * sin(x / 2) ** 2."
    if _has_one(node) and "logistic" in names:
        return "Write 1 - sigmoid(x) as sigmoid(-x), and its logarithm as jax.nn.log_sigmoid(-x)."
    if _is_one_pass_variance(node):
        outside_jax = [name for name in map(source.package_of, source.stack(node)) if name != "jax"]
        is_flax = outside_jax[-1:] == ["flax"]
        advice = " Flax's norm layers do with use_fast_variance=False." if is_flax else ""
        return f"Compute the variance in two passes, as jnp.var does: subtract the mean, then square.{advice}"
    if "add" in names and "dot_general" in names | earlier:
        return "For distances, subtract the points before you square, or first subtract their mean."
    return ""


def _diagnose(node: Node, growth: Growth) -> tuple[Cause, str, str]:
    """Returns the kind of the cause, its words, and a rewrite if one is known."""
    later, sources = growth.amplifier, [node, *(_makers(node) if node.name == "convert_element_type" else ())]
    if matrix := next((each for each in (node, later) if each and each.op.kind is Kind.MATRIX), None):
        is_normal = any(each.op.kind is Kind.PRODUCT for each in (node, *_makers(matrix)))
        return Cause.MATRIX, "an ill-conditioned matrix", _LEAST_SQUARES * is_normal
    if growth.vanished > 0.1 and not _is_sum(node):
        return Cause.UNDERFLOW, "underflow to zero", "Scale the values up first, as a loss scale does."
    if later and (_is_sum(later) or later.op.kind is Kind.PRODUCT):
        return Cause.CANCELLATION, "cancellation", _rewrite_of_difference(later)
    if later and (later.name in ("sin", "cos", "tan", "rem") or jnp.iscomplexobj(later.eqn.invars[0].aval)):
        return Cause.LARGE_ARGUMENT, "a large angle", ""
    if later and later.name in ("exp", "exp2", "pow", "integer_pow"):
        return Cause.LARGE_ARGUMENT, "a large exponent", ""
    if any(map(_is_sum, sources)):
        is_log1p = later is not None and later.name == "log" and _has_one(node)
        return *_SMALL_TERM, "Write log(1 + x) as jnp.log1p(x)." * is_log1p
    if node.op.kind is Kind.PRODUCT and growth.own > 0.01:  # Rounding its result alone gives 0.2% at most.
        return Cause.CANCELLATION, "cancellation", ""
    return Cause.ROUNDING, "too few digits", ""


def _quote(line: Line) -> str:
    return f"{render.place(*line)}  {linecache.getline(line[0] or '', line[1] or 0).strip()}".rstrip()


def flips_in_words(flips: Flips) -> str:
    counted = f"{flips.flipped:,} of {flips.total:,} choices of {flips.node.name}"
    what = counted if flips.flipped else "choices of max pooling"
    return f"Rounding flips {what} at {_quote(line_of(flips.node))}"


def _details(replay: Replay, culprit: Culprit, growth: Growth) -> Iterator[tuple[str, str]]:
    node = culprit.node
    if culprit.flips:
        yield "Choice", flips_in_words(culprit.flips)
        yield "Digits", "With each choice made as in float64, the error is within the tolerance."
    elif growth.amplifier:
        line = line_of(growth.amplifier)
        where = "on this line" if line == culprit.line else f"at {_quote(line)}"
        yield "Grows", f"{render.roughly(growth.gain)} times in {growth.amplifier.name} {where}"
    for position, number in constants.as_written(node).items():
        yield "Constant", f"{number} is {float(node.eqn.invars[position].val):.6g} in this dtype"
    if replay.phases.is_in_users_rule(node):
        yield "Rule", "It is in a derivative rule of yours. JAX gives a custom_vjp rule the line of its call."


def describe(
    replay: Replay, platform: str, culprit: Culprit, growth: Growth, has_others: bool, state: Sequence[str]
) -> RoundingOrigin:
    """`state` has the paths of the inputs that are too narrow for the updates of this line."""
    node, aval, dtype = culprit.node, culprit.node.eqn.outvars[0].aval, f"float{culprit.bits}"
    (kind, cause, rewrite), wider = _diagnose(node, growth), f"in {dtype}"
    may_cancel = not (rewrite or state) and kind in (Cause.CANCELLATION, Cause.SMALL_TERM)
    if may_cancel and (variance := _variance_beside(replay, node)):
        kind, cause, rewrite = Cause.CANCELLATION, "cancellation", _rewrite_of_difference(variance)
    widen = (
        f"Keep {render.some_paths(state, 2)} in {dtype}."
        if state
        else f"Compute this line in {dtype}, and do not cast its result back."
    )
    if culprit.bits == operations.DOUBLE:
        widen += " That needs jax.enable_x64."
    elif operations.product_bits(node, platform):
        kind, cause = Cause.DEFAULT_PRODUCT, f"a float32 product at a {platform.upper()}'s default precision"
        wider, widen = 'at precision="highest"', 'Pass precision="highest" to this product.'
    if culprit.flips:
        kind, cause, rewrite = Cause.FLIPPED_CHOICE, "a choice that rounding flips", ""
    fixes = (Fix(Action.WIDEN, widen), Fix(Action.REWRITE, f"Or, not tried: {rewrite}"))[
        : 2 if rewrite else 1
    ]

    frames = source.stack(node)
    library = frames if (depth := source.user_depth(frames)) is None else frames[depth + 1 :]
    details = dict(_details(replay, culprit, growth))
    if inside := library_line(library):
        details["Inside"] = inside
    tried = (
        f"With this line {wider}, the error falls from {percent(culprit.before)} to {percent(culprit.after)}."
    )
    details["Tried"] = tried + " The other lines named here were wider in both runs." * has_others
    file, line = culprit.line
    return RoundingOrigin(
        file=file,
        line=line,
        source=linecache.getline(file or "", line or 0).strip(),
        stack=tuple(frames),
        via=public_functions(library),
        scope=replay.scope(node),
        phase="backward" if replay.phases.is_backward(node) else "forward",
        primitive=node.name,
        dtype=aval.dtype.name,
        shape=tuple(aval.shape),
        count=0,
        cause=cause,
        details=details,
        hint=in_words(fixes),
        kind=kind,
        fixes=fixes,
        error=culprit.before,
        wider_error=culprit.after,
        wider_dtype=dtype,
    )
