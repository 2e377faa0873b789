"""Flax NNX's normalization layers, with a variance that keeps its digits and statistics that stay finite.

Each class extends Flax's class of the same name, with its arguments, defaults and variables, so a
checkpoint opens under either. `use_fast_variance` has no effect.
"""

from __future__ import annotations

from typing import Any

import jax

from stablenum import _layers
from stablenum._normalization import BatchStats

try:
    from flax import nnx
except (ImportError, AttributeError) as error:  # As Flax 0.12.12 does under JAX 0.12.2.
    raise ImportError(
        f"stablenum.nnx needs flax.nnx, which this Flax cannot import under JAX {jax.__version__}: "
        f"{error}. Upgrade Flax, or install an earlier JAX. The rest of stablenum works without it."
    ) from error

__all__ = ["BatchNorm", "GroupNorm", "LayerNorm", "RMSNorm"]


def _read(*variables: Any) -> tuple[Any, ...]:
    return tuple(None if variable is None else variable[...] for variable in variables)


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, computed as `stablenum.batch_norm` is.

    A feature with no element, or whose batch moments are not finite, keeps its stored statistics.

    Examples:
      >>> import jax.numpy as jnp, stablenum.nnx as snx
      >>> from flax import nnx
      >>> layer = snx.BatchNorm(1, momentum=0.0, rngs=nnx.Rngs(0))
      >>> y = layer(jnp.array([[1e6], [1e6 + 1]]))
      >>> layer.var[...].tolist()
      [0.25]
    """

    def __call__(
        self, x: jax.Array, use_running_average: bool | None = None, *, mask: jax.Array | None = None
    ) -> jax.Array:
        """Normalize `x`, by the stored statistics or by those of the elements that `mask` keeps."""
        frozen = self.use_running_average if use_running_average is None else use_running_average
        if frozen is None:
            raise ValueError(
                "`use_running_average` must be True or False, got None: pass it to the constructor or the "
                "call, or set it with `nnx.view`."
            )
        stats = BatchStats(*_read(self.mean, self.var))
        # The statistics take part in the promotion, but are used unrounded: float16 may not hold them.
        x, _, _, scale, bias = self.promote_dtype(
            (x, *stats, *_read(self.scale, self.bias)), dtype=self.dtype
        )
        y, stats = _layers.batch_norm_layer(self, x, (scale, bias), mask, stats, training=not frozen)
        if not frozen:
            self.mean[...], self.var[...] = jax.lax.stop_gradient(stats)
        return y


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, exact at any magnitude and beside any mean.

    Examples:
      >>> import jax.numpy as jnp, stablenum.nnx as snx
      >>> from flax import nnx
      >>> snx.LayerNorm(2, rngs=nnx.Rngs(0))(jnp.array([1e7, 1e7 + 2])).round(3).tolist()
      [-1.0, 1.0]
    """

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        """Normalize `x` by the statistics of the elements that `mask` keeps."""
        x, scale, bias = self.promote_dtype((x, *_read(self.scale, self.bias)), dtype=self.dtype)
        return _layers.layer_norm_layer(self, x, (scale, bias), mask, centre=True)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, exact also where the squares would overflow.

    Examples:
      >>> import jax.numpy as jnp, stablenum.nnx as snx
      >>> from flax import nnx
      >>> snx.RMSNorm(2, rngs=nnx.Rngs(0))(jnp.array([1e30, -1e30])).round(3).tolist()
      [1.0, -1.0]
    """

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """Divide `x` by the root mean square of the elements that `mask` keeps."""
        x, scale = self.promote_dtype((x, *_read(self.scale)), dtype=self.dtype)
        return _layers.layer_norm_layer(self, x, (scale, None), mask, centre=False)


class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, exact at any magnitude and beside any mean.

    With `reduction_axes` that leave out a middle axis, it computes what Linen's `GroupNorm` does.

    Examples:
      >>> import jax.numpy as jnp, stablenum.nnx as snx
      >>> from flax import nnx
      >>> snx.GroupNorm(4, 2, rngs=nnx.Rngs(0))(jnp.array([[1e7, 1e7 + 2, 3.0, 3.0]])).round(3).tolist()
      [[-1.0, 1.0, 0.0, 0.0]]
    """

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        """Normalize each group of channels by the statistics of the elements that `mask` keeps."""
        x, scale, bias = self.promote_dtype((x, *_read(self.scale, self.bias)), dtype=self.dtype)
        groups = _layers.count_groups(x.shape[-1], self.num_groups, None)
        return _layers.group_norm_layer(self, x, (scale, bias), mask, groups)
