"""Advice for an operation whose result is too large for its dtype."""

from __future__ import annotations

import math

from stablenum._primitives import op_of
from stablenum._report import hints
from stablenum._report.diagnosis import Action, Fix
from stablenum._report.facts import Facts
from stablenum._report.render import number


def advice(facts: Facts, limit: float, size: float | None) -> Fix:
    """`limit` is the dtype's largest number, and `size` is log2 of the true result, if that is known."""
    is_narrow = limit < 1e30  # Float16 and float8. Bfloat16 has the range of float32.
    if facts.backward and is_narrow and facts.tests_gradients:
        text = (
            "If loss scaling skips this step, the overflow is expected: pass ignore= for the outputs that "
            "report on the gradient. If not, lower the loss scale."
        )
        return Fix(Action.CHANGE_OPTIONS, text)
    if facts.primitive == "convert_element_type":
        return _for_a_cast(facts, limit, size)
    if facts.backward and op_of(facts.primal or "").domain:
        return Fix(Action.REWRITE, "Raise the floor under its operand, or rescale the operand.")
    if facts.inside("norm", "vector_norm") and not facts.backward:
        return hints.offer(facts, "safe_norm", "the norm without squaring anything large")
    if facts.inside("gamma", "factorial") and facts.entry.startswith("jax.scipy.special"):
        return Fix(Action.REWRITE, "Stay in log space, with jax.scipy.special.gammaln.")
    if facts.in_optimizer:
        text = "Put sn.safe_clip_by_global_norm before the optimizer, or wrap that in sn.skip_nonfinite."
        return Fix(Action.CHANGE_TRAINING, text)
    if facts.primitive in ("exp", "expm1", "exp2"):
        text = (
            "If a logarithm or a quotient follows, stay in log space: jax.nn.logsumexp, jax.nn.softmax and "
            "jax.nn.softplus do so for the usual formulas. If not, find why the exponent is so large."
        )
        return Fix(Action.REWRITE, text)
    if facts.primitive in ("cosh", "sinh"):
        text = "If a logarithm follows, stay in log space: log(cosh(x)) is jnp.logaddexp(x, -x) - log(2)."
        return Fix(Action.REWRITE, text)
    if is_narrow:
        return Fix(Action.WIDEN, "Keep this result and what follows it in float32, or use bfloat16.")
    grows = " If they grow with each step, lower the learning rate or clip." if facts.has_optimizer else ""
    return Fix(Action.REWRITE, f"Rescale the operands.{grows}")


def _for_a_cast(facts: Facts, limit: float, size: float | None) -> Fix:
    if size is not None and size < math.log2(limit) + 2:  # Clipping by a factor of 4 may be intended.
        text = (
            f"Rescale before the cast. If you want to clip, sn.safe_cast gives {number(limit)} here in size."
        )
        return Fix(Action.SAFE_FUNCTION, text)
    text = "Rescale before the cast, or keep this value in a wider dtype."
    if facts.operands and facts.operands[0].real < 0:
        text = f"{text} If it is a mask, select jnp.finfo(dtype).min with jnp.where."
    return Fix(Action.WIDEN, text)
