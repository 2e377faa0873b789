"""Lists the edits that may cure one fault, the plainest first. None of them has been tried yet."""

from __future__ import annotations

import ast
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

import jax.numpy as jnp

from stablenum import _compat
from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import Body, Node
from stablenum._patch import quotients, writing
from stablenum._patch.drafts import Draft
from stablenum._patch.expressions import KNOWN, ExpressionReader, number
from stablenum._patch.table import TABLE, Use
from stablenum._report.diagnosis import Action, Cause
from stablenum._report.origin import Origin

OF_SIZE = (Cause.OVERFLOW, Cause.UNDERFLOW)
_MOST_FRAMES = 3  # A helper's own line, the line that calls it, and the one that calls that.
Call = tuple[CodeType, int]


class Candidate(NamedTuple):
    """An edited file.

    Attributes:
      replaces_fault: whether the operation that failed is gone from it.
      has_limit: whether it is for a quotient that looks like one with a limit, and so is no padding.
    """

    draft: Draft
    replaces_fault: bool = False
    has_limit: bool = False


def _calls(node: Node) -> list[Call]:
    """Returns the whole stack, innermost first."""
    return [call for level in node.lineage() for call in source.codes(level)]


def _is_editable(code: CodeType) -> bool:
    package = (source.module_of(code.co_filename) or "").partition(".")[0]
    return package not in ("jax", "jaxlib", "numpy", "stablenum") and not source.is_machinery(
        code.co_filename
    )


class Candidates:
    """The edits for the fault at `node` of the program `body`, on top of those in `drafts`."""

    def __init__(self, body: Body, node: Node | None, origin: Origin, drafts: Mapping[str, Draft]) -> None:
        self._body, self._origin, self._drafts = body, origin, drafts
        self._node = node
        self._readers: dict[str, ExpressionReader | None] = {}

    def of_user(self) -> Iterator[Candidate]:
        origin, places = self._origin, self._places(is_users=True)
        from_table = (x for place in places for x in _from_table(*place, origin.kind in OF_SIZE))
        widened = _widened(*places[0], origin.dtype) if places and jnp.finfo(origin.dtype).bits < 32 else ()
        # A guard at 0 would cure this call, and leave an epsilon that is too small for the next.
        lacks_width = origin.kind not in OF_SIZE and any(fix.action is Action.WIDEN for fix in origin.fixes)
        return itertools.chain(widened, from_table) if lacks_width else itertools.chain(from_table, widened)

    def fault_as_written(self) -> list[str]:
        return [ast.unparse(x) for is_users in (True, False) for _, x in self._places(is_users)[:1]]

    def of_library(self) -> Iterator[Candidate]:
        for reader, fault in self._places(is_users=False)[:1]:
            yield from _from_table(reader, fault, self._origin.kind in OF_SIZE)

    def stabilized(self) -> Iterator[Candidate]:
        """Decorates the user's outermost function that is differentiated."""
        backward = (node for node in self._body.walk() if "transpose" in source.transformations(node))
        for node in itertools.chain(filter(None, [self._node]), itertools.islice(backward, 8)):
            calls = _calls(node)
            depths = [i for i, (code, _) in enumerate(calls) if _compat.starts_derivative(code.co_qualname)]
            users = [
                call for call in calls[: max(depths, default=0)] if not source.module_of(call[0].co_filename)
            ]
            if users and (reader := self._reader(users[-1][0])):
                draft, key = reader.draft, reader.draft.key_of(users[-1][0])
                function = draft.function_of(draft.expression_at(*users[-1]) or draft.tree)
                if function is None or key is None or key in draft.stabilized:
                    return
                changes = [draft.line_before(function, "@\0sn\0.stabilize")]
                if isinstance(function, ast.Lambda):
                    changes = writing.wrapped(draft, [function], "\0sn\0.stabilize(", ")")
                draft = dataclasses.replace(draft, stabilized=draft.stabilized | {key})
                yield Candidate(writing.written(draft, function, changes)) if changes else Candidate(draft)
                return

    def _places(self, is_users: bool) -> list[tuple[ExpressionReader, ast.AST]]:
        calls = [
            (code, address)
            for code, address in (_calls(self._node) if self._node else ())
            if _is_editable(code) and is_users == (source.module_of(code.co_filename) is None)
        ]
        readers = ((self._reader(code), code, address) for code, address in calls[:_MOST_FRAMES])
        found = ((reader, reader.draft.expression_at(*call)) for reader, *call in readers if reader)  # type: ignore[arg-type]
        return [(reader, fault) for reader, fault in found if fault]

    def _reader(self, code: CodeType) -> ExpressionReader | None:
        path = code.co_filename
        if self._readers.get(path) is None:
            draft = self._drafts.get(path) or Draft.of(code)
            self._readers[path] = ExpressionReader(draft, self._called(draft)) if draft else None
        return self._readers[path]

    def _called(self, draft: Draft) -> dict[ast.AST, str]:
        """Names the library's function behind each call in the file, by the first operation that it made."""
        names: dict[Call, str] = {}
        for node in self._body.walk():
            calls = [call for call in source.codes(node) if not source.is_machinery(call[0].co_filename)]
            for depth, call in enumerate(calls):
                if call[0].co_filename == draft.path and call not in names:
                    # A jitted function has no frame here, and an inlined one no name but its primitive's.
                    inner = calls[depth - 1][0].co_name if depth else node.eqn.params.get("name", node.name)
                    is_users = depth and source.module_of(calls[depth - 1][0].co_filename) is None
                    names[call] = "" if is_users else str(inner).lstrip("_")
        known = {call: name for call, name in names.items() if name in KNOWN}
        return {found: name for call, name in known.items() if (found := draft.expression_at(*call))}


