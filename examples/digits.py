"""Catch a real run's NaN, name its line, and cure it.

A small network learns scikit-learn's handwritten digits. It standardises its pixels as people
usually do, and some pixels at the edge of the images never change.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import stablenum as sn

EPOCHS, BATCH = 12, 32


def standardise(images, mean, spread):
    return (images - mean) / spread


def standardise_safely(images, mean, spread):
    return sn.safe_divide(images - mean, spread)


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        x = nn.relu(nn.BatchNorm(use_running_average=not training, momentum=0.9)(nn.Dense(256)(x)))
        return nn.Dense(10)(x)


class State(TrainState):
    batch_stats: dict


def train(prepare):
    """Trains with `prepare` as the first layer, and returns the test accuracy."""
    digits = load_digits()
    images = digits.data.astype(np.float32)
    x, x_test, y, y_test = train_test_split(images, digits.target, test_size=0.25, random_state=0)
    mean, spread = x.mean(0), x.std(0)
    model = Classifier()
    variables = jax.jit(model.init, static_argnums=2)(jax.random.key(0), x[:2], False)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(2e-3))
    state = State.create(apply_fn=model.apply, tx=tx, **variables)

    @sn.guard
    @jax.jit
    def step(state, images, labels):
        def loss_fn(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            logits, changed = model.apply(
                variables, prepare(images, mean, spread), True, mutable="batch_stats"
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), changed

        (loss, changed), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, **changed), loss

    @jax.jit
    def accuracy(state):
        variables = {"params": state.params, "batch_stats": state.batch_stats}
        return jnp.mean(model.apply(variables, prepare(x_test, mean, spread), False).argmax(-1) == y_test)

    rng = np.random.default_rng(0)
    for epoch in range(1, EPOCHS + 1):
        for rows in rng.permutation(len(x))[: len(x) // BATCH * BATCH].reshape(-1, BATCH):
            state, loss = step(state, x[rows], y[rows])
        print(f"epoch {epoch:2}  loss {loss:.3f}  test accuracy {accuracy(state):.1%}", flush=True)
    return float(accuracy(state))


def main():
    print("Training as people write it...", flush=True)
    try:
        train(standardise)
    except sn.NonFiniteError as error:
        print(f"\nNonFiniteError: {error}\n")
    print("Training with the suggested sn.safe_divide...", flush=True)
    return train(standardise_safely)


if __name__ == "__main__":
    main()
