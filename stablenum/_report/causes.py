"""The table of ways to make a NaN or an infinity: what to call each, and what to do about it."""

from __future__ import annotations

import math

import jax.numpy as jnp

from stablenum._primitives import Kind, op_of
from stablenum._report import hints, overflows
from stablenum._report.diagnosis import Action, Cause, Diagnosis, Fix
from stablenum._report.facts import Facts
from stablenum._report.render import number

_NOTHING_LEFT = ("softmax", "log_softmax", "logsumexp", "logaddexp")
_JITTER = "add a small multiple of the identity to the matrix"
_BASIS = Fix(
    Action.REWRITE,
    "The single vectors have no derivative there, although a function of the whole matrix may have one.",
)
_SELECT = Fix(Action.REWRITE, "Select with jnp.where instead of computing with the infinity.")
_GUARD_OPERAND = Fix(
    Action.REWRITE,
    "If jnp.where drops this element, also replace its operand with a harmless one, such as 1.",
)
# With these causes, a derivative may be all that is wrong.
_MAY_STABILIZE = (
    Cause.SINGULAR_DERIVATIVE,
    Cause.SINGULAR_VALUE,
    Cause.OUTSIDE_DOMAIN,
    Cause.INFINITE_OPERAND,
    Cause.EMPTY,
)


def _found(kind: Cause, words: str, fix: Fix) -> Diagnosis:
    return Diagnosis(kind, words, (fix,))


def _elsewhere(kind: Cause, words: str, advice: str) -> Diagnosis:
    return _found(kind, words, Fix(Action.LOOK_ELSEWHERE, advice))


def _given(facts: Facts) -> Diagnosis | None:
    if facts.kind == "argument":
        advice = (
            "Fix the data, or the earlier step that made this argument. If the value marks something "
            "missing, replace it before any arithmetic."
        )
        return _elsewhere(Cause.BAD_INPUT, f"{facts.what} in the argument `{facts.argument}`", advice)
    if facts.kind == "closure":
        words = f"{facts.what} in a closed-over array"
        return _elsewhere(Cause.BAD_INPUT, words, "Check the array where it is made.")
    if facts.kind == "written":
        advice = "Keep masked elements out of the result with jnp.where. If it is intended, pass allow_inf."
        return _found(
            Cause.INFINITE_OPERAND, "arithmetic on an infinite constant", Fix(Action.REWRITE, advice)
        )
    return None


def _empty_reduction(facts: Facts) -> Diagnosis | None:
    if facts.kind == "constant" and (name := facts.inside("segment_max", "segment_min")):
        return _found(Cause.EMPTY, f"{name} of an empty segment", hints.for_empty_segment(f"safe_{name}"))
    name = next((f for f in facts.functions if f.startswith("nan") and f != "nan_to_num"), None)
    if name and not facts.backward and (facts.kind == "constant" or 0 in facts.operands):
        fix = Fix(Action.REWRITE, "Find why no number is left, or select another result with jnp.where.")
        if (safe := f"safe_{name[3:]}") in hints.BY_FUNCTION.values():
            text = f"sn.{safe} with where=~jnp.isnan(x) gives 0 here."
            fix = Fix(Action.SAFE_FUNCTION, f"{text} That is right if the slice should not count.")
        return _found(Cause.EMPTY, f"{name} of a slice with too few numbers that are not NaN", fix)
    name = facts.inside(*_NOTHING_LEFT)
    if name and (0 in facts.operands or -math.inf in facts.operands):
        words = f"{'derivative of ' * facts.backward}{name} with every entry masked or -inf"
        return _found(Cause.EMPTY, words, hints.at_singular_point(facts, None))
    return None


def _library_constant(facts: Facts) -> Diagnosis | None:
    if facts.kind != "constant":
        return None
    library = [f for f in facts.functions if f not in ("where", "select", "full", "full_like")]
    if not library:
        words = f"a {facts.what} constant was selected"
        return _elsewhere(Cause.CONSTANT, words, "Check the condition that selects it.")
    words = f"{library[0]} returned {facts.what} for finite arguments"
    if facts.inside("var", "std"):
        return _found(Cause.EMPTY, words, hints.at_singular_point(facts, None))
    return _elsewhere(
        Cause.CONSTANT, words, f"Keep the arguments within the range that {library[0]} supports."
    )


