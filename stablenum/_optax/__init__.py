"""Optax transformations that keep a bad gradient out of the parameters, and record how a run is doing.

Compiled code cannot raise, so these never branch. They compute the update as usual, reduce it to one boolean,
and select the new state or the old one. What happened is counted in the optimizer's state, where `health`
reads it.

Take `skip_nonfinite(optax.adam(0.1))` and the gradient [1e30, 1]. `attempt.py` runs Adam. The gradient and
the update are finite, but the second moment is [inf, 0.001]. `skipping.py` returns zeros and the old state,
and adds 1 to `total_skips`. It also leaves a mark in the jaxpr (see `_marks.py`), which points at the arrays
that it checked. If the run keeps skipping, `guard` follows that mark back to the line that overflowed.
`skip_spikes` takes the same steps, with one more reason to skip, from `spikes.py`.

Stored states name their modules, so the state classes must stay in the files where they are.
"""
