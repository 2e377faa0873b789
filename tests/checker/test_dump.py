import errno
import importlib.machinery
import json
import os
import pathlib
import shutil
import sys
import types

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from etils import epath
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding, PartitionSpec
from orbax.checkpoint._src.path import gcs_utils

import stablenum as sn
from stablenum._dump import folders, writers
from stablenum._dump.about import About
from stablenum._dump.write import begin_dump, complete_dump, discard_dump
from tests.support import assert_close, compilations, failure, finish, four_devices, mesh, start_python

BAD = jnp.array([1.0, -1.0, 2.0, 3.0])
IMPORTS = "import sys, jax.numpy as jnp, stablenum as sn"
FIRST, FINAL = sn.Report(outputs=("out",), step=7), sn.Report(outputs=("out",), notes=("Found.",), step=7)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return failure(jnp.log, BAD, dump=tmp_path_factory.mktemp("dumps")).dump


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / written.name)


def test_every_kind_of_argument_comes_back(tmp_path):
    rest = {
        "key": jax.random.key(3, impl="rbg"),
        "halves": [jnp.ones(2, "bfloat16"), jnp.ones((), "float8_e4m3fn"), jnp.full(2, 2.0), jnp.asarray(1)],
        "host": np.arange(3.0),
        "empty": jnp.zeros((0, 2)),
        "../escape": (None, True, "text", 3, float("inf"), 2j),
        "optimizer": optax.adam(0.1).init({7: BAD}),
    }
    error = failure(lambda x, rest: jnp.log(x), BAD, rest, dump=tmp_path / "new")
    loaded = sn.load_dump(error.dump)
    assert (loaded.report, loaded.step) == (error.report, 0)
    assert repr(loaded.inputs) == repr(error.inputs)
    assert loaded.arrays["args/0"].tolist() == BAD.tolist()
    assert list(tmp_path.iterdir()) == [tmp_path / "new"]


def test_objects_with_code_need_a_template(tmp_path):
    def arguments(seed):
        state = TrainState.create(apply_fn=jnp.log, params=BAD * seed, tx=optax.sgd(0.1))
        return state, nnx.Linear(4, 1, rngs=nnx.Rngs(seed))

    def step(state, model):
        return model(state.apply_fn(state.params))

    error = failure(step, *arguments(1), dump=tmp_path)
    with pytest.raises(sn.DumpError, match="like="):
        _ = sn.load_dump(tmp_path).inputs
    with pytest.raises(sn.DumpError, match="structure"):
        sn.load_dump(tmp_path, like=((BAD,), {}))
    args, _ = sn.load_dump(tmp_path, like=(arguments(2), {})).inputs
    assert_close(args[1].kernel[...], arguments(1)[1].kernel[...])
    assert sn.diagnose(step, *args).origin.operands == error.report.origin.operands


@four_devices
@pytest.mark.slow
def test_another_process_with_fewer_devices_reproduces_the_report(tmp_path):
    x = jax.device_put(BAD, NamedSharding(mesh(), PartitionSpec("data")))
    error = failure(jnp.log, x, dump=tmp_path)
    code = f"{IMPORTS}; o = sn.diagnose(jnp.log, *sn.load_dump(sys.argv[1]).inputs[0]).origin"
    code += "; print(o.cause, o.index)"
    assert finish(start_python("-c", code, error.dump)).strip() == f"{error.report.origin.cause} (1,)"
    assert sn.load_dump(tmp_path, like=((x,), {})).inputs[0][0].sharding == x.sharding


def test_dumps_are_limited_and_never_overwritten(folder):
    errors = []
    step = sn.guard(jnp.log, dump=folder.parent, max_dumps=2, on_error=errors.append)
    for _ in range(3):
        step(2 * BAD)
    assert [error.dump and error.dump.name for error in errors] == ["step_00000000_2", "step_00000001", None]
    assert sn.load_dump(folder).arrays["args/0"][0] == 1
    assert sn.load_dump(folder.parent).step == 1


