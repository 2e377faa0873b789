"""The public names, which `stablenum` loads on first use."""

from stablenum._audit import Audit, Finding, audit
from stablenum._dump.dump import Dump, DumpError, load_dump
from stablenum._guard.checked import Status, checked
from stablenum._guard.guard import Guard, diagnose, guard
from stablenum._marks import watch
from stablenum._normalization import BatchStats, batch_norm, init_batch_stats
from stablenum._ops import (
    safe_angle,
    safe_arccos,
    safe_arcsin,
    safe_arctan2,
    safe_arctanh,
    safe_cast,
    safe_cdist,
    safe_cosine_similarity,
    safe_divide,
    safe_exp,
    safe_kl_divergence,
    safe_log,
    safe_log_softmax,
    safe_logaddexp,
    safe_logsumexp,
    safe_mean,
    safe_norm,
    safe_normalize,
    safe_power,
    safe_rsqrt,
    safe_segment_max,
    safe_segment_mean,
    safe_segment_min,
    safe_segment_softmax,
    safe_softmax,
    safe_sqrt,
    safe_std,
    safe_var,
    safe_xlogy,
)
from stablenum._optax.clipping import safe_clip_by_global_norm
from stablenum._optax.health import HealthState, health, record_health
from stablenum._optax.skipping import SkipNonfiniteState, ZeroNonfiniteState, skip_nonfinite, zero_nonfinite
from stablenum._optax.spikes import SkipSpikesState, skip_spikes
from stablenum._precision import Precision, RoundingOrigin, precision
from stablenum._ranges import Range, Ranges, ranges
from stablenum._report.history import History
from stablenum._report.origin import Origin
from stablenum._report.report import NonFiniteError, Report, SpikeWarning
from stablenum._stabilize import stabilize

__all__ = [
    "Audit",
    "BatchStats",
    "Dump",
    "DumpError",
    "Finding",
    "Guard",
    "HealthState",
    "History",
    "NonFiniteError",
    "Origin",
    "Precision",
    "Range",
    "Ranges",
    "Report",
    "RoundingOrigin",
    "SkipNonfiniteState",
    "SkipSpikesState",
    "SpikeWarning",
    "Status",
    "ZeroNonfiniteState",
    "audit",
    "batch_norm",
    "checked",
    "diagnose",
    "guard",
    "health",
    "init_batch_stats",
    "load_dump",
    "precision",
    "ranges",
    "record_health",
    "safe_angle",
    "safe_arccos",
    "safe_arcsin",
    "safe_arctan2",
    "safe_arctanh",
    "safe_cast",
    "safe_cdist",
    "safe_clip_by_global_norm",
    "safe_cosine_similarity",
    "safe_divide",
    "safe_exp",
    "safe_kl_divergence",
    "safe_log",
    "safe_log_softmax",
    "safe_logaddexp",
    "safe_logsumexp",
    "safe_mean",
    "safe_norm",
    "safe_normalize",
    "safe_power",
    "safe_rsqrt",
    "safe_segment_max",
    "safe_segment_mean",
    "safe_segment_min",
    "safe_segment_softmax",
    "safe_softmax",
    "safe_sqrt",
    "safe_std",
    "safe_var",
    "safe_xlogy",
    "skip_nonfinite",
    "skip_spikes",
    "stabilize",
    "watch",
    "zero_nonfinite",
]
