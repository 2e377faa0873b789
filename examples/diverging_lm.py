"""A small language model in float16 that trains too fast: python examples/diverging_lm.py [report.html]

It dies of an overflow, which a wider dtype would only hide. The report says what had been growing.
"""

import pathlib
import sys
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

import stablenum as sn

TEXT = np.frombuffer("".join(topics.values()).encode("ascii", "ignore"), np.uint8)  # Python's own manual.
WIDTH, LENGTH, BATCH, STEPS = 48, 24, 8, 600


class LanguageModel(nn.Module):
    dtype: type = jnp.float16

    @nn.compact
    def __call__(self, tokens):
        half = {"dtype": self.dtype}
        x = nn.Embed(128, WIDTH, **half)(tokens) + nn.Embed(LENGTH, WIDTH, **half)(jnp.arange(LENGTH))
        attention = nn.MultiHeadDotProductAttention(num_heads=4, name="attention", **half)
        x += attention(nn.LayerNorm(**half)(x), mask=nn.make_causal_mask(tokens))
        hidden = nn.gelu(nn.Dense(2 * WIDTH, name="up", **half)(nn.LayerNorm(**half)(x)))
        x += nn.Dense(WIDTH, name="down", **half)(hidden)
        return nn.Dense(128, name="head")(nn.LayerNorm()(x))


@jax.jit
def train_step(state, tokens):
    def loss_fn(params):
        logits = state.apply_fn(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def train(peak_rate):
    """Returns the losses, and the error that ended the run, if one did."""
    model, random, losses = LanguageModel(), np.random.default_rng(0), []
    params = jax.jit(model.init)(jax.random.key(0), jnp.zeros((BATCH, LENGTH), jnp.int32))
    tx = optax.adam(optax.linear_schedule(0, peak_rate, 500))
    state, step = TrainState.create(apply_fn=model.apply, params=params, tx=tx), sn.guard(train_step)
    try:
        for _ in range(STEPS):
            starts = random.integers(len(TEXT) - LENGTH, size=(BATCH, 1))
            state, loss = step(state, TEXT[starts + np.arange(LENGTH + 1)].astype(np.int32))
            losses.append(float(loss))
    except sn.NonFiniteError as error:
        return losses, error
    return losses, None


def main(page=None):
    _, error = too_fast = train(0.5)
    print(error)
    if page:
        pathlib.Path(page).write_text(error.report._repr_html_(), encoding="utf-8")
    losses, _ = cured = train(0.005)
    print(
        f"\nAt a hundredth of that rate, and still in float16, the loss falls to {np.mean(losses[-50:]):.2f}."
    )
    return too_fast, cured


if __name__ == "__main__":
    main(*sys.argv[1:])
