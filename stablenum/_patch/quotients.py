"""Guesses the limit of a quotient that is 0 / 0, from the first terms of its two series.

In `sin(t * a) / sin(a)` both sides vanish with `a`. Near 0 they are `t * a` and `a`, so the limit is `t`.
"""

from __future__ import annotations

import ast
from typing import NamedTuple

from stablenum._patch.expressions import ExpressionReader, number, substituted

_LIKE_X = ("sin", "tan", "sinh", "tanh", "arcsin", "arctan", "arcsinh", "arctanh")
# Each pattern near x = 0, as a number times a power of x.
_SERIES = {
    **{f"{name}(x)": (1, 1) for name in _LIKE_X},
    **dict.fromkeys(("exp(x) - 1", "log(1 + x)", "minimum(x, c)", "minimum(c, x)"), (1, 1)),
    **{"1 - exp(x)": (-1, 1), "1 - cos(x)": (0.5, 2), "cos(x) - 1": (-0.5, 2), "x - sin(x)": (1 / 6, 3)},
}
_ONE = ast.Constant(1)


class Leading(NamedTuple):
    """`factor` times a power of what vanishes. `used_series` tells that it is no mere product."""

    factor: ast.AST
    order: float = 0
    used_series: bool = False


def limit(reader: ExpressionReader, dividend: ast.AST, divisor: ast.AST) -> ast.AST | None:
    for vanishing in reader.upstream(divisor):
        if isinstance(vanishing, ast.expr) and number(vanishing) is None:
            top, bottom = (_leading(reader, side, vanishing) for side in (dividend, divisor))
            if top.order == bottom.order > 0 and (top.used_series or bottom.used_series):
                quotient = _combined("a / b", top.factor, bottom.factor)
                return (
                    quotient if (value := number(quotient)) is None else ast.Constant(float(f"{value:.9g}"))
                )
    return None


def _leading(reader: ExpressionReader, node: ast.AST, vanishing: ast.AST) -> Leading:
    if reader.same(node, vanishing):
        return Leading(_ONE, 1)
    for pattern, (factor, power) in _SERIES.items():
        for match in reader.matches(pattern, node):
            if (inner := _leading(reader, match.letters["x"], vanishing)).order > 0:
                raised = _combined("a ** b", inner.factor, ast.Constant(power))
                return Leading(_combined("a * b", ast.Constant(factor), raised), inner.order * power, True)
    found = next(reader.readings(node), None)
    if found is None or found.name not in ("neg", "add", "sub", "mul", "div", "pow", "square"):
        return Leading(node)
    a, b, *_ = (*(_leading(reader, x, vanishing) for x in found.operands), Leading(ast.Constant(2)))
    used = a.used_series or b.used_series
    if not (a.order or b.order):
        return Leading(node)
    if found.name in ("pow", "square"):
        return Leading(_combined("a ** b", a.factor, b.factor), a.order * (number(b.factor) or 0), used)
    if found.name in ("mul", "div"):
        sign = 1 if found.name == "mul" else -1
        return Leading(
            _combined("a * b" if sign > 0 else "a / b", a.factor, b.factor), a.order + sign * b.order, used
        )
    if found.name == "neg":
        return a._replace(factor=substituted("-a", a=a.factor))
    if a.order != b.order:
        return Leading(node)
    return Leading(_combined("a + b" if found.name == "add" else "a - b", a.factor, b.factor), a.order, used)


def _combined(formula: str, a: ast.AST, b: ast.AST) -> ast.AST:
    if formula in ("a * b", "a / b", "a ** b") and number(b) == 1:
        return a
    if formula in ("a * b", "a ** b") and number(a) == 1:
        return b if formula == "a * b" else a
    return substituted(formula, a=a, b=b)


def is_of_differences(reader: ExpressionReader, dividend: ast.AST, divisor: ast.AST) -> bool:
    """Tells a quotient such as `(f(a) - f(b)) / (a - b)`, whose limit is a slope.

    On the diagonal of a matrix no argument moves its zeros, so the judge would take it for padding.
    """

    def subtrahends(node: ast.AST) -> list[ast.AST]:
        found = next(reader.readings(node), None)
        if found and found.name in ("mul", "neg", "abs"):
            return [x for factor in found.operands for x in subtrahends(factor)]
        return list(found.operands[1:]) if found and found.name == "sub" else []

    return any(not reader.same(a, b) for a in subtrahends(dividend) for b in subtrahends(divisor))
