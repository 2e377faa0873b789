"""Reads an expression as mathematics, however it is spelt, and matches it against a pattern.

`e.sum(1)`, `jnp.sum(e, axis=1)` and a name that was given either value are all the operation `sum`.
"""

from __future__ import annotations

import ast
import functools
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stablenum._patch.drafts import FUNCTIONS, Draft, end_of, start_of
from stablenum._patch.table import TABLE

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_SYNONYMS = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg"},
    **{"power": "pow", "float_power": "pow", "integer_pow": "pow", "absolute": "abs", "fabs": "abs"},
    **{"acos": "arccos", "asin": "arcsin", "atan2": "arctan2", "logistic": "sigmoid", "expit": "sigmoid"},
    **{"reduce_sum": "sum", "reduce_prod": "prod", "vector_norm": "norm", "min": "minimum"},
}
_PICKS = ("take_along_axis", "take", "diag", "diagonal")
_REDUCTIONS = ("sum", "mean", "prod", "var", "std", "average", "softmax", "log_softmax", "logsumexp")
# The names of the positional arguments that follow a function's array.
_OPTIONS = {"norm": ("ord", "axis", "keepdims"), **dict.fromkeys(_REDUCTIONS, ("axis",))}
# What a function is, in the terms that patterns use.
_DEFINITIONS = {
    "square": "x ** 2",
    "log1p": "log(1 + x)",
    "expm1": "exp(x) - 1",
    "reciprocal": "1 / x",
}

# The functions that the reader or a row of the table knows by name.
KNOWN = frozenset(
    [*_SYNONYMS, *_DEFINITIONS, *(x for row in TABLE for x in re.findall(r"(\w+)\(", row.pattern))]
)


class Reading(NamedTuple):
    """One way to read an expression. `names` are the names that had to be seen through."""

    name: str
    operands: Sequence[ast.AST]
    options: Mapping[str, ast.AST] = {}
    nodes: tuple[ast.AST, ...] = ()
    names: tuple[ast.Name, ...] = ()


class _Assignment(NamedTuple):
    name: str
    statement: ast.AST
    value: ast.AST | None


class Match(NamedTuple):
    """What the letters of a pattern stand for.

    Attributes:
      options: the keyword arguments of the first call that the pattern gave `**k`.
      rest: the arguments that `*rest` took.
      nodes: the parts of the source that the pattern's operations fitted.
      pick: the expression that `pick` fitted, and the array in it.
    """

    letters: Mapping[str, ast.AST] = {}
    options: Mapping[str, ast.AST] | None = None
    rest: Sequence[ast.AST] = ()
    nodes: tuple[ast.AST, ...] = ()
    names: tuple[ast.Name, ...] = ()
    pick: tuple[ast.AST, ...] = ()


