"""Runs every code block and docstring example."""

import doctest
import re
import subprocess
import sys

import pytest

import stablenum as sn
from tests import pages
from tests.support import ROOT

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [page for page in MANUAL if "```python" in page.read_text()]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (sn, sn.linen, sn.nnx, sn.keras)
    for name in module.__all__
}


def words_and_numbers(text):
    """Digits after a decimal point, and errors as small as rounding, differ from one machine to the next."""
    parts = re.split(r"(\d+\.\d+(?:e[-+]?\d+)?|\d+e[-+]?\d+)", " ".join(text.split()))
    return parts[::2], list(map(float, parts[1::2]))


@pytest.mark.slow
@pytest.mark.examples
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_shows_all_that_its_code_prints(page):
    text = page.read_text()
    for printed, shown in zip(pages.outputs(text), [*pages.shown(text), ""], strict=True):
        (words, numbers), (shown_words, shown_numbers) = map(words_and_numbers, (printed, shown))
        assert words == shown_words
        assert numbers == pytest.approx(shown_numbers, rel=0.1, abs=2e-6)


@pytest.mark.slow
def test_the_readme_shows_what_stablenum_run_prints(tmp_path):
    text = (ROOT / "README.md").read_text()
    (tmp_path / "train.py").write_text(pages.BLOCK.search(text)[2])
    command = [sys.executable, "-m", "stablenum", "run", "train.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    printed = re.sub(r"stablenum: searching for .*\n", "", printed)  # On a slow machine.
    assert words_and_numbers(printed)[0] == words_and_numbers(text.split("```console")[1].split("```")[0])[0]


def test_the_readme_has_the_figures_of_the_performance_page():
    readme, page = ((ROOT / name).read_text() for name in ("README.md", "docs/performance.md"))
    tools = "`guard`", "`jax_debug_nans` and `jax_debug_infs`", "`checkify`", "`chex.chexify`"
    rows = (page.split(f"\n| {tool} |")[1].split("\n")[0] for tool in tools)
    assert " | ".join(" / ".join(re.findall(r"([\d.]+) \(", row)) for row in rows) in readme


@pytest.mark.slow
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
