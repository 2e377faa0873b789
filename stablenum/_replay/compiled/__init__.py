"""The replay as one compiled program, in which XLA fuses and rounds as it does in the real step.

For example, `a * b - a * b` is 0 when each operation runs alone. With a fused multiply-add it is the rounding
error of one product, which may be negative, and its square root is then NaN.
"""
