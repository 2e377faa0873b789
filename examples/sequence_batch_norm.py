"""Batch norm over sequences of shape (40, 10, 1), whose scale gets a NaN gradient from a wrong rule.

A fused batch norm has a hand-written derivative. This one was written for channels-first input and
counts its elements from the wrong axis, which here has size 1. The forward pass is right.
"""

import jax
import jax.numpy as jnp

import stablenum as sn

EPSILON = 1e-5


@jax.custom_vjp
def fused_batch_norm(x, scale, mean, var):
    return (x - mean) * jax.lax.rsqrt(var + EPSILON) * scale


def _backward(saved, cotangent):
    x, scale, mean, var = saved
    count = x.shape[-1]  # The length of a sequence, if the channels came first.
    inverse = jax.lax.rsqrt(var * (count - 1) / (count - 1) + EPSILON)
    return cotangent * scale * inverse, (cotangent * (x - mean) * inverse).sum((0, 1)), None, None


fused_batch_norm.defvjp(lambda *args: (fused_batch_norm(*args), args), _backward)


def plain(scale, x, stats, training):
    mean, var = (x.mean((0, 1)), x.var((0, 1))) if training else stats
    return jnp.mean(fused_batch_norm(x, scale, mean, var) ** 2)


def cured(scale, x, stats, training):
    return jnp.mean(sn.batch_norm(x, stats, training=training, scale=scale)[0] ** 2)


def main():
    """Returns, for training and for inference, the report, the plain loss and the cured loss and gradient."""
    x = jax.random.normal(jax.random.key(0), (40, 10, 1))
    results = []
    for training in (True, False):
        args = jnp.ones(1), x, sn.init_batch_stats(1), training
        report = sn.diagnose(jax.grad(plain), *args)
        loss, gradient = sn.guard(jax.value_and_grad(cured))(*args)
        print(f"training={training}: {report}\n\nWith sn.batch_norm the gradient is {gradient}.\n")
        results.append((report, plain(*args), loss, gradient))
    return results


if __name__ == "__main__":
    main()
