"""`stablenum run`, which guards every compiled call of a program that has never heard of stablenum.

Take `stablenum run train.py`. `launch.py` runs the script as Python would, after `hooks.py` has asked to hear
of the import of JAX. Once the script has imported it, `jax.jit` is replaced, so `@jax.jit` in the script and
in its libraries returns a `Watched` function. Each call of that from Python goes through the machinery of
`guard`, by way of `session.py`. When step 7 returns a NaN, `news.py` decides whether that is worth a search
and a report, and the call returns what it would have under `python`.

Nothing here checks a value, and only `session.py` and `news.py` import JAX.
"""
