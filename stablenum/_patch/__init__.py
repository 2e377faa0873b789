"""Finds an edit of the user's source that cures a failure, and tries it on the inputs that failed.

Take `loss = -jnp.log(p)`, after `p = jax.nn.softmax(logits)`, where an element of `p` has underflowed.

1. The fault's traceback has the position of `jnp.log(p)`, and `drafts.py` finds that text in the file.
2. `expressions.py` sees through the name `p`, so the row `log(softmax(x))` of `table.py` fits.
   `candidates.py` makes the text `jax.nn.log_softmax(logits)` of it.
3. `truth.py` runs the unedited step in float64, where nothing underflows. It knows nothing of the edit.
4. `copying.py` makes a copy of the step in which that one function is compiled from the edited text.
   `search.py` runs the copy. If it fails at another place, that place gets an edit too.
5. The results are finite, and `judge.py` finds that they agree with the truth. So the report gets the diff.

The table only proposes. A row that fits the text and is wrong for the program fails in step 5.
"""
