"""The Linen and NNX layers against Flax's own, and against float64."""

import functools
import inspect

import flax.linen
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import stablenum.linen
import stablenum.nnx
from tests.layers.reference import normal, normalize
from tests.ops.catalog import assert_lowers_everywhere, assert_matches
from tests.support import four_devices, quick_jit

SHAPE = (4, 3, 6)
MASK = normal(*SHAPE, seed=5) > -1
RANDOM = {
    "scale_init": lambda key, shape, dtype: jnp.cos(jnp.arange(np.prod(shape))).reshape(shape).astype(dtype)
}
DEFAULTS = {
    "BatchNorm": {"use_running_average": False},
    "LayerNorm": {},
    "RMSNorm": {},
    "GroupNorm": {"num_groups": 2},
}


def run_linen(library, name, options, x, mask=None):
    """Return the output, the variables after the call, and the gradients of the input and the parameters."""
    layer = getattr(library, name)(**(DEFAULTS[name] | RANDOM | options))
    variables = layer.init(jax.random.key(0), x)

    def call(x, parameters):
        return layer.apply(variables | {"params": parameters}, x, mask=mask, mutable=True)

    return with_gradients(call, x, variables.get("params", {}))


def run_nnx(library, name, options, x, mask=None):
    features = x.shape[options.get("axis", options.get("feature_axes", -1))]
    layer = getattr(library, name)(features, **(DEFAULTS[name] | RANDOM | options), rngs=nnx.Rngs(0))
    graph, parameters, rest = nnx.split(layer, nnx.Param, ...)

    def call(x, parameters):
        layer = nnx.merge(graph, parameters, rest, copy=True)
        return layer(x, mask=mask), nnx.state(layer)

    return with_gradients(call, x, parameters)


def with_gradients(call, x, parameters):
    y, pull_back, variables = jax.vjp(call, x, parameters, has_aux=True)
    return y, variables, pull_back(jnp.ones_like(y) * normal(*y.shape, seed=1).astype(y.dtype))


APIS = {"linen": (run_linen, flax.linen, stablenum.linen), "nnx": (run_nnx, nnx, stablenum.nnx)}
BOTH = tuple(APIS)

SWEEP = [
    (BOTH, "BatchNorm", {"axis": 1, "momentum": 0.5, "epsilon": 0.1, "use_fast_variance": False}, MASK),
    (BOTH, "BatchNorm", {"use_running_average": True, "use_bias": False}, MASK),
    (["nnx"], "BatchNorm", {"dtype": jnp.bfloat16, "use_scale": False}, None),
    (["linen"], "BatchNorm", {"axis": (2, 0), "bias_init": flax.linen.initializers.normal()}, None),
    (["linen"], "BatchNorm", {"dtype": jnp.complex64}, None),
    (["linen"], "LayerNorm", {}, MASK),
    (["nnx"], "LayerNorm", {"reduction_axes": (1, 2), "feature_axes": 1, "param_dtype": jnp.bfloat16}, None),
    (["linen"], "LayerNorm", {"reduction_axes": [0], "feature_axes": (-1, 1), "epsilon": 1.0}, None),
    (["linen"], "RMSNorm", {"reduction_axes": (-1, 0)}, MASK[0]),
    (["nnx"], "RMSNorm", {"dtype": jnp.complex64, "use_scale": False}, None),
    (BOTH, "GroupNorm", {"num_groups": None, "group_size": 2}, MASK),
    (["linen"], "GroupNorm", {"reduction_axes": (0, -1), "num_groups": 6, "dtype": jnp.float16}, None),
]


@pytest.mark.parametrize(
    ("api", "name", "options", "mask"),
    [
        pytest.param(api, *row, id=f"{api}-{row[0]}-{'-'.join(row[1])}")
        for apis, *row in SWEEP
        for api in apis
    ],
)
def test_outputs_variables_and_gradients_match_flax(api, name, options, mask):
    run, *libraries = APIS[api]
    x = 2 * normal(*SHAPE) + 1
    if options.get("dtype") == jnp.complex64:
        x = x + 1j * normal(*SHAPE, seed=2)
    want, got = quick_jit(lambda x: [run(library, name, options, x, mask) for library in libraries])(x)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    half = {options.get("dtype"), options.get("param_dtype")} & {jnp.bfloat16, jnp.float16}
    assert_matches(got, want, 3e-2 if half else 1e-4)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("name", DEFAULTS)
def test_signatures_and_dtypes_match_flax(api, name):
    run, theirs, ours = APIS[api]
    assert name in ours.__all__
    for method in ("__init__", "__call__"):
        want, got = (
            inspect.signature(getattr(getattr(lib, name), method)).parameters for lib in (theirs, ours)
        )
        assert [(p.name, p.kind, p.default) for p in got.values()] == [
            (p.name, p.kind, p.default) for p in want.values()
        ]
    narrow = {"param_dtype": jnp.bfloat16} | ({"force_float32_reductions": False} if api == "linen" else {})
    for options, dtype in (({}, jnp.float16), (narrow, jnp.bfloat16)):
        x = jax.ShapeDtypeStruct(SHAPE, dtype)
        want, got = (jax.eval_shape(functools.partial(run, lib, name, options), x) for lib in (theirs, ours))
        assert got == want


