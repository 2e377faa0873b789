"""Foretell, from a healthy bfloat16 run, the layer at which a pretrained T5 overflows float16. Then see it.

T5 was trained in bfloat16, and its residual stream grows past float16's limit. This is its encoder in
Flax, with weights from Hugging Face (about 300 MB). It needs three more packages:

    pip install huggingface_hub safetensors sentencepiece
"""

import json
import pathlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from sentencepiece import SentencePieceProcessor

import stablenum as sn

MODEL = "google/flan-t5-small"
TEXT = "Translate English to German: The run died after two thousand good steps."


def linear(features, dtype, name):
    return nn.Dense(features, use_bias=False, dtype=dtype, name=name)


class Block(nn.Module):
    config: dict
    dtype: str

    @nn.compact
    def __call__(self, x, position_bias):
        width, heads, depth = (self.config[key] for key in ("d_model", "num_heads", "d_kv"))
        h = nn.RMSNorm(dtype=self.dtype, name="attention_norm")(x)
        q, k, v = (linear(heads * depth, self.dtype, n)(h).reshape(-1, heads, depth) for n in "qkv")
        weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k) + position_bias)
        x += linear(width, self.dtype, "o")(jnp.einsum("hqk,khd->qhd", weights, v).reshape(len(x), -1))
        h = nn.RMSNorm(dtype=self.dtype, name="mlp_norm")(x)
        gate, up = (linear(self.config["d_ff"], self.dtype, name)(h) for name in ("wi_0", "wi_1"))
        return x + linear(width, self.dtype, "wo")(nn.gelu(gate) * up)


class Encoder(nn.Module):
    config: dict
    dtype: str

    @nn.compact
    def __call__(self, tokens):
        config = self.config
        x = nn.Embed(config["vocab_size"], config["d_model"], dtype=self.dtype, name="tokens")(tokens)
        table = nn.Embed(32, config["num_heads"], dtype=self.dtype, name="positions")
        bias = table(distance_buckets(len(tokens))).transpose(2, 0, 1)
        for number in range(config["num_layers"]):
            x = Block(config, self.dtype, name=f"block_{number}")(x, bias)
        return {"encoding": nn.RMSNorm(dtype=self.dtype, name="final_norm")(x)}


def distance_buckets(length):
    """For each direction, eight exact buckets and eight logarithmic ones up to a distance of 128."""
    offset = np.arange(length) - np.arange(length)[:, None]
    far = 8 + (2 * np.log2(np.maximum(abs(offset), 8) / 8)).astype(int)
    return 16 * (offset > 0) + np.where(abs(offset) < 8, abs(offset), np.minimum(far, 15))


def load(name):
    config = json.loads(pathlib.Path(hf_hub_download(name, "config.json")).read_text())
    stored = load_file(hf_hub_download(name, "model.safetensors"))
    params = {
        "tokens": {"embedding": stored["shared.weight"]},
        "positions": {
            "embedding": stored["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        },
        "final_norm": {"scale": stored["encoder.final_layer_norm.weight"]},
    }
    for number in range(config["num_layers"]):
        attention, mlp = (f"encoder.block.{number}.layer.{i}" for i in (0, 1))
        params[f"block_{number}"] = {
            "attention_norm": {"scale": stored[f"{attention}.layer_norm.weight"]},
            "mlp_norm": {"scale": stored[f"{mlp}.layer_norm.weight"]},
            **{n: {"kernel": stored[f"{attention}.SelfAttention.{n}.weight"].T} for n in "qkvo"},
            **{n: {"kernel": stored[f"{mlp}.DenseReluDense.{n}.weight"].T} for n in ("wi_0", "wi_1", "wo")},
        }
    return config, {"params": params}, SentencePieceProcessor(hf_hub_download(name, "spiece.model"))


def main():
    config, variables, tokenizer = load(MODEL)
    tokens = np.array(tokenizer.encode(TEXT, add_eos=True))
    found = sn.ranges(Encoder(config, "bfloat16").apply, variables, tokens)
    # Flax's norm layers square in float32 whatever their dtype, so those rows would not change.
    first = next(row for row in found.overflows("float16") if row.dtype == "bfloat16")
    print(f"{found}\n\nforetold: {first.primitive} in {first.scope} will reach {first.largest:.3g}\n")
    for dtype in ("float32", "bfloat16", "float16"):
        try:
            out = sn.guard(jax.jit(Encoder(config, dtype).apply))(variables, tokens)
        except sn.NonFiniteError as error:
            print(f"{dtype}:\nNonFiniteError: {error}")
        else:
            print(f"{dtype}: finite, up to {float(abs(out['encoding']).max()):.2f}")


if __name__ == "__main__":
    main()
