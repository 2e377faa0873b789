"""The budget, the progress display and the second run."""

import itertools
import threading

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import stablenum as sn
from stablenum._guard import evidence
from stablenum._guard.runner import Runner
from stablenum._replay import clock
from stablenum._replay.findings import HostFindings
from stablenum._replay.host.operations import HostOperations
from tests.support import compilations, failure, four_devices, mesh

BAD = jnp.array([1.0, -4.0])


def root(x):
    return jnp.sqrt(x)


@pytest.fixture
def release():
    """Stands for a compiler that does not come back until the test is over."""
    event = threading.Event()
    yield event
    event.set()


def test_the_inputs_are_saved_before_anything_is_compiled(tmp_path, monkeypatch, capsys):
    guarded, seen = sn.guard(jax.jit(lambda x: jnp.arccosh(x), donate_argnums=0), dump=tmp_path), []
    good, bad = jnp.ones(11), jnp.zeros(11)
    guarded(good)

    def begin(*args, begin=evidence.begin_dump):
        seen.extend((folder := begin(*args), list(compiled), capsys.readouterr().err))
        assert sn.load_dump(folder).inputs[0][0].tolist() == [0] * 11
        return folder

    monkeypatch.setattr(evidence, "begin_dump", begin)
    with compilations() as compiled, pytest.raises(sn.NonFiniteError) as caught:
        guarded(bad)
    assert seen[:2] == [caught.value.dump, []] and "step 1 went bad in out" in seen[2]
    assert sn.load_dump(tmp_path).report.origin.primitive == "acosh"


def test_a_meant_infinity_writes_no_dump(tmp_path, capsys):
    sn.guard(lambda x: jnp.where(x < 0, jnp.inf, 2 * x), dump=tmp_path)(BAD)
    assert (list(tmp_path.iterdir()), capsys.readouterr().err) == ([], "")


def test_a_budget_ends_a_search_that_hangs(release, monkeypatch):
    monkeypatch.setattr(HostOperations, "go", lambda self: release.wait())
    error = failure(root, BAD, budget=0.05)
    assert (error.report.outputs, error.report.origin, error.inputs[0][0].tolist()) == (
        ("out",),
        None,
        [1, -4],
    )
    assert "budget of 0.05 s" in error.report.notes[0]


def test_a_budget_that_ends_late_keeps_the_origin(monkeypatch, tmp_path):
    def late(self):
        raise clock.OutOfTime

    monkeypatch.setattr(HostFindings, "masked", late)
    report = failure(root, BAD, budget=600, dump=tmp_path).report
    assert report.origin.operands == (-4,) and "looking for masked faults" in report.notes[0]


def test_a_search_that_is_left_behind_stops():
    ticks, stopped = itertools.count(), threading.Event()

    def search():
        try:
            while next(ticks) < 10**8:
                clock.tick(from_host=True)
        except clock.OutOfTime:
            stopped.set()

    with pytest.raises(clock.OutOfTime):
        clock.Clock("nothing", 0.01).run(lambda: (search(), threading.Event().wait(0.1)))
    assert stopped.wait(60)


def test_a_search_with_a_budget_has_the_callers_settings():
    with jax.enable_x64():
        origin = failure(root, jnp.array([-1e-200], jnp.float64), budget=600).report.origin
    assert origin.operands == (-1e-200,)


def test_no_time_at_all_invents_no_failure():
    assert sn.guard(lambda x: jnp.where(x < 0, jnp.inf, 2 * x), budget=0)(BAD).tolist() == [2, jnp.inf]


@pytest.mark.parametrize("budget", [-1, float("nan"), "soon", True])
def test_a_bad_budget(budget):
    with pytest.raises((TypeError, ValueError), match="budget"):
        sn.guard(root, budget=budget)


def test_a_long_search_names_its_step_and_shows_progress(monkeypatch):
    shown, lines, go = threading.Event(), [], HostOperations.go
    monkeypatch.setattr(clock, "_FIRST_WORD", 0.01)
    monkeypatch.setattr(clock, "say", lambda line: (lines.append(line), shown.set()))
    monkeypatch.setattr(HostOperations, "go", lambda self: (shown.wait(60), go(self)))
    assert failure(root, BAD, first_step=41).report.origin
    assert "step 41" in lines[0] and "operations so far" in lines[0]


@four_devices
def test_a_fault_that_does_not_recur_names_the_shard_and_its_device(monkeypatch):
    rows, flips = NamedSharding(mesh(), P("data")), [jnp.zeros(8).at[5].set(jnp.nan)]

    def faulty_hardware(self, *args, call=Runner._call):
        return call(self, *args) + (flips.pop() if flips else 0)

    monkeypatch.setattr(Runner, "_call", faulty_hardware)
    report = failure(jax.jit(root, donate_argnums=0), jax.device_put(jnp.ones(8), rows)).report
    (note,) = report.notes
    assert report.first_bad == {"out": (5,)} and "out[5]" in str(report)
    assert report.origin is None and "hardware" in note
    assert note.endswith(f"out was bad in [4:6] on {rows.mesh.devices[2]}.")
