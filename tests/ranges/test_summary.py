import io
import json
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablenum as sn

HOSTILE = "<b>$\\oops$\x1b[2J"


@pytest.fixture(scope="module")
def found():
    def loss(w):
        total = 0
        for number in range(30):
            with jax.named_scope(HOSTILE if number == 0 else f"layer_{number}"):
                total += jnp.tanh(w * 2.0 ** (number % 10 if number else 20) + 1e-9)
        return total.sum()

    return sn.ranges(lambda w: w - jax.grad(loss)(w) * 1e-12, np.float32([0.5, 1e-7]))


def test_the_text_fits_a_screen_with_the_tightest_layer_first(found):
    lines = str(found).splitlines()
    assert lines[0].startswith("1 of 31 layers would overflow float16") and len(lines) <= 32
    layers = lines[next(i for i, line in enumerate(lines) if line.startswith("  layer ")) + 1 :]
    assert layers[0].split()[:2] == ["<b>$\\oops$\\x1b[2J", "5.243e5"]
    sizes = [max(map(float, line.split()[1:3])) for line in layers[:10]]
    assert sizes == sorted(sizes, reverse=True)
    assert "Keep the optimizer in float32" in " ".join(str(found).split()) and "1e-9 at" in found.notes[0]


def test_the_html_has_every_layer_and_keeps_text_as_text(found):
    html = found._repr_html_()
    assert all(f"layer_{number}<" in html for number in range(1, 30))
    assert "<b>" not in html and "\x1b" not in html and "&lt;b&gt;" in html


def test_it_is_strict_json_and_pickles(found):
    data = found.to_dict()
    assert json.loads(json.dumps(data, allow_nan=False)) == data and data["format_version"] == 1
    assert [row["largest"] for row in data["rows"]] == [row.largest for row in found.rows]
    assert pickle.loads(pickle.dumps(found)) == found


@pytest.mark.slow
def test_the_plot_has_a_point_for_each_row(found, monkeypatch):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    figure = found.plot("float8_e4m3fn")
    figure.savefig(io.BytesIO())
    pyplot.close(figure)
    points = sorted(tuple(point) for line in figure.axes[0].lines for point in line.get_xydata())
    np.testing.assert_allclose(
        points, [(i, np.log2(r.largest)) for i, r in enumerate(found.rows) if r.largest]
    )
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        found.plot()


def test_what_mixed_precision_keeps_wide_does_not_decide():
    def model(x):
        with jax.named_scope("dense"):
            hidden = x @ x
        with jax.named_scope("norm"):
            return jnp.square(hidden.astype(jnp.float32)).sum()

    mixed, wide = (sn.ranges(model, jnp.full((2, 2), 20, dtype)) for dtype in ("bfloat16", "float32"))
    assert str(mixed).startswith("none of 1 layer would") and "Keep them so in norm" in str(mixed)
    assert str(wide).startswith("1 of 2 layers would") and len(mixed.overflows("float16")) == 2


def test_a_step_with_no_floats():
    found = sn.ranges(lambda x: x + 1, np.arange(3))
    assert str(found) == "no float operation ran" and "no float" in found._repr_html_()
