"""`guard`, `checked` and `diagnose`: run a step, and check what comes out.

A healthy call runs the user's own executable, and then one small program that sums the squares of each
output. Everything else waits until one of those sums is not finite.

Take `step = guard(train_step)`, whose call 7 returns a NaN loss. `guard.py` takes the call. `runner.py` finds
the `Plan` for its shapes, and dispatches the step and its check (`measure.py`). `backlog.py` holds the call
until the sums have reached the host, which is at once unless `lag` is set. They are not finite, so
`investigation.py` takes over. It saves the inputs (`evidence.py`), has `_replay` find the line, looks for the
rows and the growth behind it (`why.py`), and raises the error. Calls 0 to 6 only added their sums to the
history (`recorder.py`), and were compared with the loss so far (`spikes.py`).
"""
