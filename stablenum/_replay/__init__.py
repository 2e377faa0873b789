"""Finds the operation that produced a NaN, by running the failed call again with a tag on each element.

A tag is an integer that says where an element went bad, or 0 if it is finite. An element inherits the tag of
the operand elements that it was computed from, and an operation that makes a bad element from good ones gives
it a new tag. For `x = [-1, 0, 4]` and `mask = [False, True, True]`:

    a = sqrt(x)             values [nan,    0,   2]    tags [1, 0, 0]    sqrt produces fault 1
    b = log(a)              values [nan, -inf, 0.7]    tags [1, 2, 0]    log produces fault 2
    c = where(mask, b, 0)   values [  0, -inf, 0.7]    tags [0, 2, 0]    fault 1 is dropped
    loss = sum(c)           value  -inf                tag  2

So the origin is `log`, although `sqrt` went bad first. A second run stops at `log` and reads its operands.

`search.py` is the entry point. `host/` runs one operation at a time, and is tried first. `compiled/` runs the
step as one program, for the NaNs that only appear when XLA fuses operations. The other files serve both.
"""
