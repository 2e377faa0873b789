"""The primitives and scopes that `stabilize` knows by name. Their singular points are in `nudges.py`."""

PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
SOLVES = ("triangular_solve", "tridiagonal_solve")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "sign")
CONTROL_FLOW = ("scan", "while", "cond", "shard_map")
# Inlining these would lose the rule that they carry.
HAVE_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "custom_linear_solve", "composite")
# JAX can linearize these, but not split their forward-mode derivative into a value and a tangent.
NEED_LINEARIZE = ("xla_metadata_call", "compute_on")
# These mean something else in another dtype.
READ_BITS = ("bitcast_convert_type", "nextafter", "ffi_call")
# These only tell the host something.
MESSAGES = ("debug_print", "debug_callback", "check", "inspect_sharding", "dce_sink")
# These are positive where their operand is.
KEEP_SIGN = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "copy", "stop_gradient", "pvary")
# These are constant between jumps.
STEPS = ("floor", "ceil", "round")

# Named scopes outlive differentiation. These mark a derivative that the function takes itself.
INNER_VALUE, INNER_SLOPE = "stablenum_inner_value", "stablenum_inner_slope"
# This marks the choice between a plain derivative and its repair.
REPAIR_SCOPE = "stablenum_repair"
