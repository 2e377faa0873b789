"""The safe functions: JAX's values wherever those are right, with derivatives that stay finite.

Take `safe_sqrt` in `arithmetic.py`. `arguments.py` checks and promotes its operand. The value is a function
decorated with `SafeOp` (`slopes.py`), and a second function gives the slope: half the reciprocal of the root,
which is taken to be 0 at 0. `SafeOp` makes a `custom_jvp` of the two. A function that reduces, such as
`safe_norm`, first scales its operand by a power of two so that no square overflows (`scaling.py`).
"""

from stablenum._ops.angles import safe_angle as safe_angle
from stablenum._ops.angles import safe_cosine_similarity as safe_cosine_similarity
from stablenum._ops.arithmetic import safe_divide as safe_divide
from stablenum._ops.arithmetic import safe_rsqrt as safe_rsqrt
from stablenum._ops.arithmetic import safe_sqrt as safe_sqrt
from stablenum._ops.cast import safe_cast as safe_cast
from stablenum._ops.distances import safe_cdist as safe_cdist
from stablenum._ops.distances import safe_normalize as safe_normalize
from stablenum._ops.divergence import safe_kl_divergence as safe_kl_divergence
from stablenum._ops.logsumexp import safe_logaddexp as safe_logaddexp
from stablenum._ops.logsumexp import safe_logsumexp as safe_logsumexp
from stablenum._ops.means import safe_mean as safe_mean
from stablenum._ops.norms import safe_norm as safe_norm
from stablenum._ops.powers import safe_exp as safe_exp
from stablenum._ops.powers import safe_log as safe_log
from stablenum._ops.powers import safe_power as safe_power
from stablenum._ops.powers import safe_xlogy as safe_xlogy
from stablenum._ops.segments import safe_segment_max as safe_segment_max
from stablenum._ops.segments import safe_segment_mean as safe_segment_mean
from stablenum._ops.segments import safe_segment_min as safe_segment_min
from stablenum._ops.segments import safe_segment_softmax as safe_segment_softmax
from stablenum._ops.softmax import safe_log_softmax as safe_log_softmax
from stablenum._ops.softmax import safe_softmax as safe_softmax
from stablenum._ops.trigonometry import safe_arccos as safe_arccos
from stablenum._ops.trigonometry import safe_arcsin as safe_arcsin
from stablenum._ops.trigonometry import safe_arctan2 as safe_arctan2
from stablenum._ops.trigonometry import safe_arctanh as safe_arctanh
from stablenum._ops.variance import safe_std as safe_std
from stablenum._ops.variance import safe_var as safe_var
