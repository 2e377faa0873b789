"""A language model that is ruined with no NaN: python examples/spiky_lm.py [plot.png]

It meets one bad batch, and later a learning rate that is too high. `guard` warns of both. The protected run
skips the batch, and on the second warning goes back to a checkpoint with a lower rate.
"""

import sys
import warnings
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import optax

import stablenum as sn

TEXT = np.frombuffer("".join(topics.values()).encode("ascii", "ignore"), np.uint8)  # Python's own manual.
WIDTH, LENGTH, BATCH, STEPS = 48, 16, 16, 900
BAD_STEP, RATE_RISES_AT, RATE = 100, 600, 0.005


class LanguageModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(128, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        x += nn.MultiHeadDotProductAttention(4, name="attention")(x, mask=nn.make_causal_mask(tokens))
        return nn.Dense(128, name="head")(nn.gelu(nn.Dense(2 * WIDTH, name="up")(x)))


def batch_at(step):
    starts = np.random.default_rng(step).integers(len(TEXT) - LENGTH, size=(BATCH, 1))
    weights = np.ones(BATCH, np.float32)
    weights[3] = 1e7 if step == BAD_STEP else 1  # A count of tokens that was taken for a weight.
    return {"tokens": TEXT[starts + np.arange(LENGTH + 1)].astype(np.int32), "weights": weights}


def train(is_protected):
    """Returns the loss at each step, and the reports of the warnings."""
    model = LanguageModel()
    adam = optax.scale_by_adam(b2=0.95)
    tx = sn.skip_spikes(adam) if is_protected else adam

    @sn.guard
    @jax.jit
    def train_step(params, opt_state, rate, batch):
        def loss_of(params):
            logits = model.apply(params, batch["tokens"][:, :-1])
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, 1:])
            return jnp.mean(batch["weights"] * losses.mean(1))

        loss, grads = jax.value_and_grad(loss_of)(params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return jax.tree.map(lambda p, u: p - rate * u, params, updates), opt_state, loss

    params = jax.jit(model.init)(jax.random.key(0), jnp.zeros((BATCH, LENGTH), jnp.int32))
    state, highest_rate, losses, reports = (params, tx.init(params)), np.inf, [], []
    for step in range(STEPS):
        if step == RATE_RISES_AT:
            checkpoint = state
        rate = min(RATE * 1.1 ** max(step - RATE_RISES_AT, 0), 0.3, highest_rate)
        with warnings.catch_warnings(record=True, action="always") as caught:
            *state, loss = train_step(*state, rate, batch_at(step))
        losses.append(float(loss))
        for report in (w.message.report for w in caught if w.category is sn.SpikeWarning):
            reports.append(report)
            if is_protected and not report.examples:  # No row did it, so skipping cannot help.
                state, highest_rate = checkpoint, RATE
    return losses, reports


def main(plot="spiky_lm.png"):
    runs = {"plain": train(False), "protected": train(True)}
    for report in runs["plain"][1][:2]:
        print(report, end="\n\n")
    figure = matplotlib.figure.Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, (losses, reports) in runs.items():
        (line,) = axes.plot(losses, label=name, linewidth=0.8)
        steps = [report.step for report in reports]
        axes.plot(steps, np.minimum([losses[step] for step in steps], 900), "v", color=line.get_color())
        print(f"The {name} run ends at a loss of {np.mean(losses[-50:]):.1f}.")
    axes.set(
        xlabel="step", ylabel="loss", yscale="log", ylim=(1.5, 1e3), title="A triangle marks a SpikeWarning"
    )
    axes.legend()
    figure.savefig(plot)
    return runs


if __name__ == "__main__":
    main(*sys.argv[1:])
