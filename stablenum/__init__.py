"""Prevent, find and repair NaNs in JAX."""

from stablenum._checker.guard import Guard, diagnose, guard
from stablenum._checker.report import NonFiniteError, Origin, Report
from stablenum._checker.status import Status, checked
from stablenum._marks import watch
from stablenum._normalization import BatchStats, batch_norm, init_batch_stats
from stablenum._ops import (
    safe_arccos,
    safe_arcsin,
    safe_arctan2,
    safe_arctanh,
    safe_cast,
    safe_cdist,
    safe_cosine_similarity,
    safe_divide,
    safe_log,
    safe_log_softmax,
    safe_logaddexp,
    safe_logsumexp,
    safe_mean,
    safe_norm,
    safe_normalize,
    safe_power,
    safe_rsqrt,
    safe_softmax,
    safe_sqrt,
    safe_std,
    safe_var,
    safe_xlogy,
)

__version__ = "0.1.0"

__all__ = [
    "Guard",
    "diagnose",
    "guard",
    "NonFiniteError",
    "Origin",
    "Report",
    "Status",
    "checked",
    "watch",
    "BatchStats",
    "batch_norm",
    "init_batch_stats",
    "safe_arccos",
    "safe_arcsin",
    "safe_arctan2",
    "safe_arctanh",
    "safe_cast",
    "safe_cdist",
    "safe_cosine_similarity",
    "safe_divide",
    "safe_log",
    "safe_log_softmax",
    "safe_logaddexp",
    "safe_logsumexp",
    "safe_mean",
    "safe_norm",
    "safe_normalize",
    "safe_power",
    "safe_rsqrt",
    "safe_softmax",
    "safe_sqrt",
    "safe_std",
    "safe_var",
    "safe_xlogy",
]
