import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stablenum.__main__ import main
from tests.support import ROOT, failure, finish, start_python

HOSTILE = "<img>\x1b[2J\nforged"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    batch = {
        "x": jnp.array([-1.0, 4.0]),
        "half": jnp.array([jnp.nan, 2, -jnp.inf, 3], "bfloat16"),
        "ids": jnp.array([2**31 - 1, 0]),
        "complex": jnp.array([3 + 4j]),
        "empty": jnp.zeros(0),
        "key": jax.random.key(0),
        HOSTILE: np.array([True]),
    }
    return failure(lambda batch: jnp.log(batch["x"]), batch, dump=tmp_path_factory.mktemp("dumps")).dump


def shown(capsys, *arguments):
    assert main(["show", *map(str, arguments)]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("form", [(), ("--html",), ("--json",)])
def test_each_form_has_the_report_the_run_and_the_arrays_as_mere_text(folder, capsys, form):
    out = shown(capsys, folder, *form)
    wanted = (
        "log of a negative number",
        jax.__version__,
        jax.devices()[0].device_kind,
        "batch/half",
        "forged",
    )
    assert [text for text in wanted if text not in out] == []
    assert out.replace("\n", "").isprintable() and "\nforged" not in out
    assert ("<img>" in out) == (form != ("--html",))


def test_ranges_and_counts(folder, capsys):
    rows = json.loads(shown(capsys, folder, "--json"))["arrays"]
    assert {
        row["name"].removeprefix("batch/"): (row["min"], row["max"], row["nonfinite"]) for row in rows
    } == {
        "x": (-1, 4, 0),
        "half": (2, 3, 2),
        "ids": (0, 2**31 - 1, 0),
        "complex": (5, 5, 0),
        "empty": (None, None, 0),
        "key": (None, None, None),
        HOSTILE: (1, 1, 0),
    }


def test_a_damaged_dump_gives_one_line_and_its_report_can_still_be_shown(folder, tmp_path, capsys):
    copy = shutil.copytree(folder, tmp_path / HOSTILE, ignore=shutil.ignore_patterns("d"))
    assert main(["show", str(copy)]) == 1
    out, err = capsys.readouterr()
    assert not out and "missing or changed" in err and err[:-1].isprintable()
    assert "log of a negative number" in shown(capsys, copy, "--no-arrays")


@pytest.mark.parametrize("arguments", [[], ["show"], ["show", "x", "--json", "--html"]])
def test_misuse_gives_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.slow
def test_as_a_module_on_a_dump_that_records_no_versions():
    out = finish(start_python("-m", "stablenum", "show", ROOT / "tests/fixtures/0.1/step_00000007"))
    assert "sqrt of a negative number" in out and "args/1/x" in out and "not recorded" in out