@pytest.mark.parametrize("name", DEFAULTS)
def test_a_mean_1e4_times_the_spread_against_float64(name):
    x = normal(*SHAPE) + np.float32(1e4)
    # A root mean square has no mean to lose its digits to, but its squares overflow.
    x = x * np.float32(1e20) if name == "RMSNorm" else x
    axes = {"BatchNorm": (0, 1), "GroupNorm": (1, 3)}.get(name, (2, 3))
    want = normalize(x.reshape(4, 3, 2, 3), axes, centre=name != "RMSNorm")[0].reshape(SHAPE)
    options = {"use_scale": False, "epsilon": 1e-5}
    outputs = quick_jit(
        lambda x: [[run(lib, name, options, x)[0] for lib in libs] for run, *libs in APIS.values()]
    )
    for theirs, ours in outputs(x):
        assert_matches(ours, want)
        assert abs(theirs - want).max() > 0.1


def test_nnx_group_norm_over_the_last_axis_alone():
    x = normal(*SHAPE)
    y = quick_jit(
        lambda x: run_nnx(stablenum.nnx, "GroupNorm", {"reduction_axes": -1, "use_scale": False}, x)[0]
    )
    assert_matches(y(x), normalize(x.reshape(4, 3, 2, 3), -1, epsilon=1e-6)[0].reshape(SHAPE))


@pytest.mark.parametrize("name", DEFAULTS)
def test_padding_that_is_not_finite_reaches_nothing(name):
    mask = MASK & (np.arange(4) > 0)[:, None, None] & (np.arange(6) > 0)
    run = quick_jit(lambda x: run_linen(stablenum.linen, name, {}, x, mask))
    result = run(np.where(mask, normal(*SHAPE), np.nan))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))
    np.testing.assert_array_equal(np.asarray(result[2][0])[~mask], 0)
    np.testing.assert_array_equal(np.asarray(result[0])[mask], np.asarray(run(normal(*SHAPE))[0])[mask])


@four_devices
def test_axis_name_and_index_groups_match_flax():
    options = {"axis_name": "devices", "axis_index_groups": [[0, 3], [1, 2]]}

    def shard(x):
        return [
            [run_linen(lib, name, options, x) for name in ("BatchNorm", "GroupNorm")]
            for lib in APIS["linen"][1:]
        ]

    want, got = jax.pmap(shard, "devices", devices=jax.devices()[:4])(normal(4, *SHAPE))
    assert_matches(got, want, 1e-4)


def linen_model(library):
    class Model(flax.linen.Module):
        @flax.linen.compact
        def __call__(self, x):
            x = library.BatchNorm(use_running_average=True)(x)
            return library.GroupNorm(2)(library.RMSNorm()(library.LayerNorm()(x)))

    return Model()


def nnx_model(library):
    return nnx.Sequential(
        *(getattr(library, name)(6, **more, rngs=nnx.Rngs(0)) for name, more in DEFAULTS.items())
    )


def trained(variables):
    return jax.tree.map(lambda v: np.asarray(v) + abs(normal(*v.shape)), variables)


def test_a_linen_checkpoint_opens_under_either():
    x, models = normal(*SHAPE), [linen_model(library) for library in APIS["linen"][1:]]
    fresh = [quick_jit(model.init)(jax.random.key(0), x) for model in models]
    apply = [quick_jit(model.apply) for model in models]
    for writer, reader in ((0, 1), (1, 0)):
        saved = trained(fresh[writer])
        restored = flax.serialization.from_bytes(fresh[reader], flax.serialization.to_bytes(saved))
        assert_matches(apply[reader](restored, x), apply[writer](saved, x), 1e-4)


def test_an_nnx_checkpoint_opens_under_either_and_eval_freezes_it():
    x = normal(*SHAPE)
    for libraries in ((nnx, stablenum.nnx), (stablenum.nnx, nnx)):
        writer, reader = map(nnx_model, libraries)
        nnx.update(writer, saved := trained(nnx.state(writer)))
        checkpoint = flax.serialization.to_bytes(nnx.to_pure_dict(saved))
        nnx.update(reader, flax.serialization.from_bytes(nnx.to_pure_dict(nnx.state(reader)), checkpoint))
        writer.eval()
        reader.eval()
        assert_matches(*nnx.jit(lambda a, b: (a(x), b(x)))(reader, writer), 1e-4)
        assert_matches(nnx.state(reader), saved, 0)


def test_lowering_for_cpu_cuda_and_tpu_under_strict_promotion():
    def everything(x):
        return [run(ours, name, {}, x, x > 0) for run, _, ours in APIS.values() for name in DEFAULTS]

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_lowers_everywhere(everything, SHAPE)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("BatchNorm", {"axis": 3}, r"`axis` must lie in \[-3, 3\)"),
        ("BatchNorm", {"momentum": -0.1}, r"`momentum` must lie in \[0, 1\], got -0.1"),
        ("LayerNorm", {"reduction_axes": (0, 5)}, "`reduction_axes` must lie in"),
        ("RMSNorm", {"dtype": jnp.int32}, "`dtype` must be a float or complex dtype or None, got int32"),
        ("GroupNorm", {"num_groups": 4}, "`num_groups` must be a positive divisor of the 6 channels, got 4"),
        (
            "GroupNorm",
            {"group_size": 3},
            "Exactly one of `num_groups` and `group_size` must be None, got 2 and 3",
        ),
        ("GroupNorm", {"reduction_axes": 1}, "`reduction_axes` must include the last axis"),
    ],
)
def test_mistake(name, options, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(functools.partial(run_linen, stablenum.linen, name, options), normal(*SHAPE))
