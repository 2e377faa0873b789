"""Small steps, and the proof that a finding holds, which takes nothing from stablenum."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import stablenum as sn
from tests.support import all_finite


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def layers(*widths):
    return [
        {"w": normal(a, b, seed=i) / np.float32(a**0.5), "b": 0.1 * normal(b, seed=i)}
        for i, (a, b) in enumerate(itertools.pairwise(widths))
    ]


def predict(params, x):
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def training(loss, params, **batch):
    """Returns a step under Adam, and its first arguments."""
    tx = optax.adam(1e-3)

    @jax.jit
    def step(params, opt_state, batch):
        value, grads = jax.value_and_grad(loss)(params, **batch)
        updates, opt_state = tx.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, value

    return step, params, jax.jit(tx.init)(params), batch


def weighted_mean(x, weights):
    return (x * weights).sum() / weights.sum()  # guilty


WEIGHTED = jnp.array([0.3, -1.2, 2.0, 0.7]), jnp.array([2.0, 0.5, 1.5, 3.0])


def audited(step, *args, **options):
    """No test depends on how quick the machine is."""
    return sn.audit(step, *args, **{"budget": None, **options})


def proven(step, *args, **options):
    """Returns the one finding. It must be on the marked line, and the bare step must fail on its inputs."""
    result = audited(step, *args, **options)
    assert result.complete and len(result.findings) == 1, str(result)
    (finding,) = result.findings
    assert finding.origin.source.endswith("# guilty"), str(result)
    inputs, keywords = finding.inputs
    assert all_finite([x for x in jax.tree.leaves(inputs) if not isinstance(x, str)])
    with np.errstate(all="ignore"):
        assert not all_finite(step(*inputs, **keywords))
    return finding


def assert_clean(step, *args, **options):
    result = audited(step, *args, **options)
    assert result.ok and result.complete and result.runs > 1, str(result)
    return result
