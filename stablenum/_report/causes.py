"""The table of ways to make a NaN or an infinity: what to call each, and what to do about it."""

from __future__ import annotations

import math

import jax.numpy as jnp

from stablenum._primitives import Kind, op_of
from stablenum._report import hints
from stablenum._report.facts import Explanation, Facts
from stablenum._report.render import number

_NOTHING_LEFT = ("softmax", "log_softmax", "logsumexp", "logaddexp")
_JITTER = "add a small multiple of the identity to the matrix"
_BASIS = "the single vectors have no derivative there, although a function of the whole matrix may have"
_SELECT = "select with jnp.where instead of computing with the infinity"


def _given(facts: Facts) -> Explanation | None:
    if facts.kind == "argument":
        hint = "mend the data, or the earlier step that made this argument; mask it before any arithmetic"
        return Explanation(f"{facts.what} in the argument `{facts.argument}`", hint)
    if facts.kind == "closure":
        return Explanation(f"{facts.what} in a closed-over array", "check the array where it is made")
    if facts.kind == "written":
        hint = "keep masked elements out of the result with jnp.where, or pass allow_inf if it is meant"
        return Explanation("arithmetic on an infinite constant", hint)
    return None


def _empty_reduction(facts: Facts) -> Explanation | None:
    if facts.kind == "constant" and (name := facts.inside("segment_max", "segment_min")):
        hint = f"sn.safe_{name} gives 0 for an empty segment; pass `fill=` if another number suits"
        return Explanation(f"{name} of an empty segment", hint)
    name = next((f for f in facts.functions if f.startswith("nan") and f != "nan_to_num"), None)
    if name and not facts.backward and (facts.kind == "constant" or 0 in facts.operands):
        hint = "find why no number is left, or select another result for such a slice with jnp.where"
        if (safe := f"safe_{name[3:]}") in hints.BY_FUNCTION.values():
            hint = (
                f"sn.{safe} with where=~jnp.isnan(x) gives 0 here, which is "
                "right if the slice should not count"
            )
        return Explanation(f"{name} of a slice with too few numbers that are not NaN", hint)
    name = facts.inside(*_NOTHING_LEFT)
    if name and (0 in facts.operands or -math.inf in facts.operands):
        cause = f"{name} with every entry masked or -inf"
        hint = hints.at_singular_point(facts, None)
        return Explanation(f"derivative of {cause}" if facts.backward else cause, hint)
    return None


def _library_constant(facts: Facts) -> Explanation | None:
    if facts.kind != "constant":
        return None
    library = [f for f in facts.functions if f not in ("where", "select", "full", "full_like")]
    if not library:
        return Explanation(f"a {facts.what} constant was selected", "check the condition that selects it")
    hint = f"keep the arguments within the range that {library[0]} supports"
    if facts.inside("var", "std"):
        hint = hints.at_singular_point(facts, None)
    return Explanation(f"{library[0]} returned {facts.what} for finite arguments", hint)


def _linear_algebra(facts: Facts) -> Explanation | None:
    if facts.backward and facts.primal in ("eigh", "eig"):
        return Explanation(f"derivative of {facts.primal} at repeated eigenvalues", _BASIS)
    if facts.backward and facts.primal == "svd":
        return Explanation("derivative of svd at repeated or zero singular values", _BASIS)
    if facts.backward and facts.primal == "qr":
        return Explanation("derivative of qr at a singular matrix", _JITTER)
    if facts.primitive == "cholesky":
        hint = f"if rounding did that, {_JITTER}; if not, the bug is in what made the matrix"
        return Explanation("cholesky of a matrix that is not positive definite", hint)
    name = facts.inside("slogdet", "det", "inv", "solve")
    if facts.primitive in ("triangular_solve", "tridiagonal_solve", "lu") or (name and 0 in facts.operands):
        hint = f"{_JITTER}, which changes the answer, or use jnp.linalg.lstsq"
        return Explanation(f"{name or 'solve'} of a singular or nearly singular matrix", hint)
    if facts.primitive in ("eigh", "eig", "svd", "schur"):
        return Explanation(f"{facts.primitive} did not converge", "rescale the matrix, or use float64")
    return None


