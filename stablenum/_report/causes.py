"""The table of ways to make a NaN or an infinity: what to call each, and what to write instead."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from stablenum._report.render import number


@dataclasses.dataclass(frozen=True)
class Facts:
    """What the table may look at.

    Attributes:
      functions: the names of the library functions between the user's line and the operation.
      entry: the full name of the library function that the user called.
      primal: for a backward operation, the primitive that is being differentiated.
      peak: log2 of the true magnitude of a sum, where the replay measured it.
    """

    kind: str
    primitive: str | None
    dtype: Any
    value: Any
    operands: tuple[Any, ...] = ()
    params: Any = None
    functions: tuple[str, ...] = ()
    entry: str = ""
    backward: bool = False
    primal: str | None = None
    peak: float | None = None
    argument: str = ""
    sizes: tuple[int, ...] = ()

    def inside(self, *names: str) -> bool:
        return any(name in self.functions for name in names)

    @property
    def in_optimizer(self) -> bool:
        return any(name.startswith("scale_by_") for name in self.functions)

    @property
    def what(self) -> str:
        return "NaN" if self.value != self.value else "infinity"


class Explanation(NamedTuple):
    cause: str
    hint: str
    details: dict[str, str] = {}  # noqa: RUF012 (never changed)


def _use(name: str) -> str:
    return f"use sn.{name}"


# A library function on the stack says more than the primitive at the bottom of it. Outermost first.
_BY_FUNCTION = {
    "cosine_similarity": "safe_cosine_similarity",
    "cosine_distance": "safe_cosine_similarity",
    "std": "safe_std",
    "var": "safe_var",
    "mean": "safe_mean",
    "average": "safe_mean",
    "norm": "safe_norm",
    "vector_norm": "safe_norm",
    "xlogy": "safe_xlogy",
    "log_softmax": "safe_log_softmax",
    "softmax": "safe_softmax",
    "logsumexp": "safe_logsumexp",
    "logaddexp": "safe_logaddexp",
}
_NOTHING_LEFT = ("softmax", "log_softmax", "logsumexp", "logaddexp")

# primitive: (name, where it has no derivative, where it has no value, replacement)
_FUNCTIONS = {
    "sqrt": ("sqrt", "at 0", "a negative number", "safe_sqrt"),
    "rsqrt": ("rsqrt", "at or near 0", "a negative number", "safe_rsqrt"),
    "cbrt": ("cbrt", "at 0", "", None),
    "log": ("log", "at 0", "a negative number", "safe_log"),
    "log2": ("log2", "at 0", "a negative number", "safe_log"),
    "log1p": ("log1p", "at -1", "a number below -1", "safe_log"),
    "asin": ("arcsin", "at 1 or -1", "a number outside [-1, 1]", "safe_arcsin"),
    "acos": ("arccos", "at 1 or -1", "a number outside [-1, 1]", "safe_arccos"),
    "atanh": ("arctanh", "at 1 or -1", "a number outside [-1, 1]", "safe_arctanh"),
    "acosh": ("arccosh", "at 1", "a number below 1", None),
    "erf_inv": ("erfinv", "at 1 or -1", "a number outside [-1, 1]", None),
    "atan2": ("arctan2", "at the origin", "", "safe_arctan2"),
    "pow": ("a power", "at 0", "", "safe_power"),
    "integer_pow": ("a negative power", "at or near 0", "", "safe_power"),
    "div": ("a quotient", "at a divisor at or near 0", "", "safe_divide"),
    "lgamma": ("gammaln", "at a pole", "", None),
    "digamma": ("digamma", "at a pole", "", None),
}
_KEEP_INSIDE = "keep the operand inside the function's domain, for example with jnp.clip"
_JITTER = "add a small multiple of the identity to the matrix"
_BASIS = "write the loss so that it does not need single vectors, or perturb the matrix"


def _replacement(facts: Facts, fallback: str | None) -> str:
    name = next((_BY_FUNCTION[f] for f in facts.functions if f in _BY_FUNCTION), fallback)
    if name == "safe_log" and "log1p" in (facts.primitive, facts.primal):
        return "use sn.safe_log(1 + x), or work with logits and jax.nn.log_sigmoid"
    return _use(name) if name else _KEEP_INSIDE


def _given(facts: Facts) -> Explanation | None:
    if facts.kind == "argument":
        hint = "mend the data, or the earlier step that made this argument; mask it before any arithmetic"
        return Explanation(f"{facts.what} in the argument `{facts.argument}`", hint)
    if facts.kind == "closure":
        return Explanation(f"{facts.what} in a closed-over array", "check the array where it is made")
    if facts.kind == "written":
        hint = "keep masked elements out of the result with jnp.where, or pass allow_inf if it is meant"
        return Explanation("arithmetic on an infinite constant", hint)
    if facts.kind == "constant":
        library = [f for f in facts.functions if f not in ("where", "select", "full", "full_like")]
        if not library:
            return Explanation(f"a {facts.what} constant was selected", "check the condition that selects it")
        hint = _replacement(facts, None)
        if hint == _KEEP_INSIDE:
            hint = f"keep the arguments within the range that {library[0]} supports"
        return Explanation(f"{library[0]} returned {facts.what} for finite arguments", hint)
    return None


def _nothing_left(facts: Facts) -> Explanation | None:
    name = next((f for f in facts.functions if f in _NOTHING_LEFT), None)
    if name and (0 in facts.operands or -math.inf in facts.operands):
        cause = f"{name} with every entry masked or -inf"
        return Explanation(f"derivative of {cause}" if facts.backward else cause, _replacement(facts, None))
    return None


def _linear_algebra(facts: Facts) -> Explanation | None:
    if facts.backward and facts.primal in ("eigh", "eig"):
        return Explanation(f"derivative of {facts.primal} at repeated eigenvalues", _BASIS)
    if facts.backward and facts.primal == "svd":
        return Explanation("derivative of svd at repeated or zero singular values", _BASIS)
    if facts.backward and facts.primal == "qr":
        return Explanation("derivative of qr at a singular matrix", _JITTER)
    if facts.primitive == "cholesky":
        return Explanation("cholesky of a matrix that is not positive definite", _JITTER)
    solves = facts.primitive in ("triangular_solve", "tridiagonal_solve", "lu")
    if solves or (facts.inside("slogdet", "det", "inv", "solve") and 0 in facts.operands):
        name = next((f for f in facts.functions if f in ("slogdet", "det", "inv", "solve")), "solve")
        return Explanation(
            f"{name} of a singular or nearly singular matrix", f"{_JITTER}, or use jnp.linalg.lstsq"
        )
    if facts.primitive in ("eigh", "eig", "svd", "schur"):
        return Explanation(f"{facts.primitive} did not converge", "rescale the matrix, or use float64")
    return None


def _gather(facts: Facts) -> Explanation | None:
    if facts.primitive != "gather" or not facts.operands:
        return None
    low, high = facts.operands
    size = " x ".join(map(str, facts.sizes))
    return Explanation(
        "index out of range, which a gather fills with NaN",
        "enlarge the table or mend the indices; mode='clip' would only hide them",
        {"Operands": f"indices from {low} to {high}, into an axis of size {size}"},
    )


def _true_magnitude(facts: Facts) -> float | None:
    """Returns log2 of what an overflowing operation should have given."""
    if facts.peak is not None:
        return facts.peak
    if any(x == 0 or not math.isfinite(abs(x)) for x in facts.operands) or not facts.operands:
        return None
    x, *rest = facts.operands
    logs = [math.log2(abs(v)) for v in facts.operands]
    formulas: dict[Any, Callable[[], float]] = {
        **dict.fromkeys(("exp", "expm1"), lambda: x.real / math.log(2)),
        **dict.fromkeys(("sinh", "cosh"), lambda: abs(x.real) / math.log(2) - 1),
        **dict.fromkeys(("convert_element_type", "reduce_precision", "abs"), lambda: logs[0]),
        **dict.fromkeys(("add", "add_any", "sub"), lambda: 1 + math.log2(abs(x) / 2 + abs(rest[0]) / 2)),
        **dict.fromkeys(("square", "one_minus_square"), lambda: 2 * logs[0]),
        "exp2": lambda: x.real,
        "mul": lambda: logs[0] + logs[1],
        "div": lambda: logs[0] - logs[1],
        "integer_pow": lambda: facts.params["y"] * logs[0],
        "pow": lambda: rest[0].real * logs[0],
    }
    return formulas[facts.primitive]() if facts.primitive in formulas else None


def _power_of_two(exponent: float) -> str:
    tens = exponent * math.log10(2)
    if not math.isfinite(tens) or tens > 1e9:
        return "more than 1e1000000000"
    whole = math.floor(tens + 1e-3)
    return number(2.0**exponent) if tens < 4 else f"{10 ** (tens - whole):.3g}e{whole}"


def _overflow(facts: Facts) -> Explanation | None:
    limit, size = float(jnp.finfo(facts.dtype).max), _true_magnitude(facts)
    sums = facts.peak is not None or facts.primitive in (
        "reduce_prod",
        "cumprod",
        "scatter-add",
        "psum",
        "psum_invariant",
        "fft",
    )
    if size is None and not sums:
        return None
    if not sums and size is not None and size < math.log2(limit) - 0.01:
        return None
    if facts.peak == -math.inf or (sums and facts.what == "NaN" and (size or 0) < math.log2(limit) - 8):
        return None  # Finite terms cannot have done this.
    name, half = facts.dtype.name, jnp.finfo(facts.dtype).bits < 32 and limit < 1e30
    bound = f"{name}'s limit of {number(int(limit) if limit < 1e6 else limit)}"
    details = {"True size": f"beyond {bound}"}
    if size is not None and size > math.log2(limit) - 0.01:
        times = _power_of_two(size - math.log2(limit))
        details["True size"] = f"{'peaks at ' if sums else ''}{_power_of_two(size)}, {times} times {bound}"
    elif size is not None:
        details["True size"] = f"a partial sum passed {bound}"
    if facts.primitive == "convert_element_type":
        return Explanation(
            f"{name} overflow in a cast", f"{_use('safe_cast')}, or rescale before the cast", details
        )
    if facts.backward and facts.primal in _FUNCTIONS:
        function, where, _, _ = _FUNCTIONS[facts.primal]
        hint = "raise the floor under its operand, or rescale the operand"
        return Explanation(f"{name} overflow in the derivative of {function} {where}", hint, details)
    if facts.inside("norm", "vector_norm") and not facts.backward:
        hint = _use("safe_norm")
    elif facts.in_optimizer:
        hint = "put sn.safe_clip_by_global_norm before the optimizer, or wrap that in sn.skip_nonfinite"
    elif facts.primitive in ("exp", "expm1", "exp2"):
        hint = (
            "stay in log space (sn.safe_softmax, sn.safe_logsumexp, jax.nn.softplus), or bound the exponent"
        )
    elif half:
        hint = "keep this result and what follows it in float32, or use bfloat16"
    else:
        hint = "rescale the operands; if they grow with each step, lower the learning rate or clip"
    return Explanation(f"{name} overflow", hint, details)


def _derivative(facts: Facts) -> Explanation | None:
    if not facts.backward:
        return None
    if facts.primal in _FUNCTIONS:
        function, where, _, replacement = _FUNCTIONS[facts.primal]
        return Explanation(f"derivative of {function} {where}", _replacement(facts, replacement))
    inner = _arithmetic(facts) or _unknown(facts)
    name = next(iter(facts.functions), None)
    cause = f"{inner.cause} in the derivative of {name}" if name else f"{inner.cause} in a derivative rule"
    return Explanation(cause, "guard the operand before the operation, as well as the result after it")


def _arithmetic(facts: Facts) -> Explanation | None:
    name, operands = facts.primitive, facts.operands
    masked = "select with jnp.where instead of computing with the infinity"
    if name in ("div", "rem") and operands[1] == 0:
        cause = "0/0" if operands[0] == 0 else "division by zero"
        if facts.in_optimizer:
            return Explanation(
                cause, "the optimizer's eps is 0 in this dtype: raise it, or keep the state in float32"
            )
        return Explanation(cause, _replacement(facts, "safe_divide" if name == "div" else None))
    if any(math.isinf(abs(x)) for x in operands):
        spelt = {
            "mul": "0 * inf",
            "div": "inf/inf",
            "add": "inf - inf",
            "add_any": "inf - inf",
            "sub": "inf - inf",
        }
        return Explanation(spelt.get(name or "", f"{name} of an infinity"), masked)
    if name in ("dot_general", "conv_general_dilated", "reduce_sum", "cumsum"):
        return Explanation("0 * inf or inf - inf in a sum", masked)
    if name in ("pow", "integer_pow"):
        cause = "0 to a negative power" if operands[0] == 0 else "negative number to a fractional power"
        return Explanation(cause, _use("safe_power"))
    if name in _FUNCTIONS:
        function, _, outside, replacement = _FUNCTIONS[name]
        operand = outside if outside and facts.what == "NaN" else number(operands[0])
        return Explanation(f"{function} of {operand}", _replacement(facts, replacement))
    return None


def _unknown(facts: Facts) -> Explanation:
    if facts.primitive in ("pure_callback", "io_callback"):
        return Explanation(f"a host callback returned {facts.what}", "check the function that it calls")
    return Explanation(f"{facts.primitive} made {facts.what} of finite operands", _KEEP_INSIDE)


_TABLE = (_given, _nothing_left, _linear_algebra, _gather, _overflow, _derivative, _arithmetic)


def explain(facts: Facts) -> Explanation:
    found = next(filter(None, (row(facts) for row in _TABLE)), None) or _unknown(facts)
    entry = facts.entry
    replaceable = entry.startswith(("jax.numpy.", "jax.lax.")) or entry.rpartition(".")[2] in _BY_FUNCTION
    if entry and not replaceable and found.hint.startswith("use sn."):
        hint = f"keep the arguments of {entry} away from this case, or write it out and {found.hint}"
        return found._replace(hint=hint)
    return found