def test_a_folder_that_cannot_be_made_does_not_replace_the_error(tmp_path):
    (tmp_path / "file").touch()
    error = failure(jnp.log, BAD, dump=tmp_path / "file" / "dumps")
    assert error.dump is None and "No dump was written" in error.__notes__[0]


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folders, "_sync", full)
    assert "No space left" in failure(jnp.log, BAD, dump=tmp_path).__notes__[0]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_writer_that_is_killed_leaves_nothing_that_opens_half(tmp_path):
    """The writer ends itself at its first flush, when all files are there and none is safely on disk."""
    code = f"{IMPORTS}, os; os.fsync = lambda _: os._exit(9)"
    code += "; sn.guard(jnp.log, dump=sys.argv[1])(-jnp.ones(1))"
    with start_python("-c", code, tmp_path) as writer:
        writer.communicate(timeout=300)
    (left,) = tmp_path.iterdir()
    assert writer.returncode == 9 and left.name.startswith(".unfinished-") and (left / "arrays").is_dir()
    for path in (left, tmp_path):
        with pytest.raises(sn.DumpError):
            sn.load_dump(path)


def test_any_truncated_file_is_refused(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size]
    assert len(files) > 3
    for file in files:
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2])
        with pytest.raises(sn.DumpError, match="truncated"):
            sn.load_dump(folder)
        file.write_bytes(whole)


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 2}, "newer"), ({"format": "other"}, "not a stablenum dump")]
)
def test_a_newer_or_foreign_dump_is_refused(folder, change, message):
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(sn.DumpError, match=message):
        sn.load_dump(folder)


def begin(parent, *args):
    about = About("train", ["x"], {"budget": float("inf"), "ignore": ("loss",)})
    return begin_dump(folders.dump_folder(parent), FIRST, (args, {}), about)


