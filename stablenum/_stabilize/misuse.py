"""Catches `stabilize(grad(f))`, which is the wrong way round."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import jax

from stablenum import _compat
from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import Body

TRANSFORM = "stabilize"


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
    if TRANSFORM in transforms:
        return
    if _is_derivative(body):
        raise TypeError(
            "`stabilize` was given the result of jax.grad or its kin. Write jax.grad(sn.stabilize(loss))."
        )
