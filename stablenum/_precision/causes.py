"""Says why the rounding of one operation matters, from where its error grows on the way to the outputs."""

from __future__ import annotations

import linecache
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stablenum._jaxpr import dataflow, source
from stablenum._jaxpr.dataflow import Place
from stablenum._jaxpr.nodes import Aval, Node, Value
from stablenum._precision.result import RoundingOrigin, percent
from stablenum._precision.search import Culprit, Flips
from stablenum._primitives import Kind
from stablenum._replay.describe import library_line, public_functions
from stablenum._replay.replay import Replay
from stablenum._report import render
from stablenum._report.diagnosis import Action, Cause, Fix, in_words
from stablenum._wide import WideProgram, WideStep, operations
from stablenum._wide.operations import OWN
from stablenum._wide.run import Line, line_of

SAMPLE = 4096  # Elements of a result. They give its error to a few percent.
_FARTHEST, _MOST_FOLLOWED = 6, 24  # In a one-pass variance, the subtraction is 4 operations after the cast.
_LEAST_GAIN = 10  # The difference of two random arrays has up to 5 times their mean relative error.
_SUMS = (
    "add",
    "add_any",
    "sub",
    "reduce_sum",
    "cumsum",
    "scatter-add",
    "reduce_window_sum",
    "psum",
    "psum_invariant",
)
_ANGLES = ("sin", "cos", "tan", "rem")


class Growth(NamedTuple):
    """What becomes of the error when only one operation rounds.

    Attributes:
      own: the mean relative error of that operation's elements.
      vanished: the share of them that became zero.
      amplifier: the later operation in which the error grows most, if it grows much.
      gain: by which factor.
    """

    own: float
    vanished: float
    amplifier: Node | None
    gain: float


class _Distances(dataflow.Forward[int]):
    """Counts the arithmetic operations between one node and each that depends on it."""

    def __init__(self, start: Node) -> None:
        self._start = start
        self.found: dict[Node, int] = {}

    def constant(self, value: Value, aval: Aval) -> int:
        return _FARTHEST + 1

    def join(self, facts: Sequence[int]) -> int:
        return min(facts, default=_FARTHEST + 1)

    def primitive(self, node: Node, facts: list[int]) -> list[int]:
        distance = (
            0 if node is self._start else min(self.join(facts) + operations.can_round(node), _FARTHEST + 1)
        )
        if distance <= _FARTHEST and operations.can_round(node):
            self.found[node] = distance
        return [distance] * len(node.eqn.outvars)


def _followed(wide: WideStep, start: Node) -> dict[Node, int]:
    distances = _Distances(start)
    distances.run(wide.body, [_FARTHEST + 1] * len(wide.body.invars))
    return dict(sorted(distances.found.items(), key=lambda pair: pair[1])[:_MOST_FOLLOWED])


def growths(
    wide: WideStep, inputs: Sequence[Value], nodes: Sequence[Node], most_trips: int
) -> Iterator[Growth]:
    followed = {node: _followed(wide, node) for node in nodes}
    recorded = list(dict.fromkeys(each for found in followed.values() for each in found))
    program = WideProgram(wide, nodes, recorded, SAMPLE, outputs=())
    true = program(inputs).records
    for node, distances in followed.items():
        got = program(inputs, {node: OWN}, most_trips=most_trips).records
        errors = {each: _mean_error(got[each][0], true[each][0]) for each in distances}
        gains = {
            each: errors[each] / max(errors[other] for other in distances if distances[other] < distance)
            for each, distance in distances.items()
            if distance and errors[node] and _can_amplify(each)
        }
        amplifier = max(
            (each for each in gains if gains[each] >= _LEAST_GAIN), key=gains.__getitem__, default=None
        )
        vanished = np.sum((got[node][0] == 0) & (true[node][0] != 0)) / max(
            np.count_nonzero(true[node][0]), 1
        )
        yield Growth(errors[node], float(vanished), amplifier, gains[amplifier] if amplifier else 1)


def _mean_error(got: np.ndarray, true: np.ndarray) -> float:
    """Each element counts alike, since a later division can make a small one matter."""
    counted = np.isfinite(true) & (true != 0)
    return float(np.fmin(abs(got[counted] / true[counted] - 1), 1).mean()) if counted.any() else 0.0


def _can_amplify(node: Node) -> bool:
    return node.op.kind in (Kind.PRODUCT, Kind.MATRIX) or node.name in (
        *_SUMS,
        *_ANGLES,
        "exp",
        "log",
        "pow",
        "integer_pow",
        "log1p",
        "acos",
    )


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


def _rewrite_of_difference(node: Node) -> str:
    terms = _makers(node)
    names, earlier = {term.name for term in terms}, {each.name for term in terms for each in _makers(term)}
    if _has_one(node) and "exp" in names:
        return "Write exp(x) - 1 as jnp.expm1(x)."
    if _has_one(node) and "cos" in names:
        return "Write 1 - cos(x) as 2 * sin(x / 2) ** 2."
    if _has_one(node) and "logistic" in names:
        return "Write 1 - sigmoid(x) as sigmoid(-x), and its logarithm as jax.nn.log_sigmoid(-x)."
    if any(map(_is_square, terms)) and "reduce_sum" in earlier:
        is_flax = any(source.package_of(frame) == "flax" for frame in source.stack(node)[-3:])
        advice = " Flax's norm layers do with use_fast_variance=False." if is_flax else ""
        return f"Compute the variance in two passes, as jnp.var does: subtract the mean, then square.{advice}"
    if "add" in names and "dot_general" in names | earlier:
        return "For distances, subtract the points before you square, or first subtract their mean."
    return ""


