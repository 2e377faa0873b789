"""Three train steps, from memory-bound to compute-bound."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

CLASSES = 10
INPUTS = {"mlp": (256, 784), "convnet": (64, 32, 32, 3), "transformer": (8, 128, 32)}


class Network(nn.Module):
    kind: str
    norms: Any
    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        features = getattr(self, f"_{self.kind}")(x)
        return nn.Dense(CLASSES)(features.mean(range(1, features.ndim - 1)))

    def _mlp(self, x: jax.Array) -> jax.Array:
        return nn.Sequential([layer for _ in range(3) for layer in (nn.Dense(512), nn.relu)])(x)

    def _convnet(self, x: jax.Array) -> jax.Array:
        for stage in range(3):
            x = nn.Conv(16 << stage, kernel_size=(3, 3), strides=(2, 2))(x)
            x = nn.relu(self.norms.BatchNorm(use_running_average=False)(x))
        return x

    def _transformer(self, x: jax.Array) -> jax.Array:
        stream, causal = nn.Dense(128)(x), np.tri(x.shape[1], dtype=bool)[None, None]
        for _ in range(self.depth):
            attended = nn.MultiHeadAttention(4)(self.norms.LayerNorm()(stream), mask=causal)
            hidden = nn.Dense(512)(self.norms.LayerNorm()(stream := stream + attended))
            stream = stream + nn.Dense(128)(nn.gelu(hidden))
        return stream


def _unchanged(x: Any) -> Any:
    return x


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model under AdamW. Example weights of zero make its loss 0/0."""

    kind: str
    norms: Any = nn
    depth: int = 4
    optimizer: Callable[[Any], Any] = _unchanged
    loss: Callable[[Any], Any] = _unchanged

    def make(self) -> tuple[Callable[..., Any], Any, Any]:
        """Returns `step(state, batch) -> (state, loss)`, which is not jitted, and its first arguments."""
        rng, shape = np.random.default_rng(0), INPUTS[self.kind]
        examples = rng.standard_normal(shape, np.float32), rng.integers(CLASSES, size=shape[0])
        batch = jax.device_put((*examples, np.ones(shape[0], np.float32)))
        network, tx = Network(self.kind, self.norms, self.depth), self.optimizer(optax.adamw(1e-4))
        others = jax.jit(network.init)(jax.random.key(0), batch[0])
        params = others.pop("params")

        def objective(params: Any, others: Any, batch: Any) -> Any:
            x, labels, weights = batch
            logits, others = network.apply({**others, "params": params}, x, mutable=list(others))
            entropy = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            return (weights * entropy).sum() / weights.sum(), others

        def step(state: Any, batch: Any) -> Any:
            differentiate = jax.value_and_grad(self.loss(objective), has_aux=True)
            (loss, others), grads = differentiate(state["params"], state["others"], batch)
            updates, moments = tx.update(grads, state["moments"], state["params"])
            return {
                "params": optax.apply_updates(state["params"], updates),
                "others": others,
                "moments": moments,
            }, loss

        return step, {"params": params, "others": others, "moments": tx.init(params)}, batch
