"""Reports as plain data and as words. Nothing here traces or runs a step.

A replay hands over the `Facts` about one operation. For `jnp.log(x)` at 0 those are the primitive "log", the
operand 0 and the result -inf. `causes.explain` finds the row of its table that fits, and returns a
`Diagnosis`: the kind `Cause.SINGULAR_VALUE`, the words "log of 0", and some `Fix`es from `hints.py`. These
become an `Origin` in a `Report`. The report lays itself out as a `Page`, which prints as text or as HTML.

Code that needs to know what went wrong reads the kind of a cause or the action of a fix, and never the words.
"""
