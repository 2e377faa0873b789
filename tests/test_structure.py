import ast
import collections
import graphlib
import re

import pytest

from tests.support import ROOT, finish, start_python

SOURCES = sorted((ROOT / "stablenum").rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way_as_the_architecture_page_says():
    table = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("##")[0]
    rows = [re.findall(r"`(\w+)`", row.split("|")[1]) for row in table.splitlines() if row.startswith("| `")]
    level = {name: number for number, row in enumerate(rows) for name in row} | {"__init__": len(rows)}
    for path in SOURCES:
        home = path.relative_to(ROOT / "stablenum").parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imports(path) if name.startswith("stablenum.")} - {home}
        assert all(level[name] < level[home] for name in used), (path, used)


def test_audit_does_not_lean_on_stabilize():
    used = {name for path in (ROOT / "stablenum/_audit").glob("*.py") for name in imports(path)}
    assert used and not any(name.startswith("stablenum._stabilize") for name in used)


@pytest.mark.parametrize("private", ["jax._src", "optax._src", "chex._src"])
def test_no_private_imports(private):
    assert [path for path in SOURCES if any(name.startswith(private) for name in imports(path))] == []


def test_importing_loads_neither_flax_nor_orbax():
    code = "import sys, stablenum as sn; print({'flax', 'orbax'} & set(sys.modules), sn.linen.__name__)"
    assert finish(start_python("-c", code)).strip() == "set() stablenum.linen"


def test_no_code_path_is_the_cpus_own():
    """Most machines that run these tests have only a CPU, so what an accelerator runs must be the same."""
    allowed = {
        "_ops/shortcut.py",  # Its tests run the safe functions both ways.
        "_replay/host/kernels.py",  # Compiler flags.
        "_ranges/meter.py",  # Compiler flags.
        "_wide/run.py",  # The float64 run is on the host, whatever the step's device.
        "_wide/evaluator.py",  # This and the next read which platform's products to imitate.
        "_precision/comparison.py",
        "_selfcheck/table.py",  # It prints the platform.
        "_selfcheck/training.py",  # The size of a model.
    }
    asks = re.compile(r"""["']cpu["']|\bcpu=|\.platform\b|default_backend\(\) *(==|!=|in |not )""")
    found = {
        path.relative_to(ROOT / "stablenum").as_posix() for path in SOURCES if asks.search(path.read_text())
    }
    assert found <= allowed


def test_no_two_classes_share_a_name():
    public_twice = {"linen.py", "nnx.py", "keras.py"}  # Their classes are used as `sn.nnx.BatchNorm`.
    names = collections.Counter(
        node.name.lstrip("_")
        for path in SOURCES
        if not (path.parent.name == "stablenum" and path.name in public_twice)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_no_import_circle():
    """Imports inside a function or under TYPE_CHECKING count too."""
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in SOURCES}
    graph = {
        module: {used for name in imports(path) for used in (name, name.rpartition(".")[0])} & set(modules)
        for module, path in modules.items()
    }
    assert len(graph["stablenum._report.report"]) > 3
    graphlib.TopologicalSorter(graph).prepare()


def reads_words(source):
    """Returns the lines that test the text of a cause, a hint, a note or a whole report."""
    prose = re.compile(r"\.(cause|hint|trigger)\b(?!\.)|\bnotes?\b|\bhint\b|^str\((\w+\.)*(report|origin)\)")
    searches = ("startswith", "endswith", "find", "index", "count", "search", "match", "fullmatch")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            parts = [node.left, *node.comparators]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in searches:
            parts = [node.func.value, *node.args]
        else:
            continue
        has_words = any(isinstance(part, ast.Constant) and isinstance(part.value, str) for part in parts)
        if has_words and any(prose.search(ast.unparse(part)) for part in parts):
            yield ast.unparse(node)


def test_no_branch_depends_on_the_words_of_a_message():
    bad = '"overflow" in origin.cause; origin.hint.startswith("Use"); re.search("a", str(error.report))'
    assert len(list(reads_words(bad))) == 3
    assert [(path.name, line) for path in SOURCES for line in reads_words(path.read_text())] == []
