"""The text of one source file as it is being edited, and the link from compiled code back to that text."""

from __future__ import annotations

import ast
import collections
import contextlib
import dataclasses
import difflib
import dis
import functools
import linecache
import pathlib
import re
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import CodeType
from typing import Any

from stablenum._jaxpr.source import module_of

Key = tuple[str, int]  # A function's qualified name, and how many before it in the file have the same.
Change = tuple[int, int, bytes]  # The bytes from one offset to another, and what replaces them.
Point = tuple[int, int]  # A line and a column, as `ast` counts them.
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
MODULES = {"jax": "jax", "jnp": "jax.numpy", "sn": "stablenum"}


@dataclasses.dataclass(frozen=True)
class Draft:
    """A file with the edits so far. Its text is UTF-8, since Python counts columns in those bytes.

    Attributes:
      original: the text from which the user's functions were compiled.
      takes_diff: whether that text is in a file of the user's, which has not changed since.
      modules: the modules that the edits use, each by the name that they use for it.
      stabilized: the functions that have been given the decorator `stabilize`.
    """

    path: str
    original: bytes
    text: bytes
    takes_diff: bool
    modules: frozenset[tuple[str, str]] = frozenset()
    stabilized: frozenset[Key] = frozenset()

    @classmethod
    def of(cls, code: CodeType) -> Draft | None:
        """Returns None if the text from which `code` was compiled is gone."""
        path = code.co_filename
        remembered = "".join(linecache.getlines(path)).encode()  # It holds a notebook's cells too.
        for is_file, read in ((True, pathlib.Path(path).read_bytes), (False, lambda: remembered)):
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                (text := read()).decode()
                draft = cls(path, text, text, is_file and module_of(path) is None)
                if key := draft.key_of(code):
                    has_moved = draft.codes[key].co_firstlineno != code.co_firstlineno
                    return dataclasses.replace(draft, takes_diff=False) if has_moved else draft
        return None

    # Compiled code.

    @functools.cached_property
    def codes(self) -> Mapping[Key, CodeType]:
        return _compiled(self.path, self.text)

    def key_of(self, code: CodeType) -> Key | None:
        """Finds a function that was compiled from this text or from the original."""
        for codes in (self.codes, _compiled(self.path, self.original)):
            named = (key for key in codes if key[0] == code.co_qualname)
            if alike := [key for key in named if _contents(codes[key]) == _contents(code)]:
                return min(alike, key=lambda key: abs(codes[key].co_firstlineno - code.co_firstlineno))
        return None

    def edited_code(self, code: CodeType) -> CodeType | None:
        """Returns what takes the place of one of the user's functions, if the edits change it."""
        key = self.key_of(code)
        return self.codes[key] if key and (self.is_outdated(code) or key in self.stabilized) else None

    def is_outdated(self, code: CodeType) -> bool:
        key = self.key_of(code)
        return key is not None and key in self.codes and _contents(self.codes[key]) != _contents(code)

    def expression_at(self, code: CodeType, address: int) -> ast.AST | None:
        """Returns the call or the operator that an instruction stands for."""
        first, last, start, end = list(code.co_positions())[address // 2]
        if (key := self.key_of(code)) not in self.codes or None in (first, last, start, end):
            return None
        shift = _last_line(self.codes[key]) - _last_line(code)  # type: ignore[index]
        ending = self._by_end[last + shift, end]  # type: ignore[operator,index]
        # Python puts the start of a method call that spans lines at the method's name.
        exact = (node for node in ending if (node.lineno - shift, node.col_offset) == (first, start))
        return next(exact, None) or next((node for node in ending if isinstance(node, ast.Call)), None)

    # The syntax tree.

    @functools.cached_property
    def tree(self) -> ast.Module:
        return parse(self.text)

    @functools.cached_property
    def _parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    @functools.cached_property
    def _by_end(self) -> dict[Point, list[Any]]:
        found = collections.defaultdict(list)
        for node in self._parents:
            if isinstance(node, (ast.Call, ast.BinOp, ast.UnaryOp, ast.AugAssign)):
                found[end_of(node)].append(node)
        return found

    def __contains__(self, node: ast.AST) -> bool:
        return node in self._parents

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yields the nodes that enclose `node`, innermost first."""
        while node in self._parents:
            yield (node := self._parents[node])

    def function_of(self, node: ast.AST) -> Any:
        return next((outer for outer in self.around(node) if isinstance(outer, FUNCTIONS)), None)

    @functools.cached_property
    def _lines(self) -> list[bytes]:
        return self.text.splitlines(keepends=True)

    def offset(self, line: int, column: int = 0) -> int:
        return sum(map(len, self._lines[: line - 1])) + column

    def span(self, node: Any) -> tuple[int, int]:
        return self.offset(*start_of(node)), self.offset(*end_of(node))

    def source(self, node: ast.AST) -> str:
        """Returns a node as the user wrote it. One that we made up has no position."""
        return self.text[slice(*self.span(node))].decode() if node in self else ast.unparse(node)

    # Edits.

    def changed(self, changes: Iterable[Change]) -> Draft:
        return dataclasses.replace(self, text=spliced(self.text, changes))

    def line_before(self, node: Any, text: str) -> Change:
        """Returns the change that puts a line before a statement, with its indentation."""
        at = self.offset(node.lineno)
        return at, at, self.text[at : at + node.col_offset] + text.encode() + self._newline

    @property
    def _newline(self) -> bytes:
        return self._lines[0][len(self._lines[0].rstrip(b"\r\n")) :] or b"\n"

    @functools.cached_property
    def imported(self) -> dict[str, str]:
        """For each name that an import binds anywhere in the file, what it stands for."""
        return dict(_imports(ast.walk(self.tree)))

    def name_for(self, short: str, node: ast.AST) -> tuple[str, bool]:
        """Returns how code at `node` can spell one of `MODULES`, and whether that takes a new import."""
        module, scopes = (
            MODULES[short],
            [outer for outer in self.around(node) if isinstance(outer, FUNCTIONS)],
        )
        visible = (each for each in self._parents if self.function_of(each) in (None, *scopes))
        known = {value: name for name, value in _imports(visible)}
        if module in known:
            return known[module], False
        is_bound = any(short in _names_bound(each) for each in self._parents)
        if is_bound and self.imported.get(short) != module:
            return module, module.partition(".")[0] not in known
        # A notebook has its imports in another cell.
        is_read = any(isinstance(each, ast.Name) and each.id == short for each in self._parents)
        return short, is_bound or not is_read

    def importing(self, name: str, short: str, is_new: bool) -> Draft:
        module = MODULES[short] if "." not in name else "jax"
        name = name.partition(".")[0]
        draft = dataclasses.replace(self, modules=self.modules | {(name, module)})
        if not is_new:
            return draft
        statement = f"import {module}" + f" as {name}" * (name != module)
        body = self.tree.body
        is_import = [isinstance(each, (ast.Import, ast.ImportFrom)) for each in body]
        first = is_import.index(True) if any(is_import) else int(ast.get_docstring(self.tree) is not None)
        after = is_import.index(False, first)  # There is one, since the file defines a function.
        start = min(each.lineno for each in (body[after], *getattr(body[after], "decorator_list", ())))
        at = self.offset(end_of(body[after - 1])[0] + 1 if after else start)
        return draft.changed([(at, at, statement.encode() + self._newline)])

    def diff(self) -> str:
        """Its path is relative to the working directory, or for a file elsewhere to the file's own folder."""
        path, here = pathlib.Path(self.path).absolute(), pathlib.Path.cwd()
        name = path.relative_to(here if path.is_relative_to(here) else path.parent).as_posix()
        old, new = (re.findall(r"[^\n]*\n|[^\n]+", text.decode()) for text in (self.original, self.text))
        ending = "\t" * (" " in name)  # It tells `patch` where the name ends.
        lines = difflib.unified_diff(old, new, f"a/{name}{ending}", f"b/{name}{ending}", n=1)
        return "".join(
            line if line[-1] == "\n" else f"{line}\n\\ No newline at end of file\n" for line in lines
        )


def start_of(node: Any) -> Point:
    return node.lineno, node.col_offset


def end_of(node: Any) -> Point:
    return node.end_lineno, node.end_col_offset


def spliced(text: bytes, changes: Iterable[Change]) -> bytes:
    for start, end, new in sorted(changes, reverse=True):
        text = text[:start] + new + text[end:]
    return text


def parse(text: bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # The user has seen the file's warnings already.
        return ast.parse(text)


@functools.lru_cache(maxsize=16)
def _compiled(path: str, text: bytes) -> dict[Key, CodeType]:
    with warnings.catch_warnings(action="ignore"):
        waiting = [compile(text, path, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)]
    found, counts = {}, collections.Counter[str]()
    while waiting:
        code = waiting.pop()
        found[code.co_qualname, counts[code.co_qualname]] = code
        counts[code.co_qualname] += 1
        waiting += [inner for inner in reversed(code.co_consts) if isinstance(inner, CodeType)]
    return found


def _ends(code: CodeType) -> set[Point]:
    return {(last, end) for _, last, _, end in code.co_positions() if last and end}


def _last_line(code: CodeType) -> int:
    return max(_ends(code), default=(0, 0))[0]


@functools.lru_cache(maxsize=1024)
def _contents(code: CodeType) -> Hashable:
    """Stands for a function's text, wherever in the file that is.

    The bytecode would not do: since Python 3.12 it depends on which names the rest of the file imports.
    """
    last = _last_line(code)
    return (
        frozenset((line - last, column) for line, column in _ends(code)),
        code.co_names,
        code.co_varnames,
        tuple(_contents(x) if isinstance(x, CodeType) else repr(x) for x in code.co_consts),
        tuple(
            x.argrepr for x in dis.get_instructions(code) if x.opname.endswith("_OP") or "FAST" in x.opname
        ),
    )


def _imports(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, str]]:
    for node in nodes:
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            if isinstance(node, ast.ImportFrom):
                yield alias.asname or alias.name, f"{node.module}.{alias.name}"
            else:
                root = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (root, root)


def _names_bound(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [] if isinstance(node.ctx, ast.Load) else [node.id]
    if isinstance(node, ast.arg):
        return [node.arg]
    return [node.name] if isinstance(node, (ast.FunctionDef, ast.ClassDef)) else list(dict(_imports([node])))
