"""What released versions stored must keep opening. The fixtures are never regenerated."""

import json
import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import stablenum as sn
from tests.support import ROOT, assert_close

FIXTURES = ROOT / "tests/fixtures/0.1"
TX = optax.chain(sn.record_health("g"), sn.skip_nonfinite(optax.trace(0.5), patience=0), sn.zero_nonfinite())
TEMPLATE = {"optimizer": TX.init({"w": jnp.zeros(2)}), "stats": sn.init_batch_stats(2)}


def from_orbax():
    with ocp.PyTreeCheckpointer() as checkpointer:
        restore_args = ocp.checkpoint_utils.construct_restore_args(TEMPLATE)
        return checkpointer.restore(FIXTURES / "orbax", item=TEMPLATE, restore_args=restore_args)


def from_msgpack():
    return flax.serialization.from_bytes(TEMPLATE, (FIXTURES / "states.msgpack").read_bytes())


def from_dump():
    (stats, optimizer, _), _ = sn.load_dump(FIXTURES / "states").inputs
    return {"optimizer": optimizer, "stats": stats}


@pytest.mark.parametrize("read", [from_orbax, from_msgpack, from_dump])
def test_states(read):
    """They saw the gradients [3, 4] and then [6, NaN]."""
    stored = read()
    health, skipping, zeroing = stored["optimizer"]
    assert (type(health), type(skipping), type(zeroing)) == (
        sn.HealthState,
        sn.SkipNonfiniteState,
        sn.ZeroNonfiniteState,
    )
    metrics = sn.health(stored["optimizer"])
    keys = (
        "g/steps",
        "g/first_bad_step",
        "g/w/norm",
        "g/w/nonfinite",
        "skip_nonfinite/total_skips",
        "skip_nonfinite/stalled",
    )
    assert_close([metrics[key] for key in keys], [2, 1, 6, 1, 1, True])
    assert type(stored["stats"]) is sn.BatchStats
    assert_close(stored["stats"], sn.BatchStats(jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0])))
    assert TX.update({"w": jnp.ones(2)}, stored["optimizer"])[0]["w"].tolist() == [2.5, 3]


def test_dump():
    dump = sn.load_dump(FIXTURES / "step_00000007")
    (params, batch), kwargs = dump.inputs
    assert (dump.step, params["w"].tolist(), batch["x"].tolist(), kwargs) == (
        7,
        [1, 2],
        [4, -1],
        {"rate": 0.5},
    )
    assert jnp.issubdtype(batch["key"].dtype, jax.dtypes.prng_key)
    assert (dump.report.origin.cause, dump.report.origin.operands) == ("sqrt of a negative number", (-1,))


def test_report_opens_whole():
    data = json.loads((FIXTURES / "step_00000007/report.json").read_text())
    assert (
        data["masked"]
        and sn.Report.from_dict(data).to_dict().items()
        >= (data | {"format_version": sn.Report().to_dict()["format_version"]}).items()
    )


def test_dump_of_an_nnx_module():
    with pytest.raises(sn.DumpError, match="Flax NNX object"):
        _ = sn.load_dump(FIXTURES / "nnx").inputs
    template = sn.nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    (model, x), _ = sn.load_dump(FIXTURES / "nnx", like=((template, jnp.zeros((1, 2))), {})).inputs
    assert (model.mean[...].tolist(), model.scale[...].tolist(), x.tolist()) == ([1, 2], [5, 6], [[4, -1]])


def test_pickled_error_and_origin():
    error, origin = (pickle.loads((FIXTURES / f"{name}.pickle").read_bytes()) for name in ("error", "origin"))
    assert (type(error), type(error.report), type(origin)) == (sn.NonFiniteError, sn.Report, sn.Origin)
    assert (error.step, error.inputs, error.dump, error.report.outputs) == (3, None, None, ("out",))
    for found in (error.report.origin, origin):
        assert (found.source, found.operands, found.stack[0].line) == ("return jnp.sqrt(x)", (-1,), 3)
        assert "sqrt of a negative number" in str(sn.Report(origins=(found,)))


