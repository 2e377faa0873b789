import numpy as np
import pytest

from examples import (
    corrupt_batches,
    digits,
    diverging_lm,
    keras_fit,
    last_batch,
    relative_error,
    sequence_batch_norm,
    spiky_lm,
    stalled_weights,
    zero_weights,
)
from tests.support import ROOT, all_finite, assert_close

pytestmark = [pytest.mark.slow, pytest.mark.examples]


def test_every_example_that_needs_no_download_is_run_here():
    names = {path.stem for path in (ROOT / "examples").glob("*.py")}
    assert names - set(globals()) == {"t5_float16"}


def test_digits(capsys):
    assert digits.main() >= 0.95
    printed = capsys.readouterr().out
    assert "return (images - mean) / spread" in printed and "+    return sn.safe_divide(" in printed


def test_sequence_batch_norm():
    for report, plain_loss, loss, gradient in sequence_batch_norm.main():
        assert (report.origin.phase, report.outputs) == ("backward", ("out",))
        # The loss is quadratic in the scale, which is 1.
        assert_close((loss, gradient[0]), (plain_loss, 2 * plain_loss), 1e-4)


def test_zero_weights():
    report, some_padding, only_padding, no_padding = zero_weights.main()
    assert report.origin.cause == "log of 0" and only_padding == 0
    assert_close(some_padding, no_padding)


def test_relative_error():
    (plain, error), *cured = relative_error.main()
    assert error.step == len(plain) > 100
    assert (error.report.origin.cause, error.report.origin.phase) == ("derivative of sqrt at 0", "backward")
    for losses, error in cured:
        assert error is None and len(losses) == relative_error.STEPS and min(losses) < 0.05
        assert_close(losses[:5], plain[:5], 1e-4)


def test_last_batch():
    for (training, evaluation), error, cured in last_batch.main():
        assert np.isfinite(training) and np.isnan(evaluation)
        assert (error.step, error.report.outputs, error.report.origin.cause) == (
            1,
            ("out/1/features/var",),
            "0/0",
        )
        assert all_finite(cured)
        assert_close(cured[0], training)


def test_keras_fit():
    error, skipped, losses = keras_fit.main()
    origin = error.report.origin
    assert (origin.cause, origin.scope, origin.file) == (
        "derivative of sqrt at 0",
        "length",
        keras_fit.__file__,
    )
    x, _ = keras_fit.data()
    padded = np.flatnonzero((~x.any(1)).reshape(-1, keras_fit.BATCH).any(1))
    assert error.step == padded[0] and len(skipped) == keras_fit.EPOCHS * len(padded)
    assert np.isnan(losses["plain"]) and losses["skip"] < 0.05 and losses["repair"] < 0.05


def test_diverging_lm():
    (losses, error), (cured, no_error) = diverging_lm.main()
    report = error.report
    assert error.step == len(losses) and report.origin.cause == "float16 overflow" and report.history.grew
    assert "learning rate" in report.origin.hint and "bfloat16" not in str(report)
    assert no_error is None and len(cured) == diverging_lm.STEPS and np.mean(cured[-50:]) < cured[0] / 2


def test_corrupt_batches(tmp_path):
    accuracy, skips = corrupt_batches.main(tmp_path / "plot.png")
    data = np.ones((1347, 64), np.float32), np.zeros(1347)
    corrupt = sum(not (images == 1).all() for images, _ in corrupt_batches.batches(*data))
    assert accuracy > 0.9 and 0.8 * corrupt <= skips <= corrupt
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_spiky_lm(tmp_path):
    runs = spiky_lm.main(tmp_path / "plot.png")
    (plain, (batch, rate, *_)), (protected, _) = runs["plain"], runs["protected"]
    assert (batch.step, batch.examples) == (spiky_lm.BAD_STEP, (3,))
    assert rate.step > spiky_lm.RATE_RISES_AT and not rate.examples
    assert rate.history.began["out/2"] > spiky_lm.RATE_RISES_AT
    assert np.mean(protected[-50:]) < 2.4 < 2.8 < np.mean(plain[-50:])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_stalled_weights():
    (stalled, high), (sound, low) = stalled_weights.main()
    assert "apply_updates" in stalled.origin.source and sound.ok and low < high / 2
