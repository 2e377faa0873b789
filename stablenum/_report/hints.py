"""What a safe function would give at the guilty element, and whether that would only hide a bug."""

from __future__ import annotations

import math

import jax.numpy as jnp

from stablenum._primitives import Domain
from stablenum._report.facts import Birthplace, Facts
from stablenum._report.render import number, subscript

# A library function on the stack says more than the primitive at the bottom of it.
BY_FUNCTION = {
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
_TAKE_COMPLEX = ("safe_norm", "safe_divide", "safe_sqrt")
_LOWEST = "the dtype's lowest finite value"
_AT_SINGULAR_POINT = {
    "safe_divide": "0 here; pass `fill=` if the limit is another number, or put a floor under the divisor",
    "safe_rsqrt": (
        "0 here, which suits a zero vector that is to stay zero; if not, put a floor under the operand"
    ),
    "safe_power": "0 here, which is right only if this element should not count",
    "safe_mean": "0 here, with a zero gradient, which is right if an empty batch or row should not count",
    "safe_cosine_similarity": (
        "0 here, with a zero gradient, which is right if a zero vector should not count"
    ),
    "safe_var": "0 here, which is right if so few elements should count as having no spread",
    "safe_std": "0 here, which is right if so few elements should count as having no spread",
    "safe_softmax": "0 for the whole row, which is right if the row is padding",
    "safe_log_softmax": f"{_LOWEST} for the whole row, which is right if the row is padding",
    "safe_logsumexp": f"{_LOWEST} here, which is right if the row is padding",
    "safe_logaddexp": f"{_LOWEST} here, which is right if both terms stand for nothing",
}
_INSTEAD_OF_UNDERFLOW = {
    **dict.fromkeys(
        ("exp", "exp2", "logistic", "erfc"),
        "Stay in log space, with jax.nn.log_softmax, jax.nn.log_sigmoid or jax.nn.logsumexp",
    ),
    **dict.fromkeys(("reduce_prod", "cumprod"), "Stay in log space, and sum the logarithms of the factors"),
    "det": "Stay in log space, with jnp.linalg.slogdet",
}
_ROUNDING = 16  # In units of the last place.


def replacement(facts: Facts, domain: Domain | None) -> str | None:
    """Names the safe function that stands in for the call, if there is one that takes its operands."""
    name = next(
        (BY_FUNCTION[f] for f in facts.functions if f in BY_FUNCTION), domain.safe if domain else None
    )
    return name if name in _TAKE_COMPLEX or not jnp.issubdtype(facts.dtype, jnp.complexfloating) else None


def offer(facts: Facts, name: str, gives: str) -> str:
    """Inside a library function that the user cannot edit, the replacement comes second."""
    entry = facts.entry
    if (
        entry
        and not entry.startswith(("jax.numpy.", "jax.lax."))
        and entry.rpartition(".")[2] not in BY_FUNCTION
    ):
        return (
            f"keep the arguments of {entry} away from this case. If you write it out, sn.{name} gives {gives}"
        )
    return f"sn.{name} gives {gives}"


def at_singular_point(facts: Facts, domain: Domain | None) -> str:
    """The hint for a value that does not exist, at the very edge of a domain."""
    name, born = replacement(facts, domain), facts.birthplace
    if hint := _after_underflow(born, name):
        return hint
    if born and born.how == "empty segment" and facts.primitive == "div":
        return "sn.safe_segment_mean gives 0 for an empty segment; pass `fill=` if another number suits"
    if name in ("safe_log", "safe_xlogy"):
        floor = number(math.log(float(jnp.finfo(facts.dtype).smallest_subnormal)))
        gives = floor if name == "safe_log" else f"its first argument times {floor}"
        logits = "if the operand is a probability, work with logits instead"
        return offer(facts, name, f"{gives} here, with a zero slope, which is only a floor; {logits}")
    if name == "safe_arctanh":
        return offer(facts, name, f"{_largest_arctanh(facts)} here, which is only a ceiling")
    if name == "safe_divide" and facts.operands[0] != 0:
        return "put a floor under the divisor, or find why it is zero: the quotient has no finite limit"
    if name in _AT_SINGULAR_POINT:
        return offer(facts, name, _AT_SINGULAR_POINT[name])
    if facts.primitive == "log1p":
        return "if the operand is minus a probability, work with logits and jax.nn.log_sigmoid"
    return "the function has no finite value here, so keep the operand away from this point"


def _after_underflow(born: Birthplace | None, replacement: str | None) -> str | None:
    """Only a function that would not have underflowed may stand in."""
    if (
        not born
        or born.how != "underflow"
        or replacement in ("safe_norm", "safe_cosine_similarity", "safe_std")
    ):
        return None
    way = _INSTEAD_OF_UNDERFLOW.get(born.name, "Rescale it, or use a wider dtype")
    return f"the true operand is not 0, so any stand-in would be wrong. {way}"


def outside_domain(facts: Facts, domain: Domain) -> str:
    """The hint for an operand beyond the edge. Only rounding may be moved back."""
    x, born = facts.operands[0].real, facts.birthplace
    edge = domain.low if x < domain.low else domain.high
    if born and born.how == "wrapping":
        return f"an {born.dtype} has wrapped around, so count in a float or in a wider integer"
    scale = max(map(abs, born.numbers)) if born and born.how == "cancellation" else 1
    if abs(x - edge) > _ROUNDING * float(jnp.finfo(facts.dtype).eps) * scale:
        return (
            f"{number(x)} is too far outside the domain to be rounding, so the bug is in what made it. "
            "Clipping would only hide that"
        )
    name = replacement(facts, domain)
    values = {"safe_sqrt": 0.0, "safe_power": 0.0, "safe_std": 0.0}
    if abs(edge) == 1:
        values |= {"safe_arccos": math.acos(edge), "safe_arcsin": math.asin(edge)}
    if name in values and not (facts.primitive == "pow" and facts.operands[1] < 0):
        gives = (
            f"{number(values[name])} here, with a zero slope, which is right "
            f"if only rounding went past {edge}"
        )
        return offer(facts, name, gives)
    return f"if only rounding went past {edge}, clip the operand to just inside the domain"


def at_singular_slope(facts: Facts, domain: Domain) -> str:
    """The hint for a value that exists and a slope that does not."""
    name = replacement(facts, domain)
    if hint := _after_underflow(facts.birthplace, name):
        return hint
    if name:
        wrong = "which is wrong if the whole function is smooth, as a rotation at rest is"
        return offer(facts, name, f"a zero slope here, {wrong}")
    return "keep the operand away from this point"


def _largest_arctanh(facts: Facts) -> str:
    return number(math.copysign(math.atanh(1 - float(jnp.finfo(facts.dtype).epsneg)), facts.operands[0]))


def birthplace_row(facts: Facts, born: Birthplace) -> tuple[str, str]:
    """Says where the operand came from."""
    if born.how == "underflow":
        return "Underflow", f"{born.name} fell below the range of {born.dtype}{born.place}"
    subject = "the divisor" if facts.primitive in ("div", "rem") and not facts.primal else "the operand"
    link = {(): "is", ("reduce_sum",): "is the sum of"}.get(born.way, "comes from")
    numbers = " and ".join(map(number, born.numbers))
    if born.how in ("argument", "closure"):
        what = f"`{born.name}`" if born.how == "argument" else f"a closed-over {born.name}"
        zeros = "False" if born.dtype == bool else "zeros"
        where = f" at {subscript(born.index)}" if born.index else ""
        which = f"all {zeros}" if born.index is None else f"{numbers}{where}"
        return "Source", f"{subject} {link} {what}, which is {which}"
    what = {
        "constant": "a constant",
        "cancellation": f"`{born.name}` of {numbers}",
        "wrapping": f"`{born.name}` of {numbers}, which wrapped around in {born.dtype}",
        "lost constant": f"`{born.name}` with a constant that is 0 in {born.dtype}",
        "empty segment": "an empty segment",
    }.get(born.how, f"`{born.name}`" + (f" of {numbers}" if numbers else ""))
    return "Source", f"{subject} {link} {what}{born.place}"


def after_lost_constant(born: Birthplace, hint: str) -> str:
    least = 10.0 ** math.ceil(math.log10(float(jnp.finfo(born.dtype).tiny)))
    return (
        f"if that constant is an epsilon, it is too small for {born.dtype}: raise it to {least:g}, "
        f"or compute this in float32. If not, {hint}"
    )


def after_growth(hint: str, is_overflow: bool, learns: bool) -> str:
    """The hint for a fault that ended a stretch of growth. `learns` tells that it updates parameters."""
    cure = "find what makes it grow"
    if learns:
        cure = "lower the learning rate, or add warm-up, gradient clipping or weight decay"
    if is_overflow:
        return f"the run diverges, and this is only the last symptom: {cure}. A wider dtype would hide it."
    return f"the run diverges, so first {cure}. As for this line: {hint}"
