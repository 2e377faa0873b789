"""Runs a traced step in float64, with no edit and no global switch, and can let any of its operations round.

Every float is held in float64, so rounding is something that an operation does to its result, and can be
turned on for each one. With none rounding, the run is the truth. With all, it is the step as written. With
all but one line, it is the step with that line in a wider dtype.

Take `1 - jnp.exp(-x)` at x = 1e-8 in float32. A `WideProgram` binds `neg`, `exp` and `sub` to float64
operands and returns 1e-8. Let `exp` round, and `operations.py` takes its 0.99999999 to 1, so the result is 0.
`evaluator.py` threads this through loops and branches, and `shards.py` puts all shards on one device.
"""

from stablenum._wide.run import WideProgram, WideRun, WideStep

__all__ = ["WideProgram", "WideRun", "WideStep"]
