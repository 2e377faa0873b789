"""Advice for an operation that met the edge of its domain, or went past it.

A safe function is offered with what it gives here, and with the case in which that is right.
"""

from __future__ import annotations

import math

import jax.numpy as jnp

from stablenum._primitives import Domain
from stablenum._report.diagnosis import Action, Fix
from stablenum._report.facts import Facts, OperandSource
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
    "safe_divide": (
        "0 here. That is right if this element should not count, and wrong if the quotient has another "
        "limit, which you can pass as `fill=`"
    ),
    "safe_rsqrt": "0 here. That is right if a zero vector should stay zero",
    "safe_power": "0 here. That is right only if this element should not count",
    "safe_mean": "0 here, with a zero gradient. That is right if an empty batch or row should not count",
    "safe_cosine_similarity": "0 here, with a zero gradient. That is right if a zero vector should not count",
    "safe_var": "0 here. That is right if so few elements should count as having no spread",
    "safe_std": "0 here. That is right if so few elements should count as having no spread",
    "safe_softmax": "0 for the whole row. That is right if the row is padding",
    "safe_log_softmax": f"{_LOWEST} for the whole row. That is right if the row is padding",
    "safe_logsumexp": f"{_LOWEST} here. That is right if the row is padding",
    "safe_logaddexp": f"{_LOWEST} here. That is right if both terms stand for a probability of 0",
}
_INSTEAD_OF_UNDERFLOW = {
    **dict.fromkeys(
        ("exp", "exp2", "logistic"),
        "Stay in log space, with jax.nn.log_softmax, jax.nn.log_sigmoid or jax.nn.logsumexp",
    ),
    **dict.fromkeys(
        ("ndtr", "erfc"), "Stay in log space, with the distribution's logcdf or jax.scipy.special.log_ndtr"
    ),
    **dict.fromkeys(("reduce_prod", "cumprod"), "Stay in log space, and sum the logarithms of the factors"),
    "det": "Stay in log space, with jnp.linalg.slogdet",
}
# In units of the last place. A mean of squares less a squared mean is off by a few, and -0.001 by thousands.
_ROUNDING = 16
# A solver's step past the edge of a domain is a small part of the state's size, which is taken to be 1.
_OVERSHOOT = 0.01


def replacement(facts: Facts, domain: Domain | None) -> str | None:
    """Names the safe function that stands in for the call, if there is one that takes its operands."""
    name = next(
        (BY_FUNCTION[f] for f in facts.functions if f in BY_FUNCTION), domain.safe if domain else None
    )
    return name if name in _TAKE_COMPLEX or not jnp.issubdtype(facts.dtype, jnp.complexfloating) else None


def offer(facts: Facts, name: str, gives: str) -> Fix:
    """Inside a library function that the user cannot edit, the replacement comes second."""
    entry, text = facts.entry, f"sn.{name} gives {gives}."
    is_elementary = entry.startswith(("jax.numpy.", "jax.lax.")) or entry.rpartition(".")[2] in BY_FUNCTION
    if entry and not is_elementary:
        text = f"Keep the arguments of {entry} away from this case. If you write it out yourself, {text}"
    return Fix(Action.SAFE_FUNCTION, text)


def at_singular_point(facts: Facts, domain: Domain | None) -> Fix:
    """The advice for a value that does not exist, at the very edge of a domain."""
    name, source = replacement(facts, domain), facts.source
    if fix := _after_underflow(source, name):
        return fix
    if source and source.how == "empty segment" and facts.primitive == "div":
        return for_empty_segment("safe_segment_mean")
    if name in ("safe_log", "safe_xlogy"):
        floor = number(math.log(float(jnp.finfo(facts.dtype).smallest_subnormal)))
        gives = floor if name == "safe_log" else f"its first argument times {floor}"
        logits = "If the operand is a probability, work with logits instead"
        return offer(facts, name, f"{gives} here, with a zero slope, which is only a floor. {logits}")
    if name == "safe_arctanh":
        return offer(facts, name, f"{_largest_arctanh(facts)} here, which is only a ceiling")
    if name == "safe_divide" and facts.operands[0] != 0:
        text = "The quotient has no finite limit here. Find why the divisor is zero, or put a floor under it."
        return Fix(Action.LOOK_ELSEWHERE, text)
    if name in _AT_SINGULAR_POINT:
        return offer(facts, name, _AT_SINGULAR_POINT[name])
    if facts.primitive == "log1p":
        text = "If the operand is minus a probability, work with logits and jax.nn.log_sigmoid."
        return Fix(Action.REWRITE, text)
    return Fix(Action.LOOK_ELSEWHERE, "The function has no finite value here. Keep the operand away from it.")


def for_empty_segment(name: str) -> Fix:
    return Fix(
        Action.SAFE_FUNCTION, f"sn.{name} gives 0 for an empty segment. Pass `fill=` for another number."
    )


def _after_underflow(source: OperandSource | None, replacement: str | None) -> Fix | None:
    """Only a function that would not have underflowed may stand in."""
    rescales = replacement in ("safe_norm", "safe_cosine_similarity", "safe_std")
    if not source or source.how != "underflow" or rescales:
        return None
    ways = (_INSTEAD_OF_UNDERFLOW.get(name) for name in (*source.functions, source.name))
    way = next(filter(None, ways), "Rescale it, or use a wider dtype")
    return Fix(Action.REWRITE, f"The true operand is not 0, so a floor would give a wrong number. {way}.")


