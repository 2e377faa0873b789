"""`ranges`: how near each operation of a step comes to the limits of a dtype.

The step runs once, one operation at a time. Of each result only a tally comes back to the host: its largest
magnitude, and how many elements have each binary exponent. That is enough to answer for any dtype and loss
scale, since a dtype is a window of exponents and a scale shifts the histogram.

Take `jnp.sqrt(x * x)` at x = [1, 300] in float32. `host.py` runs `mul`, and `tally.py` finds the largest
magnitude 90000 and the exponents {0: 1, 17: 1}. `measure.py` makes a row of that, and one for `sqrt`.
`overflows("float16")` compares each row with 65504 (`limits.py`), and returns the first. `probe.py` looks at
the operands too where a result cannot tell an overflow from a mask, and `inputs.py` measures `x` itself.
"""

from stablenum._ranges.measure import ranges
from stablenum._ranges.results import Ranges
from stablenum._ranges.rows import Range

__all__ = ["Range", "Ranges", "ranges"]
