"""`stabilize`: JAX's own derivative, and its limit at nearby arguments wherever that is not finite.

Take `f(v) = sin(norm(v) / 2) * v[0] / where(norm(v) > 0, norm(v), 1) + norm(0 * v)` at `v = 0`.

1. JAX's gradient is NaN, since the slope of each norm is 0 / 0. `shortcut.py` sees that and calls
   `search.py`.
2. The gradient is computed again with those slopes counted as zero (`rerun.py`, `products.py`). That gives 0.
3. Beside it, `paired.py` computes the gradient at a nearby `v` (`nearby.py`). The operand of `norm(0 * v)`
   stays 0, so its result is a constant and its zero slope is exact. If all were like that, the search would
   end here.
4. The other norms move, and one is a divisor. `sweep.py` takes the gradient at growing steps along four
   directions, and `limits.py` extrapolates each. All lead to `[0.5, 0, 0]`, so `findings.py` accepts that.

Had the directions clearly disagreed, there would be no derivative and the zero slope would stand.
Had rounding hidden the trend (`rounding.py`), the NaN would stay.
"""

from stablenum._stabilize.transform import stabilize

__all__ = ["stabilize"]
