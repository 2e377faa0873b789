"""Runs every code block and docstring example."""

import doctest
import re

import pytest

import stablenum as sn
from tests.support import ROOT

PAGES = [page for page in sorted((ROOT / "docs").glob("*.md")) if "```python" in page.read_text()]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (sn, sn.linen, sn.nnx, sn.keras)
    for name in module.__all__
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "page"})


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/ranges.md"])
def test_a_page_shows_what_its_example_prints(page, tmp_path, monkeypatch, capsys):
    code, (shown,) = "\n".join(blocks(ROOT / page, "python")), blocks(ROOT / page, "text")
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "train.py").write_text(code)
    exec(compile(code, str(script), "exec"), {"__name__": "train"})
    assert capsys.readouterr().out == shown


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring(name):
    text = PUBLIC[name].__doc__
    assert text and (">>>" in text or isinstance(PUBLIC[name], type))
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, None)
    assert not doctest.DocTestRunner(verbose=False).run(example).failed


@pytest.mark.parametrize("name", ["overflows", "underflows", "loss_scales"])
def test_docstring_of_a_method_of_ranges(name):
    example = doctest.DocTestParser().get_doctest(getattr(sn.Ranges, name).__doc__, {}, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


def test_every_public_function_is_in_the_manual_and_the_changelog():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    functions = [name for name in sn.__all__ if name.islower()]
    assert [name for name in functions if name not in manual] == []
    assert f"## {sn.__version__}" in (ROOT / "CHANGELOG.md").read_text()
