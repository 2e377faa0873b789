import errno
import json
import shutil
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding, PartitionSpec

import stablenum as sn
from stablenum._dump import dump
from tests.support import assert_close, failure, finish, four_devices, mesh, start_python

BAD = jnp.array([1.0, -1.0, 2.0, 3.0])
IMPORTS = "import sys, jax.numpy as jnp, stablenum as sn"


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

    monkeypatch.setattr(dump, "_sync", full)
    assert "No space left" in failure(jnp.log, BAD, dump=tmp_path).__notes__[0]
    assert not list(tmp_path.iterdir())


def test_a_writer_that_is_killed_leaves_nothing_that_opens_half(tmp_path):
    code = f"{IMPORTS}; step = sn.guard(lambda x, big: jnp.log(x), dump=sys.argv[1])"
    code += "; step(-jnp.ones(1), jnp.sin(jnp.arange(2e7)))"
    with start_python("-c", code, tmp_path) as writer:
        while writer.poll() is None and not list(tmp_path.glob("*/arrays*")):
            time.sleep(0.005)
        writer.kill()
    (left,) = tmp_path.iterdir()
    if left.name.startswith("step_"):
        assert sn.load_dump(left).arrays["args/1"].shape == (20_000_000,)
    else:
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
