"""The primitives and scopes that `stabilize` knows by name. Their singular points are in `nudges.py`."""

from stablenum._primitives import Kind, names_where

PRODUCTS = names_where(lambda op: op.kind is Kind.PRODUCT and op.sums)
SOLVES = names_where(lambda op: op.flow.endswith("_solve"))
CONTROL_FLOW = names_where(lambda op: op.kind is Kind.CONTROL)
# Inlining these would lose the rule that they carry.
HAVE_RULES = names_where(lambda op: op.own_rule)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "sign")
# JAX can linearize these, but not split their forward-mode derivative into a value and a tangent.
NEED_LINEARIZE = ("xla_metadata_call", "compute_on")
# These mean something else in another dtype.
READ_BITS = ("bitcast_convert_type", "nextafter", "ffi_call")
# These only tell the host something.
MESSAGES = tuple(name for name in names_where(lambda op: op.kind is Kind.EFFECT) if name != "io_callback")
# These are positive where their operand is.
KEEP_SIGN = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "copy", "stop_gradient", "pvary")
# These are constant between jumps.
STEPS = ("floor", "ceil", "round")

# Named scopes outlive differentiation. These mark a derivative that the function takes itself.
INNER_VALUE, INNER_SLOPE = "stablenum_inner_value", "stablenum_inner_slope"
# This marks the choice between a plain derivative and its repair.
REPAIR_SCOPE = "stablenum_repair"
