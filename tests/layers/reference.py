"""Normalization and its gradients in float64 NumPy."""

import numpy as np


def normalize(x, axes, *, mask=True, epsilon=1e-5, centre=True):
    """Return the normalized `x`, and the mean and the variance with their dimensions kept."""
    x = np.where(mask, x, 0).astype(np.float64)
    mean = np.mean(x, axes, where=mask, keepdims=True) * centre
    var = np.mean((x - mean) ** 2, axes, where=mask, keepdims=True)
    return np.where(mask, (x - mean) / np.sqrt(var + epsilon), 0), mean, var


def input_gradient(z, var, cotangent, axes, *, mask=True, epsilon=1e-5):
    """Pull `cotangent` back through `normalize`, which gave `z` and `var`."""

    def average(v):
        return np.mean(v, axes, where=mask, keepdims=True)

    return mask * (cotangent - average(cotangent) - z * average(cotangent * z)) / np.sqrt(var + epsilon)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
