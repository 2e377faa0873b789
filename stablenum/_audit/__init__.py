"""Searches, from one healthy call, for inputs that training produces and on which a step fails.

The analysis only chooses what to try. Every finding is a real run of the user's step that failed.

Take `(errors * weights).sum() / weights.sum()` with the weights [2, 0.5]. `leaves.py` reads from the example
that weights are never negative. `survey.py` follows that range through the jaxpr, and finds a hazard: a
divisor that may be 0. `search.py` then has `runs.py` run the step on changed inputs: degenerate batches
(`batches.py`), growth (`growth.py`), inputs that are moved towards each hazard that is left (`descent.py`),
and other random keys (`draws.py`). Here "weights is all zeros" fails. The checker's replay names the line,
and `verdicts.py` decides that the failure counts.
"""

from stablenum._audit.api import audit
from stablenum._audit.result import Audit, Finding

__all__ = ["Audit", "Finding", "audit"]
