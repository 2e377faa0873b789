"""What `ranges` returns, and the questions that it answers."""

from __future__ import annotations

import dataclasses
from typing import Any

from jax.typing import DTypeLike

from stablenum._ranges import plot, summary
from stablenum._ranges.limits import limits_of
from stablenum._ranges.rows import Range, is_too_large, is_too_small, scale_exponents

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, repr=False)
class Ranges:
    """The sizes of all that one call computed. Print it, or let a notebook display it.

    Attributes:
      rows: one for each float operation that ran, in program order.
      notes: what the run could not tell, and why.
      inputs: a row for each float argument, and for each array that the step closes over.
    """

    __module__ = "stablenum"

    rows: tuple[Range, ...]
    notes: tuple[str, ...] = ()
    inputs: tuple[Range, ...] = ()

    def overflows(self, dtype: DTypeLike | None = None) -> tuple[Range, ...]:
        """Returns the rows that would not fit `dtype`, or with None those that did overflow their own.

        The rows of operations come first, then those of `inputs`.
        A written infinity is no overflow, and nor is a mask of `finfo.min`, which changes with the dtype.
        A mask of -1e9 is one, in float16.

        Examples:
          >>> import jax.numpy as jnp, stablenum as sn
          >>> found = sn.ranges(lambda x: jnp.sqrt(x * x), jnp.array([1.0, 300.0]))
          >>> [(row.primitive, row.largest) for row in found.overflows("float16")]
          [('mul', 90000.0)]
        """
        if dtype is None:
            return tuple(row for row in self.rows if row.overflowed)
        limits = limits_of(dtype)
        return tuple(
            row
            for row in self.rows + self.inputs
            if is_too_large(row, limits) or row.mask > limits.last_to_fit
        )

    def underflows(self, dtype: DTypeLike | None = None) -> tuple[Range, ...]:
        """Returns the rows of which over 1% of the nonzero elements would become zero in `dtype`.

        With None, those of which that many did become zero in their own. A subnormal number is not zero.

        Examples:
          >>> import jax.numpy as jnp, stablenum as sn
          >>> found = sn.ranges(lambda x: jnp.sqrt(x * x), jnp.array([1.0, 1e-4]))
          >>> [row.primitive for row in found.underflows("float16")]
          ['mul']
        """
        limits = None if dtype is None else limits_of(dtype)
        return tuple(
            row for row in self.rows + self.inputs if is_too_small(row, limits or limits_of(row.dtype))
        )

    def loss_scales(self, dtype: DTypeLike) -> tuple[float, float]:
        """Returns the lowest power of two at which no backward row underflows `dtype`, and the highest at
        which none overflows it.

        If the first is the greater, no scale does both. Only the rows that a loss scale multiplies count,
        so neither local derivatives nor the optimizer's rows do. If the step scales its loss already, these
        are further factors.

        Raises:
          ValueError: if the step has no backward pass, or all of that is zero.

        Examples:
          >>> import jax, jax.numpy as jnp, stablenum as sn
          >>> found = sn.ranges(jax.grad(lambda w: (w * 2.0**-30).sum()), jnp.ones(4))
          >>> found.loss_scales("float16")
          (64.0, 32768.0)
        """
        exponents = scale_exponents(list(self.rows), limits_of(dtype))
        if exponents is None:
            raise ValueError(
                "A loss scale would change nothing here: the step has no backward pass, or none with a "
                "finite, nonzero element. Give sn.ranges the train step, or jax.grad(loss), and a real batch."
            )
        low, high = (2.0 ** min(exponent, 1023) for exponent in exponents)
        return low, high

    def plot(self, dtype: DTypeLike = "float16") -> Any:
        """Draws each operation's span of magnitudes between the limits of `dtype`. It needs matplotlib.

        Returns:
          The `matplotlib.figure.Figure`. Show it with `pyplot.show()`, or call its `savefig`.
        """
        return plot.draw(self.rows, limits_of(dtype))

    def to_dict(self) -> dict[str, Any]:
        """Returns the rows and the notes as strict JSON data. A histogram is a list of [exponent, count]."""

        def entry(row: Range) -> dict[str, Any]:
            pairs = list(map(list, row.histogram.items()))
            return vars(row) | {"iteration": list(row.iteration), "histogram": pairs}

        return {
            "format_version": FORMAT_VERSION,
            "rows": list(map(entry, self.rows)),
            "inputs": list(map(entry, self.inputs)),
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        return summary.page(self.rows, self.inputs, self.notes).text()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return summary.page(self.rows, self.inputs, self.notes).html()