def _linear_algebra(facts: Facts) -> Diagnosis | None:
    singular = Cause.SINGULAR_DERIVATIVE
    if facts.backward and facts.primal in ("eigh", "eig"):
        return _found(singular, f"derivative of {facts.primal} at repeated eigenvalues", _BASIS)
    if facts.backward and facts.primal == "svd":
        return _found(singular, "derivative of svd at repeated or zero singular values", _BASIS)
    if facts.backward and facts.primal == "qr":
        fix = Fix(Action.REWRITE, f"To move away from that point, {_JITTER}.")
        return _found(singular, "derivative of qr at a singular matrix", fix)
    if facts.primitive == "cholesky":
        advice = f"If rounding did that, {_JITTER}. If not, the bug is in what made the matrix."
        return _elsewhere(Cause.MATRIX, "cholesky of a matrix that is not positive definite", advice)
    name = facts.inside("slogdet", "det", "inv", "solve")
    if facts.primitive in ("triangular_solve", "tridiagonal_solve", "lu") or (name and 0 in facts.operands):
        fix = Fix(Action.REWRITE, f"Use jnp.linalg.lstsq, or {_JITTER}, which changes the answer.")
        return _found(Cause.MATRIX, f"{name or 'solve'} of a singular or nearly singular matrix", fix)
    if facts.primitive in ("eigh", "eig", "svd", "schur"):
        fix = Fix(Action.WIDEN, "Rescale the matrix, or use float64.")
        return _found(Cause.MATRIX, f"{facts.primitive} did not converge", fix)
    return None


def _gather(facts: Facts) -> Diagnosis | None:
    if facts.primitive != "gather" or not facts.operands:
        return None
    low, high = facts.operands
    advice = "Fix the indices, or enlarge the table. mode='clip' would only hide them."
    if low < 0 and high < min(facts.sizes):
        advice = (
            f"If {low} marks what is to be ignored, replace it with 0 before the lookup and mask the result."
        )
    operands = f"indices from {low} to {high}, into an axis of size {' x '.join(map(str, facts.sizes))}"
    found = _elsewhere(Cause.INDEX, "index out of range, which a gather fills with NaN", advice)
    return found._replace(details={"Operands": operands})


def _opaque(facts: Facts) -> Diagnosis | None:
    if facts.primitive in ("pure_callback", "io_callback"):
        words = f"a host callback returned {facts.what}"
        return _elsewhere(Cause.OPAQUE, words, "Check the function that it calls.")
    if facts.op.kind is Kind.OPAQUE:
        advice = "The replay cannot look inside it. Try sn.diagnose on a version in plain JAX."
        return _elsewhere(Cause.OPAQUE, f"{facts.what} from the opaque operation {facts.primitive}", advice)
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


def _overflow(facts: Facts) -> Diagnosis | None:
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
        fix = Fix(
            Action.REWRITE,
            "Combine the conditions with & and apply one mask, or take jnp.minimum of the two.",
        )
        return Diagnosis(Cause.OVERFLOW, f"{cause} in the sum of two masks", (fix,), details)
    if facts.primitive == "convert_element_type":
        cause += " in a cast"
    elif facts.backward and domain:
        cause += f" in the derivative of {domain.name}"
    return Diagnosis(Cause.OVERFLOW, cause, (overflows.advice(facts, limit, size),), details)


def _derivative(facts: Facts) -> Diagnosis | None:
    if not facts.backward:
        return None
    domain = op_of(facts.primal or "").domain
    if domain and not facts.own_rule:
        words = f"derivative of {domain.name}"
        if any(math.isinf(abs(x)) for x in facts.operands):
            return _found(Cause.INFINITE_OPERAND, f"{words} with an infinite operand", _GUARD_OPERAND)
        if not _is_outside(facts):
            fix = hints.at_singular_slope(facts, domain)
            return _found(Cause.SINGULAR_DERIVATIVE, f"{words} {domain.singular}", fix)
        if facts.primal == "pow":
            text = (
                "A negative base has no slope in the exponent. Fix the exponent, or keep the base positive."
            )
            return _found(Cause.OUTSIDE_DOMAIN, f"{words} at a negative base", Fix(Action.REWRITE, text))
        return _found(Cause.OUTSIDE_DOMAIN, f"{words} outside its domain", _GUARD_OPERAND)
    inner = _arithmetic(facts) or _unknown(facts)
    if facts.own_rule:
        advice = "Have your rule return the derivative's limit here, and keep its divisor away from zero."
        fix = Fix(Action.REWRITE, advice if facts.op.pole else "Fix the rule at this line.")
        return _found(inner.kind, f"{inner.words} in your derivative rule", fix)
    where = f"the derivative of {facts.functions[0]}" if facts.functions else "a derivative rule"
    return _found(Cause.SINGULAR_DERIVATIVE, f"{inner.words} in {where}", _GUARD_OPERAND)