def _diagnose(node: Node, growth: Growth) -> tuple[Cause, str, str]:
    """Returns the kind of the cause, its words, and a rewrite if one is known."""
    later = growth.amplifier
    matrix = next((n for n in (node, later) if n and n.op.kind is Kind.MATRIX), None)
    if matrix:
        rewrite = (
            "If it solves least squares, use jnp.linalg.lstsq, which does not square the condition number."
        )
        return (
            Cause.MATRIX,
            "an ill-conditioned matrix",
            rewrite if "dot_general" in {node.name, *(n.name for n in _makers(matrix))} else "",
        )
    if growth.vanished > 0.1 and node.name not in _SUMS:
        return (
            Cause.UNDERFLOW,
            "underflow to zero",
            "Scale the values up first. For gradients, that is a loss scale.",
        )
    if later is None:
        is_sum = node.name in _SUMS or (
            node.name == "convert_element_type" and any(n.name in _SUMS for n in _makers(node))
        )
        if is_sum:
            return Cause.SMALL_TERM, "a small term lost in a large sum", ""
        if node.op.kind is Kind.PRODUCT and growth.own > 0.01:
            return Cause.CANCELLATION, "cancellation", ""
        return Cause.ROUNDING, "too few digits", ""
    if later.name in _ANGLES:
        return Cause.LARGE_ARGUMENT, "a large angle", ""
    if later.name in ("exp", "pow", "integer_pow"):
        return Cause.LARGE_ARGUMENT, "a large exponent", ""
    if later.name == "log":
        is_log1p = node.name in _SUMS and _has_one(node)
        return (
            Cause.SMALL_TERM,
            "a small term lost in a sum near 1",
            "Write log(1 + x) as jnp.log1p(x)." * is_log1p,
        )
    return Cause.CANCELLATION, "cancellation", _rewrite_of_difference(later)


def quote(line: Line) -> str:
    return f"{render.place(*line)}  {linecache.getline(line[0] or '', line[1] or 0).strip()}".rstrip()


def in_words_of(flips: Flips) -> str:
    what = (
        f"{flips.flipped:,} of {flips.total:,} choices of {flips.node.name}"
        if flips.flipped
        else "choices of max pooling"
    )
    return f"Rounding flips {what} at {quote(line_of(flips.node))}"


def describe(
    replay: Replay,
    platform: str,
    culprit: Culprit,
    growth: Growth,
    has_others: bool,
    kept: Mapping[Node, str],
) -> RoundingOrigin:
    node, aval = culprit.node, culprit.node.eqn.outvars[0].aval
    kind, cause, rewrite = _diagnose(node, growth)
    wider, details = f"in float{culprit.bits}", {}
    widen = f"Compute this line {wider}, and keep its result so until it is used."
    if culprit.bits == operations.DOUBLE:
        widen += " That needs jax.enable_x64, and is slow on a TPU."
    if culprit.bits == operations.SINGLE and operations.product_bits(node, platform):
        kind, cause = Cause.DEFAULT_PRODUCT, f"a float32 product at a {platform.upper()}'s default precision"
        wider, widen = 'at precision="highest"', 'Pass precision="highest" to this product.'
    if node in kept:
        widen = f"Keep {kept[node]} in float{culprit.bits}, and cast it where it is read."
    if culprit.flips:
        kind, cause, rewrite = Cause.FLIPPED_CHOICE, "a choice that rounding flips", ""
        details["Choice"] = (
            f"{in_words_of(culprit.flips)}. With the choices of float64, no digits that matter are lost."
        )
    elif growth.amplifier:
        line = line_of(growth.amplifier)
        where = "on this line" if line == culprit.line else f"at {quote(line)}"
        details["Grows"] = f"{render.roughly(growth.gain)} times in {growth.amplifier.name} {where}"
    others = " The other lines named here were wider in both runs." * has_others
    details["Tried"] = (
        f"With this line {wider}, the error falls from {percent(culprit.before)} to {percent(culprit.after)}.{others}"
    )
    frames = source.stack(node)
    depth = source.user_depth(frames)
    library = frames if depth is None else frames[depth + 1 :]
    if inside := library_line(library):
        details["Inside"] = inside
    fixes = (
        Fix(Action.WIDEN, widen),
        *([Fix(Action.REWRITE, f"Or, not tried: {rewrite}")] if rewrite else []),
    )
    file, line_number = culprit.line
    return RoundingOrigin(
        file=file,
        line=line_number,
        source=linecache.getline(file or "", line_number or 0).strip(),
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
        wider_dtype=f"float{culprit.bits}",
    )
