"""Runs the batches of a Keras model under `guard`.

A callback only hears of a batch after it has run, when the weights are already NaN. So at the start of each
batch the callback puts its own function in place of Keras's, for that one call.

Take `model.fit(x, y, callbacks=[sn.keras.Guard(skip=True)])`. Keras calls `model.train_function` with lists
of variables, and reaches `loop.py`. `step.py` names each variable by its path and wraps the model's
`train_step`, and `guards.py` runs that under `guard`. If the batch passes, Keras gets the new variables. If
it fails, `loop.py` returns the old ones, as if the batch had not been there. `hooks.py` covers what Keras
does between batches and at the end.
"""
