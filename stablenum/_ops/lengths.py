"""Euclidean lengths and unit vectors at any magnitude. All results keep their dimensions."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from stablenum._ops.arguments import Axes
from stablenum._ops.arithmetic import reciprocal, sqrt
from stablenum._ops.shortcut import is_whole, plain_or_careful
from stablenum._ops.slopes import times


class Length(NamedTuple):
    """The lengths of vectors.

    Attributes:
      norm: The length itself, which may overflow.
      scaled: `norm * scale`, which like its reciprocal is in range. It is 0 where `norm` counts as zero.
      scale: A power of two, and a constant to a derivative.
    """

    norm: jax.Array
    scaled: jax.Array
    scale: jax.Array

    def shrink(self, x: jax.Array) -> jax.Array:
        """Return `x / norm`, and 0 where the norm is zero."""
        return times(x, (self.scale, reciprocal(self.scaled)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _length(x: jax.Array, axes: Axes) -> Length:
    info = jnp.finfo(x.dtype)
    squares = jnp.square(x).sum(axes, keepdims=True)
    one, shift = jnp.ones_like(squares), 2.0 ** (info.maxexp * 3 // 8)

    def careful() -> tuple[jax.Array, jax.Array]:
        # The plain sum tells which scale is needed, and is faster than a maximum.
        scale = jnp.where(jnp.isinf(squares), 1 / shift, jnp.where(is_whole(squares), one, shift))
        # Beside a constant `x`, XLA would square the scale first.
        total = jnp.square(lax.optimization_barrier(x) * (scale * scale)).sum(axes, keepdims=True)
        scaled = sqrt(total) / scale
        return jnp.where(scaled < info.tiny * shift, 0, scaled), scale

    scaled, scale = plain_or_careful(is_whole(squares), (sqrt(squares), one), careful)
    return Length(scaled / scale, scaled, scale)


@_length.defjvp
def _length_jvp(axes: Axes, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Length, Length]:
    (x,), (dx,) = primals, tangents
    out = length(x, axes)
    return out, _growth(out, out.shrink(x), dx, axes)


def _growth(size: Length, unit: jax.Array, dx: jax.Array, axes: Axes) -> Length:
    change = (unit * dx).sum(axes, keepdims=True)
    return Length(change, change * size.scale, jnp.zeros_like(size.scale))


@functools.partial(jax.jit, static_argnums=1)
def length(x: jax.Array, axes: Axes) -> Length:
    """Measure the vectors of a real `x` along `axes`."""
    norm, scaled, scale = _length(x, axes)
    return Length(norm, scaled, lax.stop_gradient(scale))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def direction(x: jax.Array, axes: Axes) -> tuple[jax.Array, Length]:
    """Return the unit vectors of `x`, among which a zero vector stays zero, and its lengths."""
    size = length(x, axes)
    # A quotient is exactly 1 for a vector along an axis, where a product need not be.
    return (x * size.scale) / jnp.where(size.scaled == 0, jnp.inf, size.scaled), size


@direction.defjvp
def _direction_jvp(
    axes: Axes, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[tuple[jax.Array, Length], tuple[jax.Array, Length]]:
    (x,), (dx,) = primals, tangents
    unit, size = direction(x, axes)
    step = size.shrink(dx)
    along = (unit * step).sum(axes, keepdims=True)
    return (unit, size), (step - unit * along, _growth(size, unit, dx, axes))
