"""Checks of `guard`, `checked` and dumps. Each step has its fault in a scope of the name `faulty`."""

from __future__ import annotations

import contextlib
import io
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, PartitionSpec

from stablenum._dump.dump import load_dump
from stablenum._guard.checked import checked
from stablenum._guard.guard import guard
from stablenum._report.report import NonFiniteError, Report
from stablenum._selfcheck.compare import Mismatch, close, close_trees, same

_faulty = jax.named_scope("faulty")


def _failure(step: Callable[..., Any], *args: Any, **options: Any) -> NonFiniteError:
    try:
        guard(step, **options)(*args)
    except NonFiniteError as error:
        return error
    raise Mismatch("guard passed a step that is not finite")


def _expect(report: Report, **fields: object) -> None:
    found = {name: getattr(report.origin, name, None) for name in ("scope", *fields)}
    if found != {"scope": "faulty", **fields}:
        raise Mismatch(f"the origin has {found}, and should have {fields} in the scope faulty\n{report}")


def _ones_but(shape: Any, index: Any, value: float) -> np.ndarray:
    x = np.ones(shape, np.float32)
    x[index] = value
    return x


def same_run() -> None:
    def step(w: jax.Array, x: jax.Array) -> jax.Array:
        return w - jax.grad(lambda w: jnp.tanh(x @ w).mean())(w)

    x, bare = np.random.default_rng(0).standard_normal((8, 8), np.float32), jax.jit(step, donate_argnums=0)
    for keep_inputs in (True, False):
        guarded, theirs, ours = guard(bare, keep_inputs=keep_inputs), jnp.array(x), jnp.array(x)
        for _ in range(3):
            given = theirs, ours
            theirs, ours = bare(theirs, x), guarded(ours, x)
            is_gone = given[0].is_deleted() and not keep_inputs
            same("whether the donated weights are gone", given[1].is_deleted(), is_gone)
        close("the guarded weights", ours, theirs, tolerance=0)


def overflows() -> None:
    def product(x: jax.Array) -> jax.Array:
        return jax.nn.softmax(_faulty(jnp.matmul)(x, x))

    def cast(x: jax.Array) -> jax.Array:
        return _faulty(lax.convert_element_type)(x, jnp.float16)

    def exponential(x: jax.Array) -> jax.Array:
        return _faulty(jnp.exp)(x) + 1

    x = _ones_but((4, 4), (2, 2), 300)
    _expect(_failure(product, jnp.float16(x)).report, dtype="float16", index=(2, 2))
    _expect(_failure(exponential, jnp.bfloat16(x)).report, dtype="bfloat16", index=(2, 2))
    # A GPU drops a cast to float16 if a cast back follows it, as one would in a plain test of the result.
    _expect(_failure(cast, x * x).report, dtype="float16", index=(2, 2))
    same("the status of an overflowing cast", bool(jax.jit(checked(cast))(x * x)[0].ok), False)


def origins() -> None:
    def forward(x: jax.Array) -> jax.Array:
        dropped = jnp.where(x > 0, jnp.log(x), 0)
        return dropped + _faulty(jnp.sqrt)(x)

    def convolution(kernel: jax.Array, x: jax.Array) -> jax.Array:
        return _faulty(jnp.sqrt)(lax.conv(x, kernel, (2, 2), "VALID")).sum()

    _expect(_failure(forward, _ones_but(8, 5, -1)).report, phase="forward", index=(5,), operands=(-1,))
    kernel, image = np.ones((1, 1, 2, 2), np.float32), _ones_but((2, 1, 4, 4), np.s_[1, 0, 2:, :2], 0)
    _expect(_failure(jax.grad(convolution), kernel, image).report, phase="backward", index=(1, 0, 1, 0))


def loops() -> None:
    def add_log(total: jax.Array, x: jax.Array) -> tuple[jax.Array, None]:
        return total + _faulty(jnp.log)(x), None

    def nested(xs: jax.Array) -> jax.Array:
        return lax.scan(lambda total, row: lax.scan(add_log, total, row), jnp.float32(0), xs)[0]

    def countdown(start: jax.Array) -> jax.Array:
        def body(state: Any) -> Any:
            return state[0] - 1, add_log(state[1], state[0])[0]

        return lax.while_loop(lambda state: state[0] > -3, body, (start, jnp.float32(0)))[1]

    xs = _ones_but((200, 5), (170, 3), -1)
    _expect(_failure(nested, xs).report, iteration=(170, 3))
    _expect(_failure(countdown, np.float32(40.5)).report, iteration=(41,))
    _expect(jax.jit(checked(nested, locate=True))(xs)[0].report(), iteration=(170, 3))


def shards() -> str:
    def total(x: jax.Array) -> jax.Array:
        return _faulty(jnp.log)(x).sum()

    count, rows = jax.local_device_count(), PartitionSpec("rows")
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), ("rows",))
    x = jax.device_put(_ones_but((2 * count, 3), (-1, 1), -1), jax.NamedSharding(mesh, rows))
    _expect(_failure(total, x).report, index=(2 * count - 1, 1))
    mapped = jax.shard_map(
        lambda x: lax.psum(total(x), "rows"), mesh=mesh, in_specs=rows, out_specs=PartitionSpec()
    )
    _expect(_failure(mapped, x).report, index=(1, 1), shard={"rows": count - 1})
    return f"on {count} devices" if count > 1 else "on a mesh of only 1 device"


def ambient_mesh() -> None:
    """Under `set_mesh` every program of the search must run on the mesh's devices too."""
    count = jax.local_device_count()
    step = jax.jit(jax.grad(lambda w, x: _faulty(jnp.sqrt)(x @ w).sum()))
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.sharding.Mesh(np.array(jax.local_devices()), ("rows",), axis_types=(kind,))
        with jax.set_mesh(mesh):
            x = jax.device_put(_ones_but((2 * count, 3), -1, 0), PartitionSpec("rows"))
            report = _failure(step, jnp.ones(3), x).report
        _expect(report, index=(2 * count - 1,), phase="backward")


def dumps() -> None:
    step = jax.jit(lambda w, x: w + _faulty(jnp.log)(x), donate_argnums=0)
    w, x = np.arange(4, dtype=np.float32), _ones_but(4, 2, -1)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        error = _failure(step, jnp.array(w), x, dump=folder)
        close_trees("the kept inputs", error.inputs, (w, x), tolerance=0)
        dump = load_dump(folder)
        close_trees("the stored inputs", dump.inputs, (w, x), tolerance=0)
        _expect(dump.report, index=(2,))