def outside_domain(facts: Facts, domain: Domain) -> Fix:
    """The advice for an operand beyond the edge. Only rounding, or a solver's step, may be moved back."""
    x, source = facts.operands[0].real, facts.source
    edge = domain.low if x < domain.low else domain.high
    if source and source.how == "wrapping":
        text = f"An {source.dtype} has wrapped around. Count in a float or in a wider integer."
        return Fix(Action.LOOK_ELSEWHERE, text)
    scale = max(map(abs, source.numbers)) if source and source.how == "cancellation" else 1
    if abs(x - edge) > _ROUNDING * float(jnp.finfo(facts.dtype).eps) * scale:
        return _beyond_rounding(facts, x, edge)
    name = replacement(facts, domain)
    values = {"safe_sqrt": 0.0, "safe_power": 0.0, "safe_std": 0.0}
    if abs(edge) == 1:
        values |= {"safe_arccos": math.acos(edge), "safe_arcsin": math.asin(edge)}
    if name in values and not (facts.primitive == "pow" and facts.operands[1] < 0):
        gives = f"{number(values[name])} here, with a zero slope. That is right if the true operand is {edge}"
        fix = offer(facts, name, gives)
    else:
        fix = Fix(Action.REWRITE, f"If the true operand is {edge}, clip it to just inside the domain.")
    if source and source.how == "cancellation":
        lost = "Rounding took all the digits of this difference. If it is a variance, use jnp.var, which"
        return Fix(Action.REWRITE, f"{lost} subtracts the mean before it squares. {fix.text}")
    return fix


def _beyond_rounding(facts: Facts, x: float, edge: float) -> Fix:
    is_state = facts.source is None or facts.source.how in ("argument", "cancellation")
    if is_state and (facts.iteration or abs(x - edge) < _OVERSHOOT):
        text = (
            f"{number(x)} is further past {edge} than rounding goes. If a solver or an update stepped over "
            f"{edge}, clamp its state there or take smaller steps. If not, the bug is in what made it."
        )
    else:
        text = (
            f"{number(x)} is too far outside the domain to be rounding, so the bug is in what made it. "
            "Clipping would only hide that."
        )
    return Fix(Action.LOOK_ELSEWHERE, text)


def at_singular_slope(facts: Facts, domain: Domain) -> Fix:
    """The advice for a value that exists and a slope that does not."""
    name = replacement(facts, domain)
    if fix := _after_underflow(facts.source, name):
        return fix
    if name:
        caveat = "That is right for padding, and wrong if the loss has a nonzero gradient here"
        return offer(facts, name, f"a zero slope here. {caveat}")
    return Fix(Action.REWRITE, "Keep the operand away from this point.")


def _largest_arctanh(facts: Facts) -> str:
    return number(math.copysign(math.atanh(1 - float(jnp.finfo(facts.dtype).epsneg)), facts.operands[0]))


def source_row(facts: Facts, source: OperandSource) -> tuple[str, str]:
    """Says where the operand came from."""
    if source.how == "underflow":
        return "Underflow", f"{source.name} fell below the range of {source.dtype}{source.place}"
    subject = "the divisor" if facts.primitive in ("div", "rem") and not facts.primal else "the operand"
    link = {(): "is", ("reduce_sum",): "is the sum of"}.get(source.way, "comes from")
    numbers = " and ".join(map(number, source.numbers))
    if source.how in ("argument", "closure"):
        what = f"`{source.name}`" if source.how == "argument" else f"a closed-over {source.name}"
        zeros = "False" if source.dtype == bool else "zeros"
        where = f" at {subscript(source.index)}" if source.index else ""
        which = f"all {zeros}" if source.index is None else f"{numbers}{where}"
        return "Source", f"{subject} {link} {what}, which is {which}"
    what = {
        "constant": "a constant",
        "cancellation": f"`{source.name}` of {numbers}",
        "wrapping": f"`{source.name}` of {numbers}, which wrapped around in {source.dtype}",
        "lost constant": f"`{source.name}` with a constant that is 0 in {source.dtype}",
        "empty segment": "an empty segment",
    }.get(source.how, f"`{source.name}`" + (f" of {numbers}" if numbers else ""))
    return "Source", f"{subject} {link} {what}{source.place}"


def for_lost_constant(source: OperandSource) -> Fix:
    least = 10.0 ** math.ceil(math.log10(float(jnp.finfo(source.dtype).tiny)))
    text = (
        f"If that constant is an epsilon, it is too small for {source.dtype}: raise it to {least:g}, "
        "or compute this in float32."
    )
    return Fix(Action.WIDEN, text)


STABILIZE_COULD_NOT_TELL = Fix(
    Action.REWRITE,
    "sn.stabilize could not tell what the derivative is at this line, so it left the NaN. Write the formula "
    "as a series near this point, give it a jax.custom_jvp, or compute it in float64.",
)
STABILIZE_NEEDS_A_VALUE = Fix(
    Action.LOOK_ELSEWHERE,
    "sn.stabilize repairs a derivative only where the function's value is finite, and here it is not. "
    "Return the loss from the step, and the report will trace that.",
)


def try_stabilize(is_backward: bool) -> Fix:
    start = "Or try" if is_backward else "If the loss is finite and only its gradient is not, try"
    return Fix(Action.STABILIZE, f"{start} differentiating sn.stabilize(loss), which needs no other edit.")


def after_growth(fixes: tuple[Fix, ...], is_overflow: bool, learns: bool) -> tuple[Fix, ...]:
    """The advice for a fault that ended a stretch of growth. `learns` tells that it updates parameters."""
    cure = "find what makes it grow"
    if learns:
        cure = "lower the learning rate, or add warm-up, gradient clipping or weight decay"
    if is_overflow:
        text = f"The run diverges, and this is only the last symptom: {cure}. A wider dtype would hide it."
        return (Fix(Action.CHANGE_TRAINING, text),)
    return (Fix(Action.CHANGE_TRAINING, f"The run diverges, so first {cure}."), *fixes)
