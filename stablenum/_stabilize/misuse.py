"""Catches what cannot be wrapped: a derivative, an impure function, and a result that is no pytree."""

from __future__ import annotations

import gc
import itertools
import types
from collections.abc import Sequence

import jax

from stablenum import _compat
from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import STABILIZE, Body
from stablenum._step.flatten import Layout


def _is_derivative(body: Body) -> bool:
    """Tells whether the function went into `jax.grad` before it ran any code of the user's."""
    node = next((node for node in body.walk() if not node.bodies), None)
    frames = [frame for level in (node.lineage() if node else ()) for frame in source.own_frames(level)]
    entry = itertools.takewhile(lambda frame: source.is_machinery(frame.file), reversed(frames))
    return any(_compat.takes_derivative(frame.function) for frame in entry)


def check_order(body: Body, arrays: Sequence[jax.Array]) -> None:
    """A loss may hold a gradient of its own, so only a bare derivative is certainly a mistake."""
    if any(map(_compat.is_being_differentiated, arrays)):
        return
    transforms = {name for node in body.walk() for name in source.transformations(node)}
    if STABILIZE in transforms:
        return
    if _is_derivative(body):
        raise TypeError(
            "`stabilize` was given the result of jax.grad or its kin. Write jax.grad(sn.stabilize(loss))."
        )


def check_results(results: Layout, arguments: Layout, has_recorded: bool) -> None:
    """`has_recorded` tells whether NumPyro has noted a site of the function, and so holds our tracers."""
    if has_recorded or not results.treedef.num_leaves:
        does = "is a NumPyro model" if has_recorded else "returns nothing"
        raise TypeError(
            f"`stabilize` repairs the derivatives of what a pure function returns, and this one {does}. "
            "Wrap the loss that is differentiated instead. For a NumPyro model, that is the `loss` of the "
            "ELBO in SVI, or the `potential_fn` of NUTS."
        )
    given = {id(leaf) for _, _, leaf in arguments.static}
    for _, kind, leaf in results.static:
        if id(leaf) not in given and _holds_tracer(leaf):
            raise TypeError(
                f"The function given to `stabilize` returned a {kind.__name__} that holds arrays and is "
                "not a pytree. Return a dict or a NamedTuple, or register the class with jax.tree_util."
            )


def _holds_tracer(root: object) -> bool:
    waiting, seen = [root], set()
    while waiting:
        if isinstance(x := waiting.pop(), jax.core.Tracer):
            return True
        # Classes, modules and the globals of a function lead to everything in the program.
        if id(x) not in seen and not isinstance(x, (type, types.ModuleType, types.FrameType, jax.Array)):
            seen.add(id(x))
            waiting += (x.__closure__ or ()) if isinstance(x, types.FunctionType) else gc.get_referents(x)
    return False