class Bucket(fsspec.AbstractFileSystem):
    """Keeps the objects of gs:// in a local folder. As in a real bucket, nothing can be renamed."""

    protocol, cachable = "gs", False

    def __init__(self, root):
        super().__init__()
        self.root, self.written = root, []

    def local(self, path):
        return self.root / self._strip_protocol(os.fspath(path))

    def info(self, path, **_):
        local = self.local(path)
        kind = "directory" if local.is_dir() else "file"
        return {"name": self._strip_protocol(path), "size": local.stat().st_size, "type": kind}

    def ls(self, path, detail=True, **_):
        found = [self.info(f"{path}/{child.name}") for child in self.local(path).iterdir()]
        return found if detail else [info["name"] for info in found]

    def _open(self, path, mode="rb", **_):
        if "w" in mode:
            self.written.append(path)
        return self.local(path).open(mode)

    def makedirs(self, path, exist_ok=False):
        self.local(path).mkdir(parents=True, exist_ok=exist_ok)

    def mkdir(self, path, **_):
        self.makedirs(path, exist_ok=True)

    def _rm(self, path):
        (os.rmdir if self.isdir(path) else os.remove)(self.local(path))

    def mv(self, *_, **__):
        pytest.fail("A bucket cannot rename.")


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Replaces each client through which etils and Orbax would reach the network."""
    fake, client = Bucket(tmp_path), types.ModuleType("gcsfs")
    client.__spec__ = importlib.machinery.ModuleSpec("gcsfs", None)
    monkeypatch.setitem(sys.modules, "gcsfs", client)
    monkeypatch.setattr(epath.gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(epath.backend.fsspec_backend, "_get_filesystem", lambda _: fake)
    monkeypatch.setattr(gcs_utils, "is_hierarchical_namespace_enabled", lambda _: False)
    monkeypatch.setattr(
        gcs_utils, "get_kvstore_for_gcs", lambda path: {"driver": "file", "path": str(fake.local(path))}
    )
    return fake


@pytest.fixture(params=["local", "bucket"])
def parent(request, tmp_path):
    if request.param == "local":
        return tmp_path / "lr=0.1,layers=[4,8] *?#%41 é"
    request.getfixturevalue("bucket")
    return "gs://stand-in/run 1/dumps"


def test_a_dump_opens_at_both_stages_and_can_be_discarded(parent):
    folder = begin(parent, BAD)
    first = sn.load_dump(parent)
    assert not first.complete and "never ended" in first.report.notes[0]
    assert (first.step, first.report.outputs, first.inputs[0][0].tolist()) == (7, ("out",), BAD.tolist())
    complete_dump(folder, FINAL)
    final = sn.load_dump(folder)
    assert final.complete and final.report == FINAL and final.arrays["x"].tolist() == BAD.tolist()
    assert final.about["options"] == {"budget": "inf", "ignore": ["loss"]}
    other = begin(parent, 2 * BAD)
    discard_dump(other)
    assert list(folder.parent.iterdir()) == [folder]


def test_one_process_of_several_writes_its_own_dump(parent, monkeypatch):
    args = (
        BAD,
        jnp.arange(6, dtype="bfloat16").reshape(2, 3).T,
        jnp.ones(3, "int4"),
        jax.random.key(1),
        np.int8(3),
    )
    with monkeypatch.context() as patch:
        patch.setattr(jax, "process_count", lambda: 4)
        patch.setattr(jax, "process_index", lambda: 3)
        patch.setattr(writers, "multihost_utils", None)
        complete_dump(folder := begin(parent, *args), FINAL)
        discard_dump(begin(parent, BAD))
    assert folder.name.startswith("step_00000007_process3") and list(folder.parent.iterdir()) == [folder]
    dump = sn.load_dump(parent)
    assert (dump.report, repr(dump.inputs[0])) == (FINAL, repr(args))


def test_a_bucket_without_a_client_is_refused_before_the_first_step(monkeypatch):
    for client in ("gcsfs", "tensorflow"):
        monkeypatch.setitem(sys.modules, client, None)
    with pytest.raises(ValueError, match=r"pip install 'stablenum\[gcs\]'"):
        sn.guard(jnp.log, dump="gs://stand-in/dumps")


def test_in_a_bucket_the_manifest_comes_last_and_makes_the_dump(bucket):
    folder = failure(jnp.log, BAD, dump="gs://stand-in/dumps").dump
    assert str(folder).startswith("gs://stand-in/dumps/step_00000000_")
    names = [path.rpartition("/")[2] for path in bucket.written]
    assert (
        names[-3:] == ["manifest.json", "report.json", "manifest.json"] and "manifest.json" not in names[:-3]
    )
    (folder / "manifest.json").unlink()
    with pytest.raises(sn.DumpError, match="did not finish"):
        sn.load_dump(folder)


def test_at_every_moment_of_completion_it_is_one_stage_or_the_other(tmp_path, monkeypatch):
    folder, seen = begin(tmp_path, BAD), []
    monkeypatch.setattr(folders, "_sync", lambda _: seen.append(sn.load_dump(folder)))
    complete_dump(folder, FINAL)
    assert [(dump.complete, dump.report == FINAL) for dump in seen] == [(False, False)] * 3 + [(True, True)]


@four_devices
def test_the_first_stage_compiles_nothing_and_records_the_run(tmp_path):
    whole, rows = (NamedSharding(mesh(), PartitionSpec(*axes)) for axes in ((), ("data",)))
    args = (
        jax.device_put(np.ones((52, 3), np.float32), whole),
        jax.device_put(BAD, rows.with_memory_kind("pinned_host")),
        jax.device_put(jax.random.split(jax.random.key(0), 4), rows),
        jax.device_put(BAD, BAD.sharding.with_memory_kind("pinned_host")),
        jnp.ones(13, "int4"),
    )
    with compilations() as compiled:
        begin(tmp_path, *args)
    dump = sn.load_dump(tmp_path, like=(args, {}))
    assert compiled == [] and repr(dump.inputs[0]) == repr(args)
    assert [x.sharding for x in dump.inputs[0]] == [x.sharding for x in args]
    assert (dump.about["meshes"], dump.about["versions"]["jax"]) == ([{"data": 4}], jax.__version__)


def test_odd_arrays_and_keys_come_back(tmp_path):
    small = ("int2", "uint4", "float4_e2m1fn", "float8_e8m0fnu", "float8_e3m4", "float8_e5m2", "bool")
    args = (
        np.array(["é".encode(), b"\xff\x00a"]),
        b"\xff",
        2**128,
        np.array(["é", "\ud800"]),
        np.array(["é", "ab"], "T"),
        np.array([["é".encode(), None], [1.5, "x"]], object),
        np.array([np.arange(2), np.arange(3.0)], object),
        np.zeros((0, 2), "U3"),
        np.array(["2020-01-02"], "datetime64[D]"),
        np.ones(2, [("a", "i4"), ("b", ">f4")]),
        np.zeros(2, jax.dtypes.float0),
        [np.ones(2, jnp.dtype(name)) for name in small],
        {np.int64(3): BAD, np.int64(4): np.float32(2)},
        {np.str_("k"): BAD},
        {b"k": BAD},
        {(1, "a"): BAD},
    )
    assert repr(sn.load_dump(begin(tmp_path, *args)).inputs[0]) == repr(args)


def test_an_array_of_unknown_objects_costs_only_itself(tmp_path):
    args = BAD, np.array([object()])
    folder = begin(tmp_path, *args)
    assert list(sn.load_dump(folder).arrays) == ["args/0"]
    assert sn.load_dump(folder, like=(args, {})).inputs[0][1] is args[1]


def test_a_path_through_a_link_opens(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "a/b")
    assert isinstance(begin(tmp_path / "link/../dumps", BAD), pathlib.Path)
    assert sn.load_dump(tmp_path / "a/dumps").arrays["x"].tolist() == BAD.tolist()


def test_arrays_answer_to_the_names_in_the_report(tmp_path):
    model = nnx.Linear(4, 1, use_bias=False, rngs=nnx.Rngs(0))
    model.kernel[...] *= jnp.nan
    batch = {"a": {"b": BAD}, "a/b": 2 * BAD}
    error = failure(lambda model, batch: model(batch["a/b"]), model, batch, dump=tmp_path)
    arrays = sn.load_dump(tmp_path).arrays
    assert list(arrays) == ["args/1/a/b", "args/1/a/b (2)", "objects/0/kernel"]
    assert arrays[error.report.origin.argument] is arrays.get("model/kernel") is arrays["objects/0/kernel"]
    assert "batch/a/b" in arrays and "batch" not in arrays and len(jax.tree.leaves(arrays)) == 3


def test_a_dump_without_inputs_says_why(tmp_path):
    dump = sn.load_dump(begin_dump(tmp_path, FIRST, None, About("train", [], {})))
    assert (dump.step, dump.arrays) == (7, {})
    with pytest.raises(sn.DumpError, match="keep_inputs"):
        _ = dump.inputs


def test_the_report_opens_without_the_arrays(folder):
    shutil.rmtree(folder / "arrays")
    assert sn.load_dump(folder, arrays=False).report.origin.primitive == "log"
    with pytest.raises(sn.DumpError, match="missing"):
        sn.load_dump(folder)


@pytest.mark.parametrize("change", [('"float32"', '"float16"'), ("manifest_checksum", "manifest_checksun")])
def test_a_changed_manifest_is_refused(folder, change):
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace(*change))
    with pytest.raises(sn.DumpError, match="changed"):
        sn.load_dump(folder)


def test_foreign_folders_are_passed_over_but_a_damaged_dump_is_not(folder):
    for name in ("step_900000000", "step_900000001"):
        (folder.parent / name).mkdir()
    (folder.parent / "step_900000002").touch()
    for place in (folder.parent, folder.parent / "step_900000001"):
        (place / "manifest.json").write_text("{}")
    assert sn.load_dump(folder.parent).step == 0
    (begin(folder.parent, BAD) / "manifest.json").write_text("{")
    with pytest.raises(sn.DumpError, match="step_00000007 is truncated"):
        sn.load_dump(folder.parent)


@pytest.mark.parametrize("url", ["nowhere://b/d", "s3://b/d", "gs://", "gs://b/d#1", "gs://b/[4]", "gs:/b/d"])
def test_a_url_that_cannot_hold_dumps_is_named(url, bucket):
    for use in (sn.load_dump, lambda url: sn.guard(jnp.log, dump=url)):
        with pytest.raises(ValueError, match="cannot hold dumps") as caught:
            use(url)
        assert url in str(caught.value)
