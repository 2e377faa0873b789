"""Helpers for the tests of the checker, `stabilize` and the optimizers."""

import contextlib
import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import stablenum as sn

ROOT = pathlib.Path(__file__).parent.parent
four_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


def mesh(shape=(4,), names=("data",), kind=AxisType.Auto):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape))


def failure(step, *args, **options):
    """Returns the error that a guarded call raises."""
    with pytest.raises(sn.NonFiniteError) as caught:
        sn.guard(step, **options)(*args)
    return caught.value


def blamed(step, *args):
    """Returns the origin, which must be on the line that carries the mark and need no caveat."""
    report = failure(step, *args).report
    assert report.origin and report.origin.source.endswith("# guilty"), str(report)
    assert not report.notes, str(report)
    return report.origin


@contextlib.contextmanager
def compilations():
    """Lists the programs that are lowered meanwhile, to be compiled or read from the cache."""
    seen = []

    def listen(event, _, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def assert_close(got, want, rtol=1e-5, atol=1e-6):
    if jax.default_backend() != "cpu":  # Matrix products may run in TF32 or bfloat16.
        rtol, atol = max(rtol, 2e-2), max(atol, 2e-2)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(np.asarray(x, np.complex128), np.asarray(y, np.complex128), rtol, atol)


def all_finite(tree):
    return all(np.isfinite(np.asarray(x, np.complex128)).all() for x in jax.tree.leaves(tree))


def start_python(*args, devices=1, **options):
    """Starts a process on the CPU, since this one may hold the accelerator."""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    # With the cache on, the first collective of two CPU processes can hang.
    env["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, args)], env=env, **pipes, **options)


def finish(process):
    """Returns what a process printed, and fails if it does, or hangs."""
    with process:
        try:
            out, err = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 0, out + err
    return out


def quick_jit(fn):
    """Compiles without the backend's own optimizer, which takes much of the time on small arrays."""
    return jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0})
