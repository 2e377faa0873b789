"""What stablenum knows about each primitive: one row for each, from which the lists are derived.

Rows go by name, because JAX does not export every primitive and some exist in one version only.
"""

from __future__ import annotations

import dataclasses
import enum
import math
import sys
from collections.abc import Callable
from typing import NamedTuple


class Kind(enum.Enum):
    IDENTITY = "returns its operands"
    MOVE = "only rearranges elements"
    CHOICE = "yields one of its operands' elements, by their values"
    ELEMENTWISE = "computes each element from those at the same position"
    REDUCTION = "combines many elements of an operand into each result"
    PRODUCT = "sums products of the elements of two operands"
    MATRIX = "factorizes or solves"
    LOGIC = "makes booleans or integers"
    CALL = "passes its operands to one inner jaxpr"
    CONTROL = "a loop, a branch or a map over shards"
    EFFECT = "has a side effect that a replay must not repeat"
    OPAQUE = "any result element may depend on any operand element"


class Edge(NamedTuple):
    """A value of one operand at which a primitive has no finite slope.

    Attributes:
      side: 1 if the domain lies above the point, and -1 if it lies below.
      is_end: whether there are no values on the other side. A divisor has them.
    """

    operand: int
    point: float
    side: float = 1
    is_end: bool = True


@dataclasses.dataclass(frozen=True)
class Domain:
    """Where a function of one real operand has a value and a slope.

    Attributes:
      name: what users call the function.
      low, high: the ends of the operands for which it has a value.
      singular: in words, where it has no finite slope.
      safe: the name of the safe function that stands in for it.
    """

    name: str
    singular: str
    low: float = -math.inf
    high: float = math.inf
    safe: str | None = None


@dataclasses.dataclass(frozen=True)
class Op:
    """One row.

    Attributes:
      flow: the rule in `_replay/flow.py` that says which operand elements each result depends on.
      extremum: 1 for a maximum and -1 for a minimum, whose losers are not passed on.
      data: the operands whose elements it moves or combines, if the others only say which.
      body: for a call, the parameter that holds its jaxpr.
      own_rule: whether a call has a derivative rule of its own, so that its body is never differentiated.
      tame: whether it is never the first to leave the finite numbers.
      exact: whether, given room in the result's dtype, each element stays finite, infinite or NaN.
      copies: whether an infinite result is an operand's, perhaps with another sign or dtype.
      sums: whether it is linear in each float operand, so that scaling them shows the size of an overflow.
      grows: whether finite operands can make it overflow by an amount that is not known.
      log2_size: log2 of the magnitude of its true result, from its operands and its parameters.
      underflows: whether nonzero operands can make a zero that should not be one.
      keeps_zero: whether a zero result can come from a zero operand.
      drops_nan: whether some operands give a number although another is NaN, as in `1 ** nan`.
      orders: whether it ranks its operands, which a NaN among them makes arbitrary.
      pole: whether its value is infinite wherever its slope is.
      also_singular: its singular points other than the ends of `domain`.
    """

    kind: Kind
    flow: str = ""
    extremum: int = 0
    data: range | None = None
    body: str = ""
    own_rule: bool = False
    tame: bool = False
    exact: bool = False
    copies: bool = False
    sums: bool = False
    grows: bool = False
    log2_size: Callable[..., float] | None = None
    underflows: bool = False
    keeps_zero: bool = False
    drops_nan: bool = False
    orders: bool = False
    pole: bool = False
    domain: Domain | None = None
    also_singular: tuple[Edge, ...] = ()

    @property
    def edges(self) -> tuple[Edge, ...]:
        """All of its singular points."""
        ends = (Edge(0, self.domain.high, -1), Edge(0, self.domain.low)) if self.domain else ()
        return (*(edge for edge in ends if math.isfinite(edge.point)), *self.also_singular)


def _kind(kind: Kind, **shared: object) -> Callable[..., Op]:
    return lambda **own: Op(kind, **{**shared, **own})  # type: ignore[arg-type]


_identity = _kind(Kind.IDENTITY, tame=True, copies=True, keeps_zero=True)
_move = _kind(Kind.MOVE, flow="move", tame=True, copies=True, keeps_zero=True)
_choice = _kind(Kind.CHOICE, tame=True, copies=True, keeps_zero=True)
_each = _kind(Kind.ELEMENTWISE, flow="elementwise")
_sum = _kind(Kind.REDUCTION, grows=True, keeps_zero=True)
_product = _kind(Kind.PRODUCT, sums=True, grows=True, keeps_zero=True)
_matrix = _kind(Kind.MATRIX, flow="matrix")
_AROUND_INDICES = range(0, 3, 2)
_FIRST_IS_ZERO, _SECOND_IS_ZERO = (Edge(0, 0, is_end=False),), (Edge(1, 0, is_end=False),)


