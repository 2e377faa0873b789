"""The safe functions."""

from stablenum._ops.arithmetic import safe_divide, safe_rsqrt, safe_sqrt
from stablenum._ops.cast import safe_cast
from stablenum._ops.distances import safe_cdist, safe_cosine_similarity, safe_normalize
from stablenum._ops.means import safe_mean
from stablenum._ops.norms import safe_norm
from stablenum._ops.powers import safe_log, safe_power, safe_xlogy
from stablenum._ops.softmax import safe_log_softmax, safe_logaddexp, safe_logsumexp, safe_softmax
from stablenum._ops.trigonometry import safe_arccos, safe_arcsin, safe_arctan2, safe_arctanh
from stablenum._ops.variance import safe_std, safe_var

__all__ = [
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
