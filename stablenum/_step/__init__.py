"""Turns any call of a user's step into one traced function of flat arrays, which other tools can run again.

Take `train_step(model, optimizer, {"x": x}, train=True)`, which changes two NNX objects in place and returns
a loss. `step.py` finds out how the step was compiled, and so that `train` is static. `flatten.py` and
`nnx.py` list the variables of both objects and `x` as inputs, and the loss and the changed variables as
outputs. The result is a `TracedStep` (`traced.py`): a jaxpr, with a path such as `model/dense/kernel` for
each input and output. From it `roles.py` guesses that `x` is data, and `losses.py` which output is the loss.
"""