def _log2(x: complex) -> float:
    return math.log2(abs(x))


def _size_of_sum(x: complex, y: complex, **_: object) -> float:
    return 1 + math.log2(abs(x) / 2 + abs(y) / 2)


def _size_of_operand(x: complex, **_: object) -> float:
    return _log2(x)


def _size_of_square(x: complex, **_: object) -> float:
    return 2 * _log2(x)


def _size_of_exp(x: complex, **_: object) -> float:
    return x.real / math.log(2)


def _unit(name: str, safe: str | None) -> Domain:
    return Domain(name, "at 1 or -1", -1, 1, safe)


# Primitives that share a row stand together. `Node.op` picks "scatter-apply" and "bitcast-each" by their use.
_ROWS: dict[str, Op] = {
    """copy name stop_gradient pvary preduced optimization_barrier layout_constraint relayout stage device_put
    sharding_constraint reshard with_memory_space_constraint xla_metadata_value reduced_vary_cast
    reduced_vary_cast_p vary_unreduced_cast vary_unreduced_cast_p""": _identity(),
    "stablenum_mark stablenum_all_lanes": _identity(),
    "nonbatchable nondifferentiable nondifferentiable_backward": _identity(),  # Equinox's.
    "broadcast_in_dim concatenate pad reshape rev slice split squeeze stack tile transpose unstack": _move(),
    "all_gather all_gather_invariant all_gather_reduced all_to_all pbroadcast ppermute": _move(),
    "dynamic_slice": _move(data=range(1)),
    "dynamic_update_slice ragged_all_to_all": _move(data=range(2)),
    "select_n": _move(data=range(1, sys.maxsize)),
    "scatter": _move(data=_AROUND_INDICES),
    "maybe_set select_if_vmap": _move(data=range(1, 3)),  # Equinox's.
    "gather": _move(flow="gather", tame=False, data=range(1)),  # An index out of range gives NaN.
    "clamp": _choice(flow="clamp"),
    "sort": _choice(flow="sort", orders=True),
    "top_k approx_top_k": _choice(flow="top_k", orders=True),
    "max": _choice(flow="elementwise", extremum=1),
    "min": _choice(flow="elementwise", extremum=-1),
    "reduce_max": _choice(flow="reduce", extremum=1),
    "reduce_min": _choice(flow="reduce", extremum=-1),
    "cummax": _choice(flow="cumulative", extremum=1),
    "cummin": _choice(flow="cumulative", extremum=-1),
    "reduce_window_max": _choice(flow="window", extremum=1),
    "reduce_window_min": _choice(flow="window", extremum=-1),
    "scatter-max": _choice(flow="scatter", extremum=1, data=_AROUND_INDICES),
    "scatter-min": _choice(flow="scatter", extremum=-1, data=_AROUND_INDICES),
    "pmax": _choice(flow="collective", extremum=1),
    "pmin": _choice(flow="collective", extremum=-1),
    "neg": _each(tame=True, exact=True, keeps_zero=True),
    "conj": _each(tame=True, exact=True, copies=True),
    "real imag complex": _each(tame=True, copies=True),
    "floor ceil round": _each(tame=True, exact=True),
    "sign": _each(tame=True, keeps_zero=True),
    "tanh erf atan asinh": _each(tame=True, keeps_zero=True),
    "bessel_i0e bessel_i1e": _each(tame=True),
    "logistic erfc": _each(tame=True, underflows=True),
    "abs": _each(exact=True, copies=True, keeps_zero=True, log2_size=_size_of_operand),
    "convert_element_type": _each(
        exact=True, copies=True, underflows=True, keeps_zero=True, log2_size=_size_of_operand
    ),
    "reduce_precision": _each(copies=True, underflows=True, keeps_zero=True, log2_size=_size_of_operand),
    "add add_any sub": _each(keeps_zero=True, log2_size=_size_of_sum),
    "mul": _each(underflows=True, keeps_zero=True, log2_size=lambda x, y, **_: _log2(x) + _log2(y)),
    "square": _each(underflows=True, keeps_zero=True, log2_size=_size_of_square),
    "one_minus_square": _each(log2_size=_size_of_square),
    "exp": _each(underflows=True, log2_size=_size_of_exp),
    "expm1": _each(log2_size=_size_of_exp),
    "exp2": _each(underflows=True, log2_size=lambda x, **_: x.real),
    "exp2m1": _each(log2_size=lambda x, **_: x.real),
    "sinh cosh": _each(log2_size=lambda x, **_: abs(x.real) / math.log(2) - 1),
    "div": _each(
        underflows=True,
        keeps_zero=True,
        pole=True,
        log2_size=lambda x, y, **_: _log2(x) - _log2(y),
        domain=Domain("a quotient", "at a divisor at or near 0", safe="safe_divide"),
        also_singular=_SECOND_IS_ZERO,
    ),
    "pow": _each(
        drops_nan=True,
        underflows=True,
        keeps_zero=True,
        log2_size=lambda x, p, **_: p.real * _log2(x),
        domain=Domain("a power", "at 0", low=0, safe="safe_power"),
    ),
    "integer_pow": _each(
        drops_nan=True,
        underflows=True,
        keeps_zero=True,
        pole=True,
        log2_size=lambda x, *, y: y * _log2(x),
        domain=Domain("a negative power", "at or near 0", safe="safe_power"),
        also_singular=_FIRST_IS_ZERO,
    ),
    "sqrt": _each(keeps_zero=True, domain=Domain("sqrt", "at 0", low=0, safe="safe_sqrt")),
    "rsqrt": _each(pole=True, domain=Domain("rsqrt", "at or near 0", low=0, safe="safe_rsqrt")),
    "cbrt": _each(tame=True, keeps_zero=True, domain=Domain("cbrt", "at 0"), also_singular=_FIRST_IS_ZERO),
    "log": _each(pole=True, domain=Domain("log", "at 0", low=0, safe="safe_log")),
    "log2": _each(pole=True, domain=Domain("log2", "at 0", low=0)),
    "log1p": _each(pole=True, domain=Domain("log1p", "at -1", low=-1)),
    "log2p1": _each(pole=True, domain=Domain("log2p1", "at -1", low=-1)),
    "asin": _each(domain=_unit("arcsin", "safe_arcsin")),
    "acos": _each(domain=_unit("arccos", "safe_arccos")),
    "asinpi": _each(domain=_unit("asinpi", None)),
    "acospi": _each(domain=_unit("acospi", None)),
    "atanh": _each(pole=True, domain=_unit("arctanh", "safe_arctanh")),
    "erf_inv": _each(pole=True, domain=_unit("erfinv", None)),
    "acosh": _each(domain=Domain("arccosh", "at 1", low=1)),
    "atan2": _each(tame=True, domain=Domain("arctan2", "at the origin", safe="safe_arctan2")),
    "atan2pi": _each(tame=True, domain=Domain("atan2pi", "at the origin")),
    "lgamma": _each(pole=True, domain=Domain("gammaln", "at a pole"), also_singular=_FIRST_IS_ZERO),
    "digamma": _each(pole=True, domain=Domain("digamma", "at a pole"), also_singular=_FIRST_IS_ZERO),
    "fma fmuladd polynomial": _each(grows=True),
    "sin cos tan sinpi cospi tanpi atanpi rem": _each(),
    "polygamma": _each(drops_nan=True, also_singular=_SECOND_IS_ZERO),
    "igamma igammac igamma_grad_a": _each(drops_nan=True, also_singular=(Edge(0, 0), Edge(1, 0))),
    "regularized_incomplete_beta": _each(drops_nan=True, also_singular=(Edge(2, 0), Edge(2, 1, -1))),
    "nextafter zeta random_gamma random_gamma_grad bitcast-each": _each(drops_nan=True),
    "reduce_sum": _sum(flow="reduce", sums=True),
    "cumsum": _sum(flow="cumulative", sums=True),
    "reduce_window_sum": _sum(flow="window", sums=True),
    "scatter-add scatter-sub": _sum(flow="scatter", data=_AROUND_INDICES),
    "psum psum_invariant": _sum(flow="collective"),
    "reduce_scatter": _sum(flow="reduce_scatter"),
    "fft": _sum(flow="fft"),
    "reduce_prod": _sum(flow="reduce", underflows=True),
    "cumprod": _sum(flow="cumulative", underflows=True),
    "scatter-mul scatter-apply": _sum(flow="scatter", underflows=True, data=_AROUND_INDICES),
    "cumlogsumexp": Op(Kind.REDUCTION, flow="cumulative"),
    "reduce reduce_window": Op(Kind.REDUCTION, flow="variadic", grows=True),
    "select_and_gather_add": Op(Kind.REDUCTION, flow="window", copies=True),
    "select_and_scatter_add": Op(Kind.REDUCTION, flow="unpool", grows=True),
    "dot_general": _product(flow="dot"),
    "ragged_dot_general": _product(flow="ragged_dot", data=range(2)),
    "scaled_dot": _product(flow="scaled_dot", sums=False),
    "conv_general_dilated": _product(flow="convolution"),
    """cholesky cholesky_update eig eigh geqrf geqp3 hessenberg householder_product lu ormqr qr schur svd
    tridiagonal symmetric_product""": _matrix(),
    "triangular_solve": _matrix(flow="triangular_solve"),
    "tridiagonal_solve": _matrix(flow="tridiagonal_solve"),
    "eq ne is_finite and or not": Op(Kind.LOGIC, flow="elementwise"),
    "lt le gt ge": Op(Kind.LOGIC, flow="elementwise", orders=True),
    "reduce_or reduce_and": Op(Kind.LOGIC, flow="reduce"),
    "eq_to": Op(Kind.LOGIC),
    "le_to lt_to argmax argmin": Op(Kind.LOGIC, orders=True),
    "jit remat2 compute_on xla_metadata_call fused_call": Op(Kind.CALL, body="jaxpr"),
    "call closed_call eval_jaxpr program_order": Op(Kind.CALL, body="call_jaxpr"),
    "custom_jvp_call custom_vjp_call": Op(Kind.CALL, body="call_jaxpr", own_rule=True),
    "composite": Op(Kind.CALL, body="jaxpr", own_rule=True),
    "custom_vmap_call custom_partitioning": Op(Kind.CALL, body="call", own_rule=True),
    "linear_call": Op(Kind.CALL, body="callee", own_rule=True),
    "remat_opt": Op(Kind.CALL, body="fwd_jaxpr", own_rule=True),
    "custom_linear_solve": Op(Kind.CALL, own_rule=True),
    "scan while cond shard_map": Op(Kind.CONTROL),
    "debug_print debug_callback io_callback check inspect_sharding dce_sink": Op(Kind.EFFECT),
    # Foreign code.
    """pure_callback buffer_callback ffi_call pallas_call call_exported cudnn_fusion scaled_matmul
    scaled_matmul_wrapper dot_product_attention_fwd dot_product_attention_fwd_wrapper
    dot_product_attention_bwd dot_product_attention_bwd_wrapper dot_product_attention_fp8_fwd
    dot_product_attention_fp8_fwd_wrapper dot_product_attention_fp8_bwd
    dot_product_attention_fp8_bwd_wrapper""": Op(Kind.OPAQUE),
    # Mutable arrays.
    """new_ref empty_ref free_ref freeze get swap addupdate accum_grad_in_ref run_state core_map create_linear
    pin unpin broadcast_to""": Op(Kind.OPAQUE),
    # A product whose factors are compressed.
    "dot_general_ext": Op(Kind.OPAQUE),
    # Operations that are asynchronous, and collectives that leave a sum unfinished.
    "compute_on_done dynamic_update_slice_async_start dynamic_update_slice_async_done": Op(Kind.OPAQUE),
    """all_gather_start all_gather_done all_gather_reduced_start all_to_all_start all_to_all_done
    ppermute_start ppermute_done psum_start psum_done psum_invariant_start reduce_scatter_start
    reduce_scatter_done pbroadcast_start pbroadcast_done pbroadcast_dynamic psend precv pmax_scatter
    pmin_scatter unreduced_psum unreduced_psum_start unreduced_pmax unreduced_pmin unreduced_reduce_scatter
    unreduced_reduce_scatter_start""": Op(Kind.OPAQUE),
    # What `pmap` does on several hosts.
    "host_local_array_to_global_array global_array_to_host_local_array": Op(Kind.OPAQUE),
    # These have no float operand to follow, or reinterpret one.
    """bitcast_convert_type iota empty empty2 zeros_like rng_uniform random_poisson select_and_scatter tie
    unreachable""": Op(Kind.OPAQUE),
}

OPS = {name: op for names, op in _ROWS.items() for name in names.split()}
UNKNOWN = Op(Kind.OPAQUE)


def op_of(name: str) -> Op:
    return OPS.get(name, UNKNOWN)


def names_where(test: Callable[[Op], bool]) -> tuple[str, ...]:
    return tuple(name for name, op in OPS.items() if test(op))


COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "sign")
SUMS = ("add", "add_any", "sub")
ROUNDINGS = ("floor", "ceil", "round")
SOLVES = names_where(lambda op: op.flow.endswith("_solve"))
# These mean something else in another dtype.
READ_BITS = ("bitcast_convert_type", "nextafter", "ffi_call")
# JAX 0.12 can linearize these, but cannot split their forward-mode derivative into a value and a tangent.
NEED_LINEARIZE = ("xla_metadata_call", "compute_on")