@pytest.mark.parametrize("stage", ["begun", "complete"])
def test_dump_in_two_stages(stage):
    dump = sn.load_dump(FIXTURES.with_name("0.2") / stage)
    (params, batch), kwargs = dump.inputs
    assert (dump.step, dump.complete, params["w"].tolist(), kwargs) == (
        7,
        stage == "complete",
        [1, 2],
        {"rate": 0.5},
    )
    assert (dump.arrays["batch/x"].tolist(), batch["text"].tolist()) == ([4, -1], ["é".encode()])
    assert (batch["tags"].tolist(), batch["small"].dtype, batch["small"].tolist()) == (
        ["a", None],
        "int4",
        [-3],
    )
    assert (dump.about["step_name"], dump.about["meshes"]) == ("step", [{"data": 2}])
    if dump.complete:
        assert (dump.report.origin.cause, dump.report.origin.operands) == ("sqrt of a negative number", (-1,))
    else:
        assert dump.report.origin is None and "never ended" in dump.report.notes[0]


def test_dump_of_one_process_of_several():
    dump = sn.load_dump(FIXTURES.with_name("0.3") / "one_process")
    (x, small), _ = dump.inputs
    assert (dump.step, x.tolist(), small.dtype, small.tolist()) == (7, [[1, 2], [3, -4]], "int4", [-3])


def test_a_report_with_examples_a_history_and_a_steering_nan():
    """Its first output doubled in each of the steps from 100 to 119."""
    folder = FIXTURES.with_name("0.2")
    data = json.loads((folder / "why.json").read_text())
    error, history = pickle.loads((folder / "why.pickle").read_bytes())
    for report in (sn.Report.from_dict(data), error.report):
        assert report.to_dict().items() >= data.items()
        assert (report.examples, report.steered[0].cause) == ((2,), "log of a negative number")
        assert report.history == history
    assert (history.steps, history.grew) == (tuple(range(100, 120)), ("out/0",))
    assert history.magnitudes["out/0"] == tuple(2.0**n for n in range(1, 21))


def test_reports_with_a_patch_and_a_spike():
    folder = FIXTURES.with_name("0.3")
    error, warning = pickle.loads((folder / "reports.pickle").read_bytes())
    assert (type(error), type(warning)) == (sn.NonFiniteError, sn.SpikeWarning)
    for name, pickled, words in (
        ("patch", error, ("This edit was tried", "+    return sn.safe_norm(x * w, axis=1).mean()")),
        ("spike", warning, ("the loss rose to 9.526e8", "row 1 of x")),
    ):
        data = json.loads((folder / f"{name}.json").read_text())
        for report in (sn.Report.from_dict(data), pickled.report):
            assert report.to_dict().items() >= data.items()
            assert all(part in str(report) for part in words)


def keys_in(data, path=""):
    if isinstance(data, list):
        return {key for item in data for key in keys_in(item, path)}
    pairs = data.items() if isinstance(data, dict) else ()
    return {path, *(key for name, value in pairs for key in keys_in(value, f"{path}/{name}"))}


@pytest.mark.parametrize("name", ["audit", "ranges"])
def test_json_that_only_the_user_reads_keeps_its_keys(name):
    def loss(errors, weights):
        return (errors * weights).sum() / weights.sum()

    stored = json.loads((FIXTURES.with_name("0.2") / f"{name}.json").read_text())
    today = getattr(sn, name)(loss, jnp.array([0.5, -1.5]), jnp.array([2.0, 0.5])).to_dict()
    stored.pop("tried", None)  # Its keys are words.
    assert today["format_version"] == stored["format_version"] and keys_in(today) >= keys_in(stored)


def test_the_json_of_precision_keeps_its_keys():
    stored = json.loads((FIXTURES.with_name("0.3") / "precision.json").read_text())
    today = sn.precision(lambda x: 1 - jnp.exp(-x), jnp.float32(1e-8)).to_dict()
    assert today["format_version"] == stored["format_version"] and keys_in(today) >= keys_in(stored)
    assert (today["errors"], today["origins"][0]["kind"]) == (stored["errors"], stored["origins"][0]["kind"])
