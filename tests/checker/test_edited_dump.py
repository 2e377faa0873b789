"""A dump whose checksums are right can still hold anything."""

import base64
import copy
import dataclasses
import enum
import importlib.util
import io
import json
import os
import shutil
import sys
import tracemalloc
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablenum as sn
from stablenum.__main__ import main
from stablenum._dump import folders, manifest
from stablenum._dump.about import About
from stablenum._dump.write import begin_dump
from stablenum._report.validation import check_json
from tests.support import ROOT

REPORT = json.loads((ROOT / "tests/fixtures/0.2/why.json").read_text())
ARRAY = {"kind": "array", "path": "x", "numpy": True, "weak": False, "dtype": "float32"}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    inputs = (np.zeros(3, np.float32),), {}
    return begin_dump(
        tmp_path_factory.mktemp("dumps"), sn.Report.from_dict(REPORT), inputs, About("f", [], {})
    )


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "dump")


def edit(folder, change):
    contents = json.loads((folder / "manifest.json").read_text())
    change(contents)
    manifest.write(folder, contents)
    return folder


def arguments(contents):
    return contents["inputs"]["items"][0]["items"]


def with_argument(folder, entry, leaves=1):
    def change(contents):
        arguments(contents).append(entry)
        contents["paths"] += ["added"] * leaves

    return edit(folder, change)


def places(data, path=()):
    """Yields the path of every value, and of the first item of each list."""
    items = data.items() if isinstance(data, dict) else enumerate(data[:1] if isinstance(data, list) else ())
    for key, value in items:
        yield (*path, key), value
        yield from places(value, (*path, key))


def replaced(data, path, value):
    inner = data = copy.deepcopy(data)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    return data


def of_another_type(value):
    if value is None or value == "nan":
        return [[[None]]]
    return [[[None]], 7 if isinstance(value, str) else "<b>"]


def test_every_field_of_a_report_is_checked():
    cases = [(path, x) for path, value in places(REPORT) for x in of_another_type(value) if path != ("ok",)]
    assert len(cases) > 150
    for path, value in cases:
        with pytest.raises(ValueError, match=str(path[0])):
            sn.Report.from_dict(replaced(REPORT, path, value))


def test_every_field_of_a_manifest_is_checked(folder):
    whole = json.loads((folder / "manifest.json").read_text())
    del whole["first_report"]["origins"][0], whole["first_report"]["masked"][0], whole["manifest_checksum"]
    cases = [
        path for path, _ in places(whole) if path[0] != "first_report" and "jax_options" not in path[:-1]
    ]
    assert len(cases) > 40
    for path in cases:
        manifest.write(folder, replaced(whole, path, [[None]]))
        with pytest.raises(sn.DumpError):
            sn.load_dump(folder, arrays=False)


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Later:
    pair: tuple[int, str]
    colour: Colour = Colour.RED
    mode: Literal["a", 1] | None = None


@pytest.mark.parametrize(
    "wrong",
    [{"pair": [1]}, {"pair": [True, ""]}, {"pair": [1.0, ""]}, {"colour": "blue"}, {"mode": True}],
)
def test_the_fields_of_any_dataclass_are_checked(wrong):
    right = {"pair": [1, "a"], "colour": "red", "mode": 1}
    check_json([right], tuple[Later, ...], __name__)
    with pytest.raises(TypeError, match=f"'1/{next(iter(wrong))}"):
        check_json([right, right | wrong], tuple[Later, ...], __name__)


@pytest.mark.parametrize(
    "history",
    [
        {"steps": [0, 1], "magnitudes": {"w": [1]}, "began": {}},
        {"steps": [0, 1], "magnitudes": {"w": [1, 9]}, "began": {"v": 0}},
        {"steps": [0, 1], "magnitudes": {"w": [1, 9]}, "began": {"w": 5}},
        {"steps": [0, 1], "magnitudes": {"w": [0, 9]}, "began": {"w": 0}},
        {"steps": [0, 10**400], "magnitudes": {"w": [1, 9]}, "began": {}},
        {"steps": [1, 1], "magnitudes": {"w": [1, 9]}, "began": {}},
    ],
)
def test_a_history_that_could_not_be_printed_is_refused(folder, history):
    with pytest.raises(sn.DumpError, match="history"):
        sn.load_dump(edit(folder, lambda contents: contents["first_report"].update(history=history)))


@dataclasses.dataclass
class Plain:
    x: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    x: int


def node(name, module=__name__):
    return {"kind": "node", "module": module, "name": name, "fields": ["x"], "items": [3]}


def test_only_a_registered_dataclass_is_built(folder):
    assert sn.load_dump(with_argument(folder, node("Registered"))).inputs[0][1] == Registered(3)
    with pytest.raises(sn.DumpError, match="Plain, which a dump cannot rebuild"):
        _ = sn.load_dump(with_argument(folder, node("Plain"))).inputs


