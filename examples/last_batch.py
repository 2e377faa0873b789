"""Two ways in which a last batch of one spoils batch norm's stored variance.

The n - 1 variance of one value is 0/0. Training does not read it, so the loss stays finite and only
evaluation shows the damage. `guard` stops at the step where it happens.

Nine samples in batches of eight leave a batch of one. That is fatal for flat features. Images survive
it until global pooling leaves one value per channel.
"""

import jax
import jax.numpy as jnp

import stablenum as sn


def plain(x, stats, training):
    """Batch norm that stores the n - 1 variance, as PyTorch does."""
    rows = x.reshape(-1, x.shape[-1])
    mean, var = (rows.mean(0), rows.var(0)) if training else stats
    unbiased = var * len(rows) / (len(rows) - 1)
    stats = sn.BatchStats(0.9 * stats.mean + 0.1 * mean, 0.9 * stats.var + 0.1 * unbiased)
    return (x - mean) * jax.lax.rsqrt(var + 1e-5), stats


def cured(x, stats, training):
    return sn.batch_norm(x, stats, training=training, momentum=0.9, unbiased=True)


def model(norm, stats, x, training):
    """Returns a loss and the new statistics. Images are normalised before and after global pooling."""
    stats = dict(stats)
    if x.ndim == 4:
        x, stats["pixels"] = norm(x, stats["pixels"], training)
        x = jax.nn.relu(x).mean((1, 2), keepdims=True)
    x, stats["features"] = norm(x, stats["features"], training)
    return jnp.mean((x - 1) ** 2), stats


def epoch(step, norm, data):
    """Returns the last training loss, and the evaluation loss after it."""
    stats = {"pixels": sn.init_batch_stats(3), "features": sn.init_batch_stats(3)}
    for start in range(0, len(data), 8):
        loss, stats = step(norm, stats, data[start : start + 8], True)
    return loss, step(norm, stats, data, False)[0]


def main():
    """Returns, for flat and for pooled features, the plain losses, the error and the cured losses."""
    step, results = jax.jit(model, static_argnums=(0, 3)), []
    for name, shape in (("Nine samples in batches of eight", (9, 3)), ("After global pooling", (9, 4, 4, 3))):
        data = jax.random.normal(jax.random.key(0), shape)
        unguarded, errors = epoch(step, plain, data), []
        epoch(sn.guard(step, on_error=errors.append), plain, data)
        safe = epoch(sn.guard(step), cured, data)
        print(f"{name}: the training loss is {unguarded[0]:.3f} and the evaluation loss {unguarded[1]}.")
        print(
            f"\nNonFiniteError: {errors[0]}\n\nWith sn.batch_norm they are {safe[0]:.3f} and {safe[1]:.3f}.\n"
        )
        results.append((unguarded, errors[0], safe))
    return results


if __name__ == "__main__":
    main()
