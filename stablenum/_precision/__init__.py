"""`precision`: how far rounding takes a step's outputs from the truth, and which lines do it.

The step runs as it is, and in float64 (`_wide`). If an output is off, one more program is compiled in which
each operation can round or not, and a bisection finds the lines whose rounding matters.

Take `(1 - jnp.exp(-x)) / x` at x = 1e-8 in float32. It gives 0, and 1 in float64, so `outputs.py` finds an
error of 100%. `excuses.py` has no reason to let that pass, as it has for an output that is zero but for
rounding. `search.py` lets each half of the lines round alone, and then runs the step with the worst line in
float64. `growth.py` sees the error of `exp` grow from 1e-8 to 1 in the subtraction, which is cancellation.
"""

from stablenum._precision.api import precision
from stablenum._precision.result import Precision, RoundingOrigin

__all__ = ["Precision", "RoundingOrigin", "precision"]
