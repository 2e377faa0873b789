"""A run on scikit-learn's digits that survives corrupt batches, logs its health and plots it.

The loader flips bits in some batches, as a bad disk would. That gives NaNs, infinities and huge pixels.
Usage: python examples/corrupt_batches.py [plot.png]
"""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import stablenum as sn

STEPS = 600
MODEL = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(10)])
TX = optax.chain(sn.record_health("grads"), sn.skip_nonfinite(optax.adam(5e-3), patience=10))


def batches(x, y):
    rng = np.random.default_rng(0)
    for _ in range(STEPS):
        rows = rng.integers(len(x), size=64)
        images = x[rows]
        if rng.random() < 0.04:
            images.view(np.uint32)[rng.integers(64), 20:24] |= np.uint32(rng.choice([0x7F800000, 0x70000000]))
        yield images, y[rows]


@jax.jit
def step(params, opt_state, images, labels):
    def loss_fn(params):
        return optax.softmax_cross_entropy_with_integer_labels(MODEL.apply(params, images), labels).mean()

    loss, grads = jax.value_and_grad(loss_fn)(params)
    updates, opt_state = TX.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, {"loss": loss, **sn.health(opt_state)}


def plot(log, path):
    norms, nonfinite, run = (
        np.array([row[key] for row in log])
        for key in ("grads/norm", "grads/nonfinite", "skip_nonfinite/consecutive_skips")
    )
    steps, skipped = np.arange(len(log)), run > 0
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(1, 4))
    kinds = {"NaN or inf": skipped & (nonfinite > 0), "overflows Adam": skipped & (nonfinite == 0)}
    top.eventplot(
        [steps[chosen] for chosen in kinds.values()], colors=["tab:red", "tab:orange"], linelengths=0.7
    )
    top.set_yticks([0, 1], kinds)
    top.set_title(f"{skipped.sum()} of {len(log)} steps skipped, by their gradient")
    bottom.semilogy(steps[~skipped], norms[~skipped], linewidth=0.8)
    bottom.set(xlabel="step", ylabel="gradient norm of applied steps")
    figure.savefig(path, dpi=110)


def main(path="corrupt_batches.png"):
    """Returns the test accuracy and the number of skipped steps."""
    digits = load_digits()
    x, x_test, y, y_test = train_test_split(
        (digits.data / 16).astype(np.float32), digits.target, random_state=0
    )
    params = jax.jit(MODEL.init)(jax.random.key(0), x[:1])
    # A corrupt batch's own loss is NaN, which is no reason to stop. A stalled optimizer would be.
    guarded, opt_state, log = sn.guard(step, ignore="loss"), TX.init(params), []
    for number, batch in enumerate(batches(x, y), 1):
        params, opt_state, metrics = guarded(params, opt_state, *batch)
        log.append(jax.device_get(metrics))
        skips = int(metrics["skip_nonfinite/total_skips"])
        if number % 100 == 0:
            print(
                f"step {number}  loss {metrics['loss']:.3f}  norm {metrics['grads/norm']:.3g}  skips {skips}"
            )
    accuracy = float(jnp.mean(MODEL.apply(params, x_test).argmax(-1) == y_test))
    plot(log, path)
    print(f"Test accuracy {accuracy:.1%}. The plot is in {path}.")
    return accuracy, skips


if __name__ == "__main__":
    main(*sys.argv[1:])