def _from_table(reader: ExpressionReader, fault: ast.AST, is_of_size: bool) -> Iterator[Candidate]:
    everything = list(filter(reader.operation, ast.walk(reader.draft.function_of(fault) or fault)))
    upstream = list(filter(reader.operation, reader.upstream(fault)))
    for row in (row for row in TABLE if not (is_of_size and row.use is Use.AT_POINT)):
        is_upstream = row.use is Use.UPSTREAM
        for root in upstream if is_upstream else everything:
            for match in (x for x in reader.matches(row.pattern, root) if is_upstream or fault in x.nodes):
                fill, has_limit = None, False
                if "{fill}" in row.replacement:
                    sides = match.letters["x"], match.letters["y"]
                    fill = quotients.limit(reader, *sides)
                    has_limit = fill is not None or quotients.is_of_differences(reader, *sides)
                draft = writing.rewritten(reader, root, row.replacement, match, fill)
                if draft and ast.dump(draft.tree) != ast.dump(reader.draft.tree):
                    yield Candidate(draft, replaces_fault=not is_upstream, has_limit=has_limit)


def _widened(reader: ExpressionReader, fault: Any, dtype: str) -> Iterator[Candidate]:
    """Casts the operands to float32. First the statement's result is cast back, and then it is left wide."""
    draft = reader.draft
    holders = (ast.stmt, ast.Lambda)
    holder = next(node for node in (fault, *draft.around(fault)) if isinstance(node, holders))
    casts = writing.wrapped(draft, _operands(reader, fault), "\0jnp\0.float32(", ")")
    if isinstance(holder, ast.AugAssign):
        casts = writing.wrapped(draft, _operands(reader, holder.value), "\0jnp\0.float32(", ")")
    elif isinstance(value := getattr(holder, "value", getattr(holder, "body", None)), (ast.Call, ast.BinOp)):
        start, end = draft.span(value)
        inside = [(a - start, b - start, text) for a, b, text in casts]
        text = writing.bracketed(writing.spliced(draft.text[start:end], inside).decode())
        yield Candidate(
            writing.written(draft, fault, [(start, end, f"{text}.astype(\0jnp\0.{dtype})".encode())])
        )
    yield Candidate(writing.written(draft, fault, casts))
    # The digits may have been lost on the line that gave an operand its name.
    named = (reader.definition(x) for x in _operands(reader, fault) if isinstance(x, ast.Name))
    if earlier := [
        x for _, value in filter(None, named) if reader.operation(value) for x in _operands(reader, value)
    ]:
        operands = dict.fromkeys(x for x in earlier if isinstance(getattr(x, "ctx", ast.Load()), ast.Load))
        yield Candidate(
            writing.written(draft, fault, writing.wrapped(draft, operands, "\0jnp\0.float32(", ")"))
        )


def _operands(reader: ExpressionReader, node: ast.AST) -> list[ast.AST]:
    """Returns the fewest parts of an expression whose cast makes all of its arithmetic wide."""
    if isinstance(node, ast.Constant) or number(node) is not None:
        return []
    if isinstance(node, ast.BinOp):
        left, right = _operands(reader, node.left), _operands(reader, node.right)
        return left if left and right == [node.right] else [*left, *right]
    found = reader.operation(node)
    if found is None or (
        isinstance(node, ast.Call) and not reader.is_of_module(node) and found.name not in KNOWN
    ):
        return [node]
    return next(filter(None, (_operands(reader, x) for x in found.operands)), [node])