def _gather(facts: Facts) -> Explanation | None:
    if facts.primitive != "gather" or not facts.operands:
        return None
    low, high = facts.operands
    size = " x ".join(map(str, facts.sizes))
    hint = "enlarge the table or mend the indices; mode='clip' would only hide them"
    if low < 0 and high < min(facts.sizes):
        hint = (
            f"if {low} marks what is to be ignored, replace it with 0 before the lookup and mask the result"
        )
    return Explanation(
        "index out of range, which a gather fills with NaN",
        hint,
        {"Operands": f"indices from {low} to {high}, into an axis of size {size}"},
    )


def _opaque(facts: Facts) -> Explanation | None:
    if facts.primitive in ("pure_callback", "io_callback"):
        return Explanation(f"a host callback returned {facts.what}", "check the function that it calls")
    if facts.op.kind is Kind.OPAQUE:
        hint = (
            "the replay cannot look inside it. Give the same inputs to "
            "sn.diagnose with a version in plain JAX"
        )
        return Explanation(f"{facts.what} from the opaque operation {facts.primitive}", hint)
    return None


def _true_magnitude(facts: Facts) -> float | None:
    """Returns log2 of what an overflowing operation should have given."""
    if facts.peak is not None:
        return facts.peak
    if not facts.operands or any(x == 0 or not math.isfinite(abs(x)) for x in facts.operands):
        return None
    if facts.primitive == "pow" and facts.what == "NaN":
        return None
    return facts.op.log2_size(*facts.operands, **facts.params) if facts.op.log2_size else None


def _power_of_two(exponent: float) -> str:
    tens = exponent * math.log10(2)
    if not math.isfinite(tens) or tens > 1e9:
        return "more than 1e1000000000"
    whole = math.floor(tens + 1e-3)
    return number(2.0**exponent) if tens < 4 else f"{10 ** (tens - whole):.3g}e{whole}"


def _overflow(facts: Facts) -> Explanation | None:
    limit, size = float(jnp.finfo(facts.dtype).max), _true_magnitude(facts)
    beyond = size is not None and size > math.log2(limit) - 0.01
    if not (beyond or facts.op.grows):
        return None
    if facts.peak == -math.inf or (
        facts.op.grows and facts.what == "NaN" and (size or 0) < math.log2(limit) - 8
    ):
        return None  # Finite terms cannot have done this.
    name = facts.dtype.name
    bound = f"{name}'s limit of {number(int(limit) if limit < 1e6 else limit)}"
    details = {"True size": f"beyond {bound}" if size is None else f"a partial sum passed {bound}"}
    if size is not None and beyond:
        times = _power_of_two(size - math.log2(limit))
        details["True size"] = (
            f"{'peaks at ' if facts.op.grows else ''}{_power_of_two(size)}, {times} times {bound}"
        )
    cause, domain = f"{name} overflow", op_of(facts.primal or "").domain
    if facts.primitive == "add" and all(x.real <= -limit / 2 for x in facts.operands):
        hint = "combine the conditions with & and apply one mask, or take jnp.minimum of the two"
        return Explanation(f"{cause} in the sum of two masks", hint, details)
    if facts.primitive == "convert_element_type":
        cause += " in a cast"
    elif facts.backward and domain:
        cause += f" in the derivative of {domain.name}"
    return Explanation(cause, _overflow_hint(facts, limit, size), details)


def _overflow_hint(facts: Facts, limit: float, size: float | None) -> str:
    narrow = limit < 1e30
    if facts.backward and narrow and facts.tests_gradients:
        return (
            "if loss scaling skips this step, the overflow is expected: pass ignore= for the outputs that "
            "report on the gradient. If not, lower the loss scale"
        )
    if facts.primitive == "convert_element_type":
        if size is not None and size < math.log2(limit) + 2:
            return (
                "rescale before the cast. If clipping is meant, sn.safe_cast "
                f"gives {number(limit)} here in size"
            )
        hint = "rescale before the cast, or keep this value in a wider dtype"
        if facts.operands and facts.operands[0].real < 0:
            return f"if this is a mask, select jnp.finfo(dtype).min with jnp.where. If not, {hint}"
        return hint
    if facts.backward and op_of(facts.primal or "").domain:
        return "raise the floor under its operand, or rescale the operand"
    if facts.inside("norm", "vector_norm") and not facts.backward:
        return hints.offer(facts, "safe_norm", "the true norm, as it squares nothing large")
    if facts.inside("gamma", "factorial") and facts.entry.startswith("jax.scipy.special"):
        return "stay in log space, with jax.scipy.special.gammaln"
    if facts.in_optimizer:
        return "put sn.safe_clip_by_global_norm before the optimizer, or wrap that in sn.skip_nonfinite"
    if facts.primitive in ("exp", "expm1", "exp2"):
        return (
            "if a log or a quotient follows, jax.nn.logsumexp, jax.nn.softmax or jax.nn.softplus gives the "
            "true value; if not, find why the exponent is so large"
        )
    if narrow:
        return "keep this result and what follows it in float32, or use bfloat16"
    grows = "; if they grow with each step, lower the learning rate or clip" if facts.has_optimizer else ""
    return f"rescale the operands{grows}"


