"""All that differs between the supported JAX versions, and every private name and error text of a library.

An upgrade could change any of these with no error, so `tests/test_compat.py` tries each.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

# JAX's programs.


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """Returns a jaxpr and its constants. On JAX 0.10 only a `ClosedJaxpr` has any."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def with_results(closed: Any, outvars: Sequence[Any]) -> Any:
    """Returns a jaxpr like `closed`, with the same constants, that returns `outvars`."""
    jaxpr, consts = open_jaxpr(closed)
    changed = jaxpr.replace(outvars=list(outvars), debug_info=jaxpr.debug_info.with_unknown_names())
    return changed if jaxpr is closed else core.ClosedJaxpr(changed, consts)


def scan_arity(eqn: core.JaxprEqn) -> tuple[int, int]:
    """Returns how many operands of a `scan` are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return len(list(consts)), len(list(carry))


def plain_jaxpr(traced: jax.stages.Traced) -> Any:
    """Returns the jaxpr with the high-level primitives of JAX 0.12 (`ldexp`, `custom_root`) expanded."""
    return traced.lojax.jaxpr if traced.jaxpr.is_high else traced.jaxpr


def captured_tracers(traced: jax.stages.Traced) -> list[jax.Array]:
    """Returns what the function closed over in an outer trace. The jaxpr takes that as its first operands."""
    return list(traced._consts)


def jit_params(traced: jax.stages.Traced) -> dict[str, Any]:
    """Returns the parameters that a `jit` equation would have: shardings, layouts, donation and options."""
    return traced._params


def pruned_equation(arguments: tuple[Any, ...]) -> core.JaxprEqn:
    """Finds the equation among the arguments of a dead-code rule, of which JAX 0.12 has one more."""
    return next(x for x in arguments if isinstance(x, core.JaxprEqn))


def keep_unused(trace: Any, tracer: Any) -> None:
    """Has partial evaluation keep the equation behind `tracer`, as it keeps one with a side effect."""
    if isinstance(tracer, jax.core.Tracer) and tracer._trace is trace:
        trace.effect_handles.append(tracer)


@functools.cache
def harmless_effects() -> set[core.Effect]:
    """Returns the effect of a debug print, which JAX allows everywhere and never drops."""
    return set(jax.make_jaxpr(lambda: jax.debug.print(""))().effects)


def discharge(fn: Callable[..., list[Any]], avals: Sequence[Any], arrays: Sequence[Any]) -> Any:
    """Returns a jaxpr of `fn` with no `jax.Ref` in it.

    `fn` takes `avals`, and the jaxpr takes `arrays`, which have each Ref's value in its place. The jaxpr
    returns the results of `fn`, and then what each Ref holds at the end. JAX does not export its pass for
    this, but the implementation of Pallas's `run_state` is that pass and nothing more.
    """
    from jax.experimental import pallas

    (run_state,) = jax.make_jaxpr(pallas.run_state(lambda ref: None))(0.0).eqns[-1:]
    jaxpr = jax.make_jaxpr(fn)(*avals)
    inner, consts = open_jaxpr(jaxpr)
    assert not consts, "`fn` must take its constants as arguments"
    options = {"jaxpr": inner, "which_linear": (), "is_initialized": (True,) * len(avals)}
    return jax.make_jaxpr(lambda *xs: run_state.primitive.impl(*xs, **options))(*arrays)


def name_stack(eqn: core.JaxprEqn) -> list[tuple[str, bool]]:
    """Returns the names around an equation, outermost first, and for each whether it is a transformation."""
    return [(entry.name, type(entry).__name__ == "Transform") for entry in eqn.source_info.name_stack.stack]


# Frames on a traceback.

REMAT_SCOPE, RECOMPUTED_SCOPE = "checkpoint", "rematted_computation"
PMAP_AXIS = "pmap_axis"
# Modules whose functions only lead on to a primitive, and so tell the reader of a report nothing.
PLUMBING = (
    "jax._src.lax.lax",
    "jax._src.numpy.array_methods",
    "jax._src.numpy.ufunc_api",
    "jax._src.numpy.util",
)


def is_tracing_module(module: str) -> bool:
    """Tells whether a module of JAX or Flax only traces, transforms or dispatches."""
    parts = module.split(".")
    if parts[:2] == ["jax", "_src"]:
        in_core = len(parts) == 3 and parts[2] != "random"
        return in_core or parts[2] == "interpreters" or "control_flow" in parts
    return module.startswith(("flax.core", "flax.linen.module")) or (
        parts[0] == "flax" and "transforms" in parts
    )


def passes_constants_on(module: str, function: str) -> bool:
    """Tells whether a function of JAX takes its constants from its caller."""
    return module.startswith(("jax._src.lax", "jax._src.numpy")) or "_scatter_" in function


def calls_derivative_rule(module: str | None, function: str) -> bool:
    return module in ("jax._src.interpreters.ad", "jax._src.custom_derivatives") and function.startswith(
        ("process_", "_flatten_jvp", "_flatten_fwd", "standard_jvp")
    )


def calls_builtin_rule(function: str) -> bool:
    """Tells the callers of JAX's own formulas among those of `calls_derivative_rule`."""
    return function.startswith("standard_jvp")


