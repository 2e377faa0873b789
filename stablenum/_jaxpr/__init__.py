"""Reads and evaluates jaxprs, JAX's traces of a function. All tools that look inside a step use this.

Take `lax.scan(lambda c, x: (c + jnp.log(x), None), 0.0, xs)`. `nodes.py` unfolds its jaxpr into a tree: a
`scan` node, with a body that holds the nodes `log` and `add`. `source.py` gives the user's line of each node,
and `phases.py` tells whether it belongs to a derivative. `dataflow.py` follows facts through the tree without
running it, such as "the carry depends on `xs`". `evaluate.py` runs the tree. A subclass of its `Evaluator`
says what to do at `log` and `add`, and gets a `scan` around that with no code of its own.
"""
