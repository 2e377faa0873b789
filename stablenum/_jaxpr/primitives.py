"""Families of primitives, by name: JAX does not export them all, and some exist in one version only."""

from __future__ import annotations


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These only rearrange elements. The last two are Equinox's.
MOVES = names("""
    all_gather all_gather_invariant all_to_all broadcast_in_dim concatenate device_put dynamic_slice
    dynamic_update_slice pad pbroadcast ppermute reshape reshard rev scatter select_n sharding_constraint
    slice split squeeze stack tile transpose unstack maybe_set select_if_vmap""")
# These return their operands.
IDENTITIES = names("""
    copy name stop_gradient pvary optimization_barrier layout_constraint nonbatchable nondifferentiable
    nondifferentiable_backward stage stablenum_mark""")
# The derivatives of these have no coefficient that could be singular.
LINEAR = names("""
    add add_any sub neg convert_element_type reduce_precision real imag conj complex reduce_sum cumsum
    reduce_window_sum gather scatter-add scatter-sub fft psum psum_invariant reduce_scatter""")
# Elementwise, and never the first to leave the finite numbers.
TAME = names("""
    neg sign floor ceil round tanh logistic erf erfc atan atan2 asinh cbrt real imag conj complex
    bessel_i0e bessel_i1e""")
ELEMENTWISE = TAME | names("""
    abs acos acosh acospi add add_any asin asinpi atan2pi atanh atanpi convert_element_type cos cosh cospi
    digamma div erf_inv exp exp2 exp2m1 expm1 fma fmuladd igamma igamma_grad_a igammac integer_pow lgamma
    log log1p log2 log2p1 mul nextafter one_minus_square polygamma polynomial pow random_gamma_grad
    reduce_precision regularized_incomplete_beta rem rsqrt sin sinh sinpi sqrt square sub tan tanpi zeta
    stablenum_scale stablenum_forward_only""")
LOGIC = names("eq ne lt le gt ge is_finite and or not")