def takes_derivative(function: str) -> bool:
    """Tells the functions that `jax.grad` and its kin return."""
    return function.rpartition(".")[2] in ("grad_f", "grad_f_aux", "value_and_grad_f", "jacfun")


def starts_derivative(function: str) -> bool:
    """Tells the functions of JAX's through which every derivative calls the user's function."""
    return takes_derivative(function) or function in ("vjp", "_vjp", "jvp", "_jvp", "linearize")


def is_being_differentiated(x: object) -> bool:
    return type(x).__name__ in ("JVPTracer", "LinearizeTracer")


def is_custom_vjp_frame(function: str) -> bool:
    return "custom_vjp" in function


def is_optimizer_module(module: str) -> bool:
    return module.startswith(
        ("optax._src.update", "optax._src.transform", "optax.transforms", "optax.contrib")
    )


def is_random_module(module: str) -> bool:
    return module.startswith("jax._src.random")


def is_mcmc_module(module: str) -> bool:
    """Tells the samplers, which propose points where the density is NaN and reject them."""
    numpyro = [f"numpyro.infer.{name}" for name in ("hmc_util", "barker", "sa", "ensemble")]
    return module.startswith(("blackjax.mcmc.proposal", "blackjax.mcmc.integrators", *numpyro))


def is_elementary(module: str) -> bool:
    """Tells whether a module of JAX holds functions that are a primitive or little more."""
    return module in PLUMBING or module == "jax._src.numpy.ufuncs"


def is_equinox_check(module: str | None) -> bool:
    return module == "equinox._errors"


# Steps.

_JITTED = type(jax.jit(abs))


def is_under_a_trace() -> bool:
    with core.take_current_trace() as trace:
        return type(trace).__name__ != "EvalTrace"


def is_jit(step: object) -> bool:
    """A copy of a jitted function runs, but cannot `trace`, so it counts as a wrapper."""
    return isinstance(step, _JITTED) and hasattr(step, "_fun")


def static_arguments(step: object) -> tuple[Sequence[int], Sequence[str]]:
    """Returns the `static_argnums` and `static_argnames` of a `jax.jit` or an `nnx.jit`."""
    jitted: Any = getattr(step, "jitted_fn", step)
    state: Any = jitted.__getstate__() if isinstance(jitted, _JITTED) else {}
    return state.get("static_argnums", ()), state.get("static_argnames", ())


def is_filter_jit(step: object) -> bool:
    return type(step).__module__ == "equinox._jit"


def cached_partial_parts(step: object) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """Returns the function and the arguments that an `nnx.cached_partial` holds."""
    if not (inspect.isfunction(step) and step.__code__.co_qualname.lstrip("_").startswith("cached_partial.")):
        return None
    held = inspect.getclosurevars(step).nonlocals
    return held["f"], held["cached_args"]


def recorded_numpyro_sites() -> int:
    """Returns how many sites the active `numpyro.handlers.trace`s hold. A model adds to them as it runs."""
    handlers = getattr(sys.modules.get("numpyro.primitives"), "_PYRO_STACK", ())
    return sum(len(getattr(handler, "trace", ())) for handler in handlers)


# Errors.


def wants_chexify(error: BaseException) -> bool:
    return "Value assertions can only be called" in str(error)


def is_closed_over_nnx_change(error: BaseException) -> bool:
    return "trace level" in str(error)


def is_out_of_memory(error_text: str) -> bool:
    return "MemoryError" in error_text or "RESOURCE_EXHAUSTED" in error_text


def ignores_nan(function: str) -> bool:
    """Tells whether a function of JAX, by its qualified name, is designed to pass over a NaN."""
    return function.lstrip("_").startswith(("nan", "fmin", "fmax"))
