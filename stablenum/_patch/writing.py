"""Writes a replacement into a file as a person would: with the file's own names, and no needless brackets."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from stablenum._patch.drafts import MODULES, Change, Draft, end_of, parse, spliced
from stablenum._patch.expressions import ExpressionReader, Match, substituted

_OPEN, _CLOSE = "\x01", "\x02"  # Brackets that stay only if the meaning needs them.


def bracketed(text: str) -> str:
    return f"{_OPEN}{text}{_CLOSE}"


class _Letter:
    def __init__(self, draft: Draft, node: ast.AST) -> None:
        self._draft, self._node = draft, node

    def __format__(self, specification: str) -> str:
        node = self._node
        if specification != "neg":
            return bracketed(self._draft.source(node))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return bracketed(self._draft.source(node.operand))
        return bracketed(f"-{bracketed(self._draft.source(node))}")


def rewritten(
    reader: ExpressionReader, root: Any, template: str, match: Match, fill: ast.AST | None
) -> Draft | None:
    """Returns the file with `template` in the place of the expression that `match` fitted.

    It returns None if that would move a name to where it has another value.
    """
    draft, options, unused = reader.draft, match.options or {}, _unused(reader, root, match, fill)
    if not all(reader.means_the_same_at(x, root, unused) for x in _kept(match, fill)):
        return None

    def keywords(given: Mapping[str, ast.AST]) -> str:
        return "".join(f", {f'{name}=' if name else '**'}{draft.source(x)}" for name, x in given.items())

    calls = [node.func for node in match.nodes if isinstance(node, ast.Call)]
    owner = getattr(calls[-1], "value", None) if calls else None
    before, after = "", ""
    if match.pick:
        (start, end), (array_start, array_end) = map(draft.span, match.pick)
        before, after = draft.text[start:array_start].decode(), draft.text[array_end:end].decode()
    text = template.format(
        before=before,
        after=after,
        **{letter: _Letter(draft, node) for letter, node in match.letters.items()},
        **{short: f"\0{short}\0" for short in MODULES},
        k=keywords(options),
        axis=keywords({"axis": options.get("axis", ast.Constant(None))}),
        ord=keywords({"ord": options["ord"]} if "ord" in options else {}),
        rest="".join(f", {draft.source(x)}" for x in match.rest),
        fill=keywords({"fill": fill} if fill else {}),
        owner=draft.source(owner) if owner else "\0jax\0.scipy.stats.norm",
    )
    start, end = draft.span(root)
    changes = [(start, end, bracketed(text).encode())]
    if draft.text[start - 1 : start] + draft.text[end : end + 1] == b"()":
        changes = [(start - 1, end + 1, bracketed(bracketed(text)).encode())]
    if isinstance(root, ast.AugAssign):
        changes = [(*draft.span(root), f"{draft.source(root.target)} = {bracketed(text)}".encode())]
    elif isinstance(root, ast.Call) and (callee := _new_callee(root, text)):
        changes = [(*draft.span(root.func), callee.encode())]  # The arguments keep their layout and comments.
    return written(draft, root, [*changes, *((*_lines_of(draft, x), b"") for x in unused)])


def _kept(match: Match, fill: ast.AST | None) -> list[ast.AST]:
    indices = [x for pick in match.pick[:1] for x in ast.walk(pick) if isinstance(x, ast.Name)]
    indices = [x for x in indices if x not in set(ast.walk(match.pick[1]))]
    return [
        *match.letters.values(),
        *(match.options or {}).values(),
        *match.rest,
        *indices,
        *filter(None, [fill]),
    ]


def _lines_of(draft: Draft, statement: Any) -> tuple[int, int]:
    return draft.offset(statement.lineno), draft.offset(statement.end_lineno + 1)


def _new_callee(call: ast.Call, text: str) -> str | None:
    """Returns the function that `text` calls, if its arguments are those of `call`."""
    new = substituted(text.translate({ord(_OPEN): "(", ord(_CLOSE): ")", 0: ""}))
    if not isinstance(new, ast.Call):
        return None
    old_arguments, new_arguments = ([ast.unparse(x) for x in (*c.args, *c.keywords)] for c in (call, new))
    return text.partition("(")[0] if old_arguments == new_arguments else None


def _unused(reader: ExpressionReader, root: ast.AST, match: Match, fill: ast.AST | None) -> list[ast.AST]:
    """Returns the assignments that only the replaced expression read.

    Removing them also makes `x = softmax(x)` and then `log(x)` come out right, as `log_softmax(x)`.
    """
    draft, function = reader.draft, reader.draft.function_of(root)
    kept = {node for x in _kept(match, fill) for node in ast.walk(x)}
    replaced, unused = set(ast.walk(root)) - kept, list[ast.AST]()
    seen_through = {defined[0] for name in match.names if (defined := reader.definition(name))}
    for statement in sorted(seen_through, key=end_of, reverse=True):
        is_alone = draft.text[slice(*_lines_of(draft, statement))].strip() == draft.source(statement).encode()
        if is_alone and isinstance(statement, ast.Assign) and statement in function.body:
            targets = {
                x.id for target in statement.targets for x in ast.walk(target) if isinstance(x, ast.Name)
            }
            readers = {x for name in targets for x in reader.readers(name, statement, function)}
            if readers <= replaced:
                replaced |= set(ast.walk(statement)) - kept
                unused.append(statement)
    return unused


def written(draft: Draft, place: ast.AST, changes: Sequence[Change]) -> Draft:
    """Makes the changes, in whose text a module stands between two zero bytes. Adds the imports."""
    text = spliced(draft.text, changes).decode()
    used = {short: draft.name_for(short, place) for short in MODULES if f"\0{short}\0" in text}
    text = _with_fewest_brackets(re.sub("\0(\\w+)\0", lambda found: used[found[1]][0], text))
    draft = draft.changed([(0, len(draft.text), text.encode())])
    for short, (name, is_new) in used.items():
        draft = draft.importing(name, short, is_new)
    return draft


def _with_fewest_brackets(text: str) -> str:
    def meaning(text: str) -> str:
        return ast.dump(parse(text.replace(_OPEN, "(").replace(_CLOSE, ")").encode()))

    wanted = meaning(text)
    while found := re.search(f"{_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}", text):
        before, after = text[: found.start()], text[found.end() :]
        text = f"{before}({found[1]}){after}"
        with contextlib.suppress(SyntaxError):
            text = bare if meaning(bare := before + found[1] + after) == wanted else text
    return text


def wrapped(draft: Draft, nodes: Iterable[ast.AST], before: str, after: str) -> list[Change]:
    spans = map(draft.span, nodes)
    return [change for a, b in spans for change in ((a, a, before.encode()), (b, b, after.encode()))]
