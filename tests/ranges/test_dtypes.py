"""What would overflow and underflow, against NumPy's casts and against runs in the narrow dtype."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stablenum as sn
from stablenum._ranges import tally

NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e3m4"]
RNG = np.random.default_rng(0)
X = RNG.normal(size=(8, 8)).astype(np.float32)


def cast(x, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(jnp.dtype(dtype)).astype(np.float64)


def names(rows):
    return [row.primitive for row in rows]


def around(x):
    x = np.float32(x)
    return np.nextafter(x, np.float32(0)), x, np.nextafter(x, np.float32(np.inf))


@pytest.mark.parametrize("dtype", NARROW)
def test_the_edges_are_those_of_numpy(dtype):
    info = jnp.finfo(dtype)
    largest = np.array(info.max, jnp.dtype(dtype))
    spacing = float(largest) - float((largest.view(f"uint{info.bits}") - 1).view(largest.dtype))
    outcomes = set()
    for x in (*around(float(largest) + spacing / 2), *around(float(info.smallest_subnormal) / 2)):
        found = sn.ranges(jax.lax.stop_gradient, np.array([-x]))
        outcome = bool(found.overflows(dtype)), bool(found.underflows(dtype))
        assert outcome == (not np.isfinite(cast(x, dtype)), cast(x, dtype) == 0), x
        assert found.rows[0].largest == float(x)
        outcomes.add(outcome)
    assert len(outcomes) == 3


def test_dtypes_with_no_infinity_or_no_zero():
    assert not sn.ranges(jnp.negative, np.float32([6.9])).overflows("float4_e2m1fn")
    assert sn.ranges(jnp.negative, np.float32([7.0])).overflows("float4_e2m1fn")
    assert not sn.ranges(jnp.negative, np.float32([1e-30])).underflows("float8_e8m0fnu")
    saturated = sn.ranges(lambda x: x.astype(jnp.float4_e2m1fn), np.float32([100.0])).overflows()
    assert [(row.largest, row.peak) for row in saturated] == [(6, 100)]


def test_float64_and_complex():
    with jax.enable_x64():
        found = sn.ranges(lambda x: x * x, np.array([1e30, 1e-30]))
    assert found.rows[0].largest == 1e30 * 1e30 and found.overflows("float32") and found.underflows("float32")
    assert not found.overflows("float64") and not found.underflows("float64") and not found.overflows()
    (row,) = sn.ranges(lambda z: z * z, np.complex64([300 + 1j, 0])).overflows("float16")
    assert (row.dtype, row.largest) == ("complex64", 89999)


@pytest.mark.parametrize(("small", "lost"), [(2, False), (3, True)])
def test_underflow_takes_over_one_percent_of_the_nonzero_elements(small, lost):
    x = np.float32([1e-9] * small + [1] * (200 - small) + [0] * (800 - small) + [np.inf] * small)
    assert bool(sn.ranges(jnp.negative, x).underflows("float16")) == lost


@pytest.mark.parametrize("size", [1000, 5000, 40_000])
def test_the_histogram_counts_each_exponent(size):
    x = np.ldexp(RNG.normal(size=size), RNG.integers(-145, 125, size)).astype(np.float32)
    exponents, counts = np.unique(np.ceil(np.log2(abs(x[x != 0]).astype(float))), return_counts=True)
    assert sn.ranges(jax.lax.stop_gradient, x).rows[0].histogram == dict(zip(exponents, counts, strict=True))


@pytest.mark.parametrize(
    ("fn", "x", "primitive", "peak"),
    [
        (lambda x: jnp.tanh(x * x) + x * 2, np.float16([1, 300]), "mul", 9e4),
        (lambda x: (x @ x) * 2, np.float16([[1, 0], [0, 300]]), "dot_general", 9e4),
        (lambda x: x.astype(jnp.float8_e4m3fn), np.float32([1, 500]), "convert_element_type", 500),
        (lambda x: x.astype(jnp.float16), np.int32([1, 70000]), "convert_element_type", 7e4),
        (lambda x: jnp.exp(x) + 1, np.float32([0, 100]), "exp", 1),
        (lambda x: x.sum(1), np.float32([[3e38, 3e38], [-np.inf, 0], [1, 0]]), "reduce_sum", 1),
    ],
)
def test_an_overflow_that_happened_is_blamed_on_its_own_operation(fn, x, primitive, peak):
    found = sn.ranges(fn, x)
    assert [(row.primitive, row.peak) for row in found.overflows()] == [(primitive, peak)]
    assert found.overflows()[0] in found.overflows("float8_e4m3fn") and "overflowed" in found.notes[0]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_written_infinities_and_poles_are_no_overflow(dtype):
    def fn(x):
        masked = jnp.where(x > 0, x, -jnp.inf)
        return jax.nn.softmax(masked), masked.sum(0), masked * 2, 1 / (0 * x), jnp.log(0 * x)

    found = sn.ranges(fn, np.array([[1, -1], [2, 3]], dtype))
    assert not found.overflows() and not found.overflows("float16") and not found.underflows()


@pytest.mark.parametrize(
    ("fn", "x", "primitive"),
    [
        (lambda x: (x * x) * 2, np.float16([1, 0, 1e-4]), "mul"),
        (lambda x: x @ x, np.float16([[1, 0], [0, 1e-4]]), "dot_general"),
        (lambda x: x.astype(jnp.float16), np.float32([1, 1e-8]), "convert_element_type"),
        (lambda x: (x * x) * 2, np.float32([1, 0, 1e-30]), "mul"),
        (lambda x: jnp.exp(x) * 2, np.float32([1, -200]), "exp"),
    ],
)
def test_an_underflow_that_happened_is_told_from_a_zero(fn, x, primitive):
    assert names(sn.ranges(fn, x).underflows()) == [primitive]
    assert not sn.ranges(fn, np.where(x == 1, x, 0)).underflows()


MASKS = {
    "where": lambda scores, keep, low: jnp.where(keep, scores, low),
    "product": lambda scores, keep, low: scores + (1 - keep.astype(scores.dtype)) * low,
    "array": lambda scores, keep, low: scores + np.triu(np.full((8, 8), low, scores.dtype), 1),
}


def attention(style, low):
    return lambda scores, keep: jax.nn.softmax(MASKS[style](scores, keep, low))


@pytest.mark.parametrize("style", MASKS)
def test_a_mask_of_finfo_min_follows_the_dtype_and_one_of_1e9_does_not(style):
    keep = np.tri(8, dtype=bool)
    limit = sn.ranges(attention(style, jnp.finfo(jnp.float32).min), X, keep)
    assert max(row.largest for row in limit.rows) == np.finfo(np.float32).max
    assert not limit.overflows("float16") and not limit.underflows() and "finfo.min" in str(limit)
    number = sn.ranges(attention(style, -1e9), X, keep)
    assert number.overflows("float16") and not number.overflows("bfloat16")
    assert str(number).startswith("only a constant") and max(row.peak for row in number.rows) < 10
    # In float16, the mask less a row's maximum rounds to -inf.
    assert not sn.ranges(attention(style, jnp.finfo(jnp.float16).min), np.float16(30 * X), keep).overflows()


def test_a_mask_hides_no_real_value():
    fn = attention("where", jnp.finfo(jnp.float32).min)
    (first, *_) = sn.ranges(fn, 1e5 * X, np.tri(8, dtype=bool)).overflows("float16")
    assert (first.primitive, first.peak) == ("select_n", abs(np.tril(1e5 * X)).max())
    assert not str(sn.ranges(lambda x: x + 1e9, X)).startswith("only a constant")


def test_flax_attention_fits_float16():
    layer, x, mask = nn.MultiHeadAttention(2), X[None], nn.make_causal_mask(X[:1])
    params = jax.jit(layer.init)(jax.random.key(0), x)
    assert not sn.ranges(jax.grad(lambda p: layer.apply(p, x, mask=mask).sum()), params).overflows("float16")


@jax.custom_vjp
def ruled(x):
    return jnp.sin(x)


ruled.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * (jnp.cos(x) * 1e4 / 1e4),))
LAYERS = {
    "plain": lambda h: h * 3,
    "sqrt": lambda h: jnp.sqrt(h),
    "custom_vjp": ruled,
    "remat": jax.checkpoint(lambda h: jnp.tanh(h) * 3),
    "scan": lambda h: jax.lax.scan(lambda h, _: (jnp.tanh(h), None), h, length=2)[0],
}


@pytest.mark.parametrize("layer", LAYERS)
def test_the_rows_that_scale_with_the_loss_are_those_that_do(layer):
    def step(w, scale):
        grad = jax.grad(lambda w: scale * LAYERS[layer](w * w).mean())(w) / scale
        return optax.adam(1e-3).update(grad, optax.adam(1e-3).init(w))

    once, more = (sn.ranges(step, X, np.float32(scale)).rows for scale in (1, 4))
    pairs = [(a, b) for a, b in zip(once, more, strict=True) if a.phase == "backward" and a.largest]
    assert [a.scales_with_loss for a, _ in pairs] == [b.largest == 4 * a.largest for a, b in pairs]
    assert once[-1].after_gradient and not once[-1].scales_with_loss and not once[0].after_gradient


def test_a_gradient_inside_the_loss_does_not_scale():
    def step(w, scale):
        return jax.grad(lambda w: scale * (jax.grad(lambda w: jnp.sin(w).sum())(w) ** 2).sum())(w)

    once, more = (sn.ranges(step, X, np.float32(scale)).rows for scale in (1, 4))
    pairs = [(a, b) for a, b in zip(once, more, strict=True) if a.phase == "backward"]
    assert [a.scales_with_loss for a, _ in pairs] == [b.largest == 4 * a.largest for a, b in pairs]


@pytest.mark.parametrize("dtype", ["float16", "float8_e5m2"])
def test_the_loss_scales_are_the_last_that_really_work(dtype):
    factors = np.float32([2.0**-12, 2.0**-14, 2.0**-10, 12.0])

    def gradient(dtype, scale):
        def loss(w):
            hidden = w * factors.astype(dtype) * np.array(2.0**-14, dtype)
            return scale * (hidden.astype(jnp.float32) * 16).sum()

        return jax.grad(loss)

    def really(scale):
        return np.asarray(gradient(jnp.dtype(dtype), scale)(jnp.ones(4, dtype)), np.float32)

    low, high = sn.ranges(gradient(np.float32, 1.0), jnp.ones(4)).loss_scales(dtype)
    assert really(low).all() and not really(low / 2).all()
    assert np.isfinite(really(high)).all() and not np.isfinite(really(2 * high)).all()


def test_loss_scales_need_a_gradient_and_a_float_dtype():
    found = sn.ranges(jnp.tanh, X)
    with pytest.raises(ValueError, match="no backward pass"):
        found.loss_scales("float16")
    for dtype in ("int8", "fp16", None):
        with pytest.raises(TypeError, match="float dtype"):
            found.loss_scales(dtype)


@pytest.mark.parametrize(("size", "method"), [(2e5, "overflows"), (1e-9, "underflows")])
@pytest.mark.parametrize("style", ["argument", "scalar", "closed over", "in a loop"])
def test_an_input_that_does_not_fit_is_found_although_every_result_does(size, method, style):
    x = np.float32([size, 2 * size])
    assert np.isinf(cast(x, "float16")).all() or not cast(x, "float16").any()
    found = {
        "argument": lambda: sn.ranges(jax.jit(lambda batch: jnp.log(batch["x"])), {"x": x}),
        "scalar": lambda: sn.ranges(lambda rate: jnp.log(rate), 2 * size),
        "closed over": lambda: sn.ranges(lambda w: w * jnp.log(x), np.float32(1)),
        "in a loop": lambda: sn.ranges(lambda x: jax.lax.map(jnp.log, x), x),
    }[style]()
    (row,) = getattr(found, method)("float16")
    assert (row.phase, row.largest, row.file) == ("input", x[1], __file__) and row in found.inputs
    assert f"{row.scope or row.line} would {method[:-1]} float16" in " ".join(str(found).split())
    assert str(found).startswith("only an input") == (size > 1)
    assert not getattr(found, method)("bfloat16") and not getattr(found, method)()


def test_the_optimizer_s_state_does_not_decide_the_headline():
    def step(w, scale):
        return w - jax.grad(lambda w: jnp.sin(w).sum())(w) / scale

    found = sn.ranges(step, X, np.full(X.shape, 1e6, np.float32))
    assert [row.scope for row in found.overflows("float16")] == ["scale"]
    assert str(found).startswith("none of")


def test_a_factor_that_would_be_infinite_gets_a_note():
    assert "would be infinite in float16: 1e5 at" in sn.ranges(lambda x: x * 0.01 * 1e5, X).notes[0]
    assert not sn.ranges(jnp.mean, np.full(70_000, 0.5, np.float32)).notes


def test_no_float64_is_bitcast_for_a_tpu():
    with jax.enable_x64():
        text = jax.export.export(tally.of_array, platforms=["tpu"])(np.ones(2)).mlir_module()
    assert "f64" in text and "stablehlo.bitcast_convert" not in text
