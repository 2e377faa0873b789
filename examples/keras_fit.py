"""Find, skip and repair a NaN in Keras's `model.fit`.

The model measures the length of an embedding. A few rows of the data are padding, all zeros, and the square
root has no slope there. The loss of that batch is finite, and the weights after it are not.
"""

import os

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np

import stablenum as sn

BATCH, EPOCHS = 16, 10


class Length(keras.layers.Layer):
    def call(self, x):
        return keras.ops.sqrt(keras.ops.sum(x * x, axis=-1, keepdims=True))


def data():
    x = np.random.default_rng(0).normal(size=(256, 4)).astype(np.float32)
    x[[100, 200]] = 0
    return x, np.linalg.norm(x * [1, 2, 3, 4], axis=1)


def fit(*callbacks):
    """Returns the loss of the last epoch."""
    keras.utils.set_random_seed(0)
    embed = keras.layers.Dense(8, use_bias=False, name="embed")
    model = keras.Sequential([keras.Input((4,)), embed, Length(name="length")], name="model")
    model.compile(keras.optimizers.Adam(0.05, name="adam"), "mse")
    history = model.fit(*data(), BATCH, EPOCHS, shuffle=False, verbose=0, callbacks=list(callbacks))
    return history.history["loss"][-1]


def main():
    losses = {"plain": fit()}
    print(f"With no guard the loss ends as {losses['plain']}.\n")

    try:
        fit(sn.keras.Guard())
    except sn.NonFiniteError as error:
        found = error
        print(f"NonFiniteError: {error}\n", *error.__notes__, "", sep="\n")

    skipping = sn.keras.Guard(skip=True)
    losses["skip"] = fit(skipping)
    print(f"skip=True drops {len(skipping.skipped)} batches, and ends at {losses['skip']:.2g}.")

    losses["repair"] = fit(sn.keras.Guard(repair=True))
    print(f"repair=True learns from every batch, and ends at {losses['repair']:.2g}.")
    return found, skipping.skipped, losses


if __name__ == "__main__":
    main()
