"""The safe functions."""

from stablenum._ops.arithmetic import safe_divide as safe_divide
from stablenum._ops.arithmetic import safe_rsqrt as safe_rsqrt
from stablenum._ops.arithmetic import safe_sqrt as safe_sqrt
from stablenum._ops.cast import safe_cast as safe_cast
from stablenum._ops.distances import safe_cdist as safe_cdist
from stablenum._ops.distances import safe_cosine_similarity as safe_cosine_similarity
from stablenum._ops.distances import safe_normalize as safe_normalize
from stablenum._ops.means import safe_mean as safe_mean
from stablenum._ops.norms import safe_norm as safe_norm
from stablenum._ops.powers import safe_log as safe_log
from stablenum._ops.powers import safe_power as safe_power
from stablenum._ops.powers import safe_xlogy as safe_xlogy
from stablenum._ops.softmax import safe_log_softmax as safe_log_softmax
from stablenum._ops.softmax import safe_logaddexp as safe_logaddexp
from stablenum._ops.softmax import safe_logsumexp as safe_logsumexp
from stablenum._ops.softmax import safe_softmax as safe_softmax
from stablenum._ops.trigonometry import safe_arccos as safe_arccos
from stablenum._ops.trigonometry import safe_arcsin as safe_arcsin
from stablenum._ops.trigonometry import safe_arctan2 as safe_arctan2
from stablenum._ops.trigonometry import safe_arctanh as safe_arctanh
from stablenum._ops.variance import safe_std as safe_std
from stablenum._ops.variance import safe_var as safe_var
