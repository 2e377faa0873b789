"""The options of `audit`, and its result."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablenum as sn
from stablenum._audit.runs import Runs
from tests.audit.support import WEIGHTED, assert_clean, audited, normal, proven, weighted_mean

LINE = f"support.py:{weighted_mean.__code__.co_firstlineno + 1}"


@pytest.fixture(scope="module")
def faulty():
    return audited(weighted_mean, *WEIGHTED)


@pytest.mark.parametrize(
    "options",
    [
        {"fixed": "weights"},
        {"data": ["x"]},
        {"bounds": {"weights": (0.1, None)}},
        {"valid": lambda x, weights: weights.any()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_each_option_can_rule_a_trigger_out(options):
    assert_clean(weighted_mean, *WEIGHTED, **options)


def test_a_lone_scalar_is_fixed_until_it_has_bounds():
    def cooled(x, temperature):
        return x / temperature  # guilty

    assert assert_clean(cooled, WEIGHTED[0], 0.7).fixed == ("temperature",)
    assert proven(cooled, WEIGHTED[0], 0.7, bounds={"temperature": (0, 1)}).trigger == "temperature is 0"


def test_an_accepted_finding_does_not_count_and_a_stale_pattern_is_named():
    result = assert_clean(weighted_mean, *WEIGHTED, accept=[LINE, "port.py:*"])
    result.throw()
    assert len(result.accepted) == 1 and "No finding matches port.py:*" in result.notes[0]


def test_the_seed_decides_the_rows():
    def inverse(x):
        return 1 / x  # guilty

    first, again, other = (proven(inverse, normal(64), seed=seed) for seed in (0, 0, 1))
    assert first.trigger == again.trigger != other.trigger
    np.testing.assert_array_equal(first.inputs[0], again.inputs[0])


def test_a_search_that_the_budget_ends_is_not_ok():
    result = audited(weighted_mean, *WEIGHTED, budget=0)
    assert (result.ok, result.complete, result.findings, result.runs) == (False, False, (), 1)
    with pytest.raises(AssertionError, match="budget of 0 s ended the search"):
        result.throw()


def test_a_search_in_which_no_changed_input_ran_is_not_ok():
    result = audited(weighted_mean, *WEIGHTED, valid=lambda *args: np.array_equal(args, WEIGHTED))
    assert not result.ok and "No changed input could be run" in result.notes[0]


@pytest.mark.parametrize(
    "ends", [(WEIGHTED[1].min(), WEIGHTED[1].max()), jnp.array([0.1, 9]), np.array([0.1, 9])]
)
def test_bounds_may_be_arrays(ends):
    assert_clean(weighted_mean, *WEIGHTED, bounds={"weights": ends})


def test_an_array_that_a_partial_binds_is_changed_or_mentioned():
    x, weights = WEIGHTED
    assert proven(functools.partial(weighted_mean, weights=weights), x).trigger == "weights is all zeros"
    result = audited(functools.partial(lambda weights, x: weighted_mean(x, weights), weights), x)
    assert "binds by position" in result.notes[0]


@pytest.mark.parametrize("budget", [None, 0])
def test_an_example_that_fails_gets_its_report(budget):
    result = audited(weighted_mean, WEIGHTED[0], jnp.zeros(4), budget=budget)
    (finding,) = result.findings
    assert "the example itself fails" in finding.trigger and not result.complete
    assert finding.report.origin.cause == "0/0"


def test_a_failure_that_is_not_explained_in_time_is_no_second_finding(monkeypatch):
    def two(x, weights):
        return weighted_mean(x, weights), 1 / x

    def explain_once(runs, failed):
        monkeypatch.setattr(Runs, "explain", lambda *_: sn.Report(outputs=("out",), notes=("Too late.",)))
        return explain(runs, failed)

    explain = Runs.explain
    monkeypatch.setattr(Runs, "explain", explain_once)
    result = audited(two, *WEIGHTED)
    assert len(result.findings) == 1 and "no origin was found. Too late." in result.notes[0]
    assert not result.complete


def test_more_of_a_change_that_failed_is_not_replayed(monkeypatch):
    explain, replays = Runs.explain, []
    monkeypatch.setattr(Runs, "explain", lambda *args: replays.append(1) or explain(*args))
    assert not audited(lambda x: 1 / x, 3 * normal(8, 3)).ok
    assert len(replays) == 2  # One zero, and zeros in the other rows. Not its column, nor all zeros.


def test_a_step_with_nothing_to_change_says_so():
    result = audited(jnp.log, 2.0)
    assert not result.complete and "no input is data" in result.notes[0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": "wieghts"}, ValueError, r"`data` pattern 'wieghts'(.|\n)*\n  x\n  weights"),
        ({"fixed": ["x", "z"]}, ValueError, "`fixed` pattern 'z' matches no input"),
        ({"fixed": 1}, TypeError, "patterns as strings"),
        ({"bounds": {"z": (0, 1)}}, ValueError, "`bounds` pattern 'z'"),
        ({"bounds": {"x": (1, 0)}}, ValueError, "low <= high"),
        ({"bounds": {"x": (0, 1)}}, ValueError, "outside its bounds"),
        ({"bounds": (0, 1)}, TypeError, "must map patterns"),
        ({"valid": True}, TypeError, "must be a function"),
        ({"valid": lambda *_: False}, ValueError, "rejects the example"),
        ({"drift": 0.5}, ValueError, "1 or more"),
        ({"accept": "train.py"}, ValueError, "file:line"),
        ({"budget": -1}, ValueError, "0 seconds or more"),
        ({"seed": 0.5}, ValueError, "must be an integer"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        sn.audit(weighted_mean, *WEIGHTED, **options)


def test_a_step_that_cannot_be_traced():
    with pytest.raises(TypeError, match="cannot trace the step"):
        sn.audit(lambda x: float(x.sum()), WEIGHTED[0])


def test_a_ref_is_checked_and_stays_as_it_was():
    def step(total, x, weights):
        total[...] += weighted_mean(x, weights)

    (finding,) = audited(step, total := jax.new_ref(0.0), *WEIGHTED).findings
    assert (finding.report.outputs, total[...]) == (("total",), 0)


def test_throw_says_where_when_and_what_was_tried(faulty):
    with pytest.raises(AssertionError) as caught:
        faulty.throw()
    assert all(
        part in str(caught.value) for part in (LINE, "0/0", "weights is all zeros", "Tried", "`valid`")
    )


def test_to_dict_is_strict_json(faulty):
    data = json.loads(json.dumps(faulty.to_dict(), allow_nan=False))
    assert (data["ok"], data["complete"], data["data"]) == (False, True, ["x", "weights"])
    assert data["findings"][0]["origin"]["cause"] == "0/0"


def test_a_key_of_the_batch_stays_text():
    key = "<img src=x>{0}\x1b[2J"
    result = audited(
        lambda batch: weighted_mean(batch["x"], batch[key]), dict(zip(("x", key), WEIGHTED, strict=True))
    )
    assert "&lt;img src=x&gt;{0}" in result._repr_html_() and "<img" not in result._repr_html_()
    assert "is all zeros" in str(result) and "\x1b" not in str(result)