def _is_outside(facts: Facts) -> bool:
    domain, x = facts.op.domain, facts.operands[0] if facts.operands else 0
    return bool(
        domain and not isinstance(x, complex) and facts.what == "NaN" and not domain.low <= x <= domain.high
    )


def _arithmetic(facts: Facts) -> Diagnosis | None:
    name, operands, domain = facts.primitive, facts.operands, facts.op.domain
    if name in ("div", "rem") and operands[1] == 0:
        fix = hints.at_singular_point(facts, domain)
        if facts.in_optimizer:
            text = (
                "The optimizer's eps is 0 in this dtype. Raise it, or keep the optimizer's state in float32."
            )
            fix = Fix(Action.WIDEN, text)
        return _found(Cause.SINGULAR_VALUE, "0/0" if operands[0] == 0 else "division by zero", fix)
    if any(math.isinf(abs(x)) for x in operands):
        spelt = {"mul": "0 * inf", "div": "inf/inf", **dict.fromkeys(("add", "add_any", "sub"), "inf - inf")}
        return _found(Cause.INFINITE_OPERAND, spelt.get(name or "", f"{name} of an infinity"), _SELECT)
    if facts.op.sums:
        return _found(Cause.INFINITE_OPERAND, "0 * inf or inf - inf in a sum", _SELECT)
    if domain is None:
        return None
    if _is_outside(facts):
        beyond = "a negative number" if domain.low == 0 else f"a number below {domain.low}"
        beyond = "a number outside [-1, 1]" if domain.high == 1 else beyond
        words = "negative number to a fractional power" if name == "pow" else f"{domain.name} of {beyond}"
        return _found(Cause.OUTSIDE_DOMAIN, words, hints.outside_domain(facts, domain))
    is_power = name in ("pow", "integer_pow")
    words = "0 to a negative power" if is_power else f"{domain.name} of {number(operands[0])}"
    return _found(Cause.SINGULAR_VALUE, words, hints.at_singular_point(facts, domain))


def _unknown(facts: Facts) -> Diagnosis:
    words = f"{facts.primitive} produced {facts.what} from finite operands"
    return _elsewhere(Cause.UNKNOWN, words, "Keep the operands inside the function's domain.")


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


def explain(facts: Facts) -> Diagnosis:
    found = next(filter(None, (row(facts) for row in _TABLE)), None) or _unknown(facts)
    if source := facts.source:
        found = found._replace(details={**found.details, **dict([hints.source_row(facts, source)])})
        if source.how == "underflow":
            found = found._replace(kind=Cause.UNDERFLOW, words=f"{found.words}, where the 0 is an underflow")
        elif source.how == "lost constant" and not facts.in_optimizer:
            found = found._replace(fixes=(hints.for_lost_constant(source), *found.fixes))
    if facts.repair == "left" and facts.backward and found.kind in _MAY_STABILIZE:
        found = found._replace(fixes=(hints.STABILIZE_COULD_NOT_TELL,))
    elif facts.repair and facts.backward and found.kind in _MAY_STABILIZE:
        found = found._replace(fixes=(hints.STABILIZE_NEEDS_A_VALUE,))
    elif not facts.repair and facts.is_differentiated and not facts.own_rule and found.kind in _MAY_STABILIZE:
        is_only_the_slope = found.kind is Cause.SINGULAR_DERIVATIVE
        found = found._replace(fixes=(*found.fixes, hints.try_stabilize(is_only_the_slope)))
    return found