@functools.cache
def expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class ExpressionReader:
    """Reads the expressions of one file.

    Args:
      called: for each call of a library, the name of the function that the trace saw it call. So an alias, or
        a function that was passed as an argument, has its real name.
    """

    def __init__(self, draft: Draft, called: Mapping[ast.AST, str]) -> None:
        self.draft, self.called = draft, called

    # Names.

    def _last_assignment(
        self, name: str, place: Any, skipped: Collection[ast.AST] = ()
    ) -> _Assignment | None:
        around = list(self.draft.around(place))
        for scope in (outer for outer in around if isinstance(outer, FUNCTIONS)):
            named = (x for x in self._assignments(scope) if x.name == name and x.statement not in skipped)
            if earlier := [x for x in named if end_of(x.statement) <= start_of(place)]:
                return max(earlier, key=lambda x: end_of(x.statement))
            if any(isinstance(arg, ast.arg) and arg.arg == name for arg in ast.walk(scope.args)):
                return None
        return None

    def definition(self, name: ast.Name) -> tuple[Any, ast.AST] | None:
        """Returns the statement that gave a name its value, and that value, if no other can have."""
        if name not in self.draft or (last := self._last_assignment(name.id, name)) is None or not last.value:
            return None
        around, block = [name, *self.draft.around(name)], next(self.draft.around(last.statement))
        branch = next(
            (x for x in (getattr(block, "body", []), getattr(block, "orelse", [])) if last.statement in x), []
        )
        loops = (
            (x for x in around[: around.index(block)] if isinstance(x, (ast.For, ast.While)))
            if block in around
            else ()
        )
        is_rebound = any(
            isinstance(x, ast.Name) and x.id == name.id and isinstance(x.ctx, ast.Store)
            for loop in loops
            for x in ast.walk(loop)
        )
        return (last.statement, last.value) if not is_rebound and any(x in around for x in branch) else None

    def means_the_same_at(self, node: ast.AST, place: ast.AST, skipped: Collection[ast.AST] = ()) -> bool:
        """Tells whether no name in `node` has another value at `place`, but for `skipped` statements."""
        return place not in self.draft or all(
            self._last_assignment(x.id, x) == self._last_assignment(x.id, place, skipped)
            for x in ast.walk(node)
            if isinstance(x, ast.Name) and x in self.draft
        )

    @functools.cache  # noqa: B019  A reader lives as long as one search.
    def _assignments(self, scope: ast.AST) -> list[_Assignment]:
        found: list[_Assignment] = []
        for node in ast.walk(scope):
            if isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.NamedExpr)):
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                value = node if isinstance(node, ast.AugAssign) else node.value
                targets = getattr(target, "elts", [target])
                values = getattr(value, "elts", []) if hasattr(target, "elts") else [value]
                pairs = zip(
                    targets, values if len(values) == len(targets) else [None] * len(targets), strict=True
                )
                if self.draft.function_of(node) is scope:
                    found += [
                        _Assignment(name.id, node, x) for name, x in pairs if isinstance(name, ast.Name)
                    ]
        return found

    def readers(self, name: str, statement: ast.AST, function: Any) -> list[ast.Name]:
        """Returns the uses of a name that may read what a statement of the function's own body gave it."""
        later = function.body[function.body.index(statement) + 1 :]
        ends = (x.statement for x in self._assignments(function) if x.name == name and x.statement in later)
        last = min(map(later.index, ends), default=len(later))
        inner = (x for x in ast.walk(function) if isinstance(x, FUNCTIONS) and x is not function)
        return [
            x
            for part in (*later[: last + 1], *inner)
            for x in ast.walk(part)
            if isinstance(x, ast.Name) and x.id == name
            if isinstance(x.ctx, ast.Load) or isinstance(next(self.draft.around(x)), ast.AugAssign)
        ]

    def upstream(self, node: ast.AST) -> list[ast.AST]:
        """Returns the expression's parts, and those of the values that its names stand for, nearest first."""
        found = list(ast.walk(node))
        for part in found:
            if isinstance(part, ast.Name) and (defined := self.definition(part)) and defined[1] not in found:
                found += ast.walk(defined[1])
        return found

    # Operations.

    def readings(self, node: ast.AST) -> Iterator[Reading]:
        """Yields each operation that the expression can be read as."""
        if isinstance(node, ast.Name) and (defined := self.definition(node)):
            yield from (x._replace(names=(node, *x.names)) for x in self.readings(defined[1]))
        elif isinstance(node, ast.Subscript) and _only_adds_axes(node.slice):
            yield from self.readings(node.value)
        elif isinstance(node, ast.Subscript):
            yield Reading("pick", [node.value], nodes=(node,))
        elif found := self.operation(node):
            for each in self._equivalents(found):
                yield each._replace(nodes=(node,))

    def operation(self, node: ast.AST) -> Reading | None:
        if isinstance(node, (ast.BinOp, ast.AugAssign)) and type(node.op) in _OPERATORS:
            operands = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.target, node.value]
            return Reading(_OPERATORS[type(node.op)], operands)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return Reading("neg", [node.operand])
        if not isinstance(node, ast.Call):
            return None
        name = self.called.get(node) or str(getattr(node.func, "attr", getattr(node.func, "id", "")))
        name, operands = _SYNONYMS.get(name, name), list(node.args)
        if isinstance(node.func, ast.Attribute) and not self.is_of_module(node):
            operands.insert(0, node.func.value)
        options: dict[str, ast.AST] = {}
        if name in _OPTIONS and len(operands) <= 1 + len(_OPTIONS[name]):
            options, operands = dict(zip(_OPTIONS[name], operands[1:], strict=False)), operands[:1]
        return Reading(name, operands, options | {word.arg or "": word.value for word in node.keywords})

    def is_of_module(self, call: ast.Call) -> bool:
        """Tells a function of a module from a method."""
        node = call.func
        while isinstance(node, ast.Attribute):
            node = node.value
        usual = ("jax", "jnp", "np", "lax", "nn", "nnx", "optax", "stats", "special")  # As in another cell.
        return isinstance(node, ast.Name) and (node.id in self.draft.imported or node.id in usual)

    def _equivalents(self, found: Reading) -> Iterator[Reading]:
        yield found
        name, operands = found[:2]
        if name in ("add", "mul") and len(operands) == 2:
            yield Reading(name, operands[::-1])
            if name == "mul" and self.same(*operands):
                yield Reading("pow", [operands[0], ast.Constant(2)])
        elif name == "pow" and len(operands) == 2 and abs(number(operands[1]) or 0) == 0.5:
            yield Reading("sqrt" if number(operands[1]) == 0.5 else "rsqrt", operands[:1])
        elif name in _PICKS and operands:
            yield Reading("pick", operands[:1])
        elif name in _DEFINITIONS and len(operands) == 1:
            yield from self.readings(substituted(_DEFINITIONS[name], x=operands[0]))

    def same(self, a: ast.AST, b: ast.AST) -> bool:
        """Tells whether two expressions are written alike, once a name is replaced with its value."""

        def spellings(node: ast.AST) -> list[ast.AST]:
            defined = self.definition(node) if isinstance(node, ast.Name) else None
            return [node, *(spellings(defined[1]) if defined else ())]

        pairs = itertools.product(spellings(a), spellings(b))
        return any(ast.unparse(x) == ast.unparse(y) and self.means_the_same_at(x, y) for x, y in pairs)

    # Patterns.

    def matches(self, pattern: str, node: ast.AST) -> Iterator[Match]:
        return self._match(expression(pattern), node, Match())

    def _match(self, pattern: Any, node: ast.AST, match: Match) -> Iterator[Match]:
        if isinstance(pattern, ast.Name):
            if pattern.id not in match.letters or self.same(match.letters[pattern.id], node):
                yield match._replace(letters={pattern.id: node, **match.letters})
            return
        if (value := number(pattern)) is not None:
            yield from [match] if number(node) == value else []
            return
        wanted = self.operation(pattern) if not isinstance(pattern, ast.Call) else None
        name, parts = wanted[:2] if wanted else (pattern.func.id, pattern.args)
        has_rest, has_options = isinstance(parts[-1], ast.Starred), bool(not wanted and pattern.keywords)
        parts = parts[:-1] if has_rest else parts
        for found in self.readings(node):
            count_fits = len(found.operands) >= len(parts) if has_rest else len(found.operands) == len(parts)
            if found.name == name and count_fits and (has_options or not found.options):
                yield from self._match_all(
                    list(zip(parts, found.operands, strict=False)),
                    match._replace(
                        options=found.options if has_options and match.options is None else match.options,
                        rest=found.operands[len(parts) :] if has_rest else match.rest,
                        pick=(found.nodes[0], found.operands[0]) if name == "pick" else match.pick,
                        nodes=(*match.nodes, *found.nodes),
                        names=(*match.names, *found.names),
                    ),
                )

    def _match_all(self, pairs: list[tuple[ast.AST, ast.AST]], match: Match) -> Iterator[Match]:
        for first in self._match(*pairs[0], match) if pairs else [match]:
            yield from self._match_all(pairs[1:], first) if pairs[1:] else [first]


def number(node: ast.AST) -> float | None:
    """Returns the value of arithmetic on literal numbers."""
    allowed = (ast.BinOp, ast.UnaryOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.USub)
    if all(isinstance(x, allowed) or type(getattr(x, "value", None)) in (int, float) for x in ast.walk(node)):
        try:
            return float(eval(ast.unparse(node)))
        except ArithmeticError:
            return None
    return None


def substituted(text: str, **letters: ast.AST) -> ast.AST:
    """Returns the tree of `text`, with these very nodes in the place of its letters."""

    class Substitution(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return letters.get(node.id, node)

    return Substitution().visit(ast.parse(text, mode="eval").body)


def _only_adds_axes(index: ast.AST) -> bool:
    return all(
        ast.unparse(x).rpartition(".")[2] in ("None", ":", "", "newaxis")
        for x in getattr(index, "elts", [index])
    )