@pytest.mark.parametrize(("module", "name"), [("lazy", "Anything"), ("holder", "lazy"), ("holder", "lazy.X")])
def test_a_lazy_module_is_not_run(folder, tmp_path, monkeypatch, module, name):
    (source := tmp_path / "lazy.py").write_text("open(__file__ + '.ran', 'w').close()")
    spec = importlib.util.spec_from_file_location("lazy", source)
    spec.loader = importlib.util.LazyLoader(spec.loader)
    lazy = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(lazy)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lazy", lazy)
        patch.setitem(sys.modules, "holder", type("holder", (), {"lazy": lazy}))
        sn.load_dump(with_argument(folder, node(name, module)))
    assert not (tmp_path / "lazy.py.ran").exists()
    assert lazy.__name__ and (tmp_path / "lazy.py.ran").exists()


def npy_without_values(count):
    header = {"descr": "<f4", "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    return base64.b64encode(stream.getvalue()).decode()


@pytest.mark.parametrize(
    "entry",
    [
        pytest.param({"shape": [10**8]}, id="no data"),
        pytest.param({"shape": []}, id="a scalar with no data"),
        pytest.param({"shape": [3], "key": "a0"}, id="another array's data"),
        pytest.param({"shape": [10**8], "key": "a1"}, id="a key that is not stored"),
        pytest.param({"shape": [0], "dtype": "O"}, id="objects"),
        pytest.param({"shape": [0, -1]}, id="a negative size"),
        pytest.param({"npy": npy_without_values(10**8)}, id="a header with no values"),
        pytest.param({"strings": ["a" * 10**4] + [""] * 10**4}, id="padding"),
        pytest.param({"strings": [1, {}]}, id="no text"),
        pytest.param(
            {"objects": {"kind": "list", "items": [1]}, "shape": [10**8], "text": False}, id="one object"
        ),
    ],
)
def test_an_array_that_the_files_do_not_hold_is_refused_before_memory_is_taken(folder, entry):
    with_argument(folder, ARRAY | entry)
    tracemalloc.start()
    try:
        with pytest.raises(sn.DumpError, match="damaged"):
            sn.load_dump(folder)
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("change", [{"shape": [4]}, {"dtype": "int32"}])
def test_an_array_must_be_what_the_manifest_says(folder, change, capsys):
    edit(folder, lambda contents: arguments(contents)[0].update(change))
    assert main(["show", str(folder)]) == 1 and "not those that the manifest" in capsys.readouterr().err


@pytest.mark.parametrize("field", ["shape", "chunks"])
def test_a_checkpoint_that_claims_more_than_its_files_can_hold_is_refused(tmp_path, field):
    """Brackets in the path have Orbax write plain Zarr files, which are easy to edit."""
    folder = begin_dump(tmp_path / "[a]", sn.Report(step=0), ((jnp.ones(3),), {}), About("f", [], {}))
    zarr = folder / "arrays/a0/.zarray"
    zarr.write_text(json.dumps(json.loads(zarr.read_text()) | {field: [10**8]}))

    def change(contents):
        contents["checksums"] = manifest.array_checksums(folder)
        arguments(contents)[0]["shape"] = [10**8 if field == "shape" else 3]

    with pytest.raises(sn.DumpError, match="cannot hold"):
        sn.load_dump(edit(folder, change))


def test_a_real_array_of_zeros_opens_however_well_it_compresses(tmp_path):
    folder = begin_dump(tmp_path, sn.Report(step=0), ((np.zeros(2**25, np.float32),), {}), About("f", [], {}))
    assert sn.load_dump(folder).inputs[0][0].shape == (2**25,)


def test_no_file_outside_the_dump_is_read(folder):
    (outside := folder.parent / "outside").write_text("text")
    for name in ("../outside", str(outside)):
        edit(folder, lambda contents, name=name: contents.update(checksums={name: folders.checksum(outside)}))
        with pytest.raises(sn.DumpError, match="no name of a file"):
            sn.load_dump(folder)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("name", ["manifest.json", "arrays/_METADATA"])
def test_a_pipe_in_place_of_a_file_is_not_waited_for(folder, name):
    (folder / name).unlink()
    os.mkfifo(folder / name)
    with pytest.raises(sn.DumpError, match=name):
        sn.load_dump(folder)


def test_arrays_with_one_path_all_get_a_name(folder):
    entries = [ARRAY | {"shape": [0], "path": path} for path in ("x", "x (2)", "x", "x")]
    dump = sn.load_dump(with_argument(folder, {"kind": "list", "items": entries}, leaves=4))
    assert list(dump.arrays) == ["args/0", "x", "x (2)", "x (3)", "x (4)"]


def test_text_from_a_dump_stays_text_in_an_error(folder):
    with pytest.raises(sn.DumpError) as caught:
        _ = sn.load_dump(with_argument(folder, node("\x1b[2J"))).inputs
    assert str(caught.value).isprintable()