def _derivative(facts: Facts) -> Explanation | None:
    if not facts.backward:
        return None
    domain = op_of(facts.primal or "").domain
    if domain and not facts.own_rule:
        if not _is_outside(facts):
            return Explanation(
                f"derivative of {domain.name} {domain.singular}", hints.at_singular_slope(facts, domain)
            )
        if facts.primal == "pow":
            hint = (
                "a negative base has no slope in the exponent, so keep the "
                "exponent constant or the base positive"
            )
            return Explanation("derivative of a power at a negative base", hint)
        return Explanation(
            f"derivative of {domain.name} outside its domain", "guard the operand as well as the result"
        )
    inner = _arithmetic(facts) or _unknown(facts)
    if facts.own_rule:
        hint = (
            "the rule is your own, so give it the derivative's limit here, "
            "and keep its divisor away from zero"
        )
        return Explanation(
            f"{inner.cause} in your derivative rule", hint if facts.op.pole else "mend the rule here"
        )
    name = next(iter(facts.functions), None)
    cause = f"{inner.cause} in the derivative of {name}" if name else f"{inner.cause} in a derivative rule"
    return Explanation(cause, "guard the operand before the operation, as well as the result after it")


def _is_outside(facts: Facts) -> bool:
    domain, x = facts.op.domain, facts.operands[0] if facts.operands else 0
    return bool(
        domain and not isinstance(x, complex) and facts.what == "NaN" and not domain.low <= x <= domain.high
    )


def _arithmetic(facts: Facts) -> Explanation | None:
    name, operands, domain = facts.primitive, facts.operands, facts.op.domain
    if name in ("div", "rem") and operands[1] == 0:
        cause = "0/0" if operands[0] == 0 else "division by zero"
        if facts.in_optimizer:
            return Explanation(
                cause, "the optimizer's eps is 0 in this dtype: raise it, or keep the state in float32"
            )
        return Explanation(cause, hints.at_singular_point(facts, domain))
    if any(math.isinf(abs(x)) for x in operands):
        spelt = {"mul": "0 * inf", "div": "inf/inf", **dict.fromkeys(("add", "add_any", "sub"), "inf - inf")}
        return Explanation(spelt.get(name or "", f"{name} of an infinity"), _SELECT)
    if facts.op.sums:
        return Explanation("0 * inf or inf - inf in a sum", _SELECT)
    if domain is None:
        return None
    if _is_outside(facts):
        beyond = {0: "a negative number"}.get(domain.low) or f"a number below {domain.low}"  # type: ignore[call-overload]
        beyond = "a number outside [-1, 1]" if domain.high == 1 else beyond
        cause = "negative number to a fractional power" if name == "pow" else f"{domain.name} of {beyond}"
        return Explanation(cause, hints.outside_domain(facts, domain))
    cause = (
        "0 to a negative power"
        if name in ("pow", "integer_pow")
        else f"{domain.name} of {number(operands[0])}"
    )
    return Explanation(cause, hints.at_singular_point(facts, domain))


def _unknown(facts: Facts) -> Explanation:
    hint = "keep the operands inside the function's domain"
    return Explanation(f"{facts.primitive} made {facts.what} of finite operands", hint)


_TABLE = (
    _given,
    _empty_reduction,
    _library_constant,
    _linear_algebra,
    _gather,
    _opaque,
    _overflow,
    _derivative,
    _arithmetic,
)


def explain(facts: Facts) -> Explanation:
    found = next(filter(None, (row(facts) for row in _TABLE)), None) or _unknown(facts)
    if (born := facts.birthplace) is None:
        return found
    cause = found.cause + (", where the 0 is an underflow" if born.how == "underflow" else "")
    is_lost = born.how == "lost constant" and not facts.in_optimizer
    hint = hints.after_lost_constant(born, found.hint) if is_lost else found.hint
    return Explanation(cause, hint, {**found.details, **dict([hints.birthplace_row(facts, born)])})
