"""Ways to make a CPU behave as an accelerator does."""

import jax
import numpy as np
import pytest
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo


def eliding_jit(fn):
    """Compile as XLA:GPU does, which drops a cast to float16 that a cast back follows."""
    options = {"xla_cpu_experimental_onednn_custom_call": True} if jax.default_backend() == "cpu" else None
    try:
        round_trip = jax.jit(lambda x: x.astype("float16").astype("float32"), compiler_options=options)
        elides = np.isfinite(round_trip(np.float32([1e6, 1]))).all()
    except jax.errors.JaxRuntimeError:  # The option is unknown.
        elides = False
    if not elides:
        pytest.skip("this build of XLA keeps pairs of casts")
    return jax.jit(fn, compiler_options=options)


def without_flushing(fn, points):
    """Run `fn`, which returns one array, in StableHLO's interpreter. That keeps subnormals, as a GPU does."""
    text = jax.export.export(jax.jit(fn, keep_unused=True), platforms=["cuda"])(*points[0]).mlir_module()
    with mlir.make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(text)
        results = [stablehlo.eval_module(module, list(map(ir.DenseElementsAttr.get, p))) for p in points]
        return [np.array(ir.DenseFPElementsAttr(out)) for (out,) in results]
