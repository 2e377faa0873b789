"""Each row of `stablenum check` fails when its promise is broken. `.ci/run` sees that they all pass."""

import jax
import jax.numpy as jnp
import optax
import pytest

import stablenum as sn
from stablenum.__main__ import main
from stablenum._selfcheck import checker, functions, rounding, table, training
from stablenum._selfcheck.compare import Mismatch


def with_epsilon(x, stats, **options):
    return sn.batch_norm(x, stats, **options | {"epsilon": 0.1})


def never_searching(step, **options):
    return sn.guard(step, budget=1e-9, **options)


BREAKAGES = {
    functions.singular_points: ("_ops.safe_sqrt", jnp.sqrt),
    functions.limits: ("_ops.safe_norm", jnp.linalg.norm),
    functions.nans_stay: ("_ops.safe_sqrt", jnp.nan_to_num),
    functions.batch_statistics: ("_selfcheck.functions.batch_norm", with_epsilon),
    checker.same_run: ("_selfcheck.checker.guard", lambda step, **_: jax.jit(lambda *args: step(*args))),
    checker.overflows: ("_selfcheck.checker.guard", jax.jit),
    **dict.fromkeys(
        (checker.origins, checker.loops, checker.shards, checker.ambient_mesh, checker.dumps),
        ("_selfcheck.checker.guard", never_searching),
    ),
    training.skipping: ("_selfcheck.training.skip_nonfinite", lambda tx: optax.apply_if_finite(tx, 9)),
    training.spikes: ("_selfcheck.training.skip_spikes", lambda tx: sn.skip_spikes(tx, threshold=1e3)),
    rounding.lost_digits: ("_selfcheck.rounding.precision", lambda *args: sn.precision(*args, tolerance=9)),
    training.repairs: ("_selfcheck.training.stabilize", lambda function: function),
}


def test_every_safe_function_has_a_singular_case_and_every_check_a_breakage():
    assert set(functions._singular("float32")) == {name for name in sn.__all__ if name in vars(sn._ops)}
    assert set(table.CHECKS.values()) - set(BREAKAGES) == {training.cost}


def test_a_pass_gives_what_a_bug_report_needs(monkeypatch, capsys):
    monkeypatch.setattr(table, "CHECKS", {"the same run": checker.same_run})
    status, out = main(["check"]), capsys.readouterr().out
    assert status == 0 and "the same run  ok" in out, out
    assert jax.__version__ in out and jax.devices()[0].device_kind in out


@pytest.mark.slow
@pytest.mark.parametrize("check", BREAKAGES, ids=lambda check: check.__name__)
def test_a_check_fails_without_its_feature(check, monkeypatch):
    name, replacement = BREAKAGES[check]
    monkeypatch.setattr(f"stablenum.{name}", replacement)
    if check in (functions.singular_points, functions.nans_stay):  # The other cases only take time.
        cases = functions._singular
        monkeypatch.setattr(functions, "_singular", lambda dtype: {"safe_sqrt": cases(dtype)["safe_sqrt"]})
    with pytest.raises(Mismatch):
        check()


def test_a_failure_or_a_crash_is_explained_and_the_other_checks_still_run(monkeypatch, capsys):
    def crash():
        raise RuntimeError("the compiler refused\x1b[2J")

    checks = {"crashes": crash, "differs": functions.batch_statistics, "holds": lambda: "a remark"}
    monkeypatch.setattr(table, "CHECKS", checks)
    monkeypatch.setattr(functions, "batch_norm", with_epsilon)
    assert main(["check"]) == 1
    out = capsys.readouterr().out
    wanted = ("in crash", "the compiler refused", "a large mean is [", "a remark", "2 of 3 checks failed")
    assert [text for text in wanted if text not in out] == [] and "\x1b" not in out
