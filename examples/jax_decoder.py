"""Greedy decoding of SmolLM2 in JAX, with every multiplication on thinmm and under jit.

Needs jax, huggingface_hub, safetensors and tokenizers. Run: python jax_decoder.py "A prompt"
"""

import functools
import json
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import thinmm
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

fetch = functools.partial(hf_hub_download, "HuggingFaceTB/SmolLM2-135M-Instruct")
CONFIG = json.loads(Path(fetch("config.json")).read_text())
HEADS, KV_HEADS = CONFIG["num_attention_heads"], CONFIG["num_key_value_heads"]
HEAD_SIZE = CONFIG["hidden_size"] // HEADS
NEW_TOKENS = 16

linear = functools.partial(thinmm.linear, norm_eps=CONFIG["rms_norm_eps"])


def load() -> dict[str, Any]:
    """Layers that share an input are joined, and then packed. The result is an ordinary pytree."""
    saved = load_file(fetch("model.safetensors"))

    def layer(index: int) -> dict[str, Any]:
        def joined(*names: str) -> jax.Array:
            return jnp.concatenate([saved[f"model.layers.{index}.{name}.weight"] for name in names])

        return {
            "attention_norm": joined("input_layernorm"),
            "qkv": thinmm.pack(joined(*(f"self_attn.{each}_proj" for each in "qkv"))),
            "output": thinmm.pack(joined("self_attn.o_proj")),
            "mlp_norm": joined("post_attention_layernorm"),
            "gate_up": thinmm.pack(joined("mlp.gate_proj", "mlp.up_proj")),
            "down": thinmm.pack(joined("mlp.down_proj")),
        }

    return {
        "embedding": thinmm.pack(saved["model.embed_tokens.weight"]),
        "layers": [layer(index) for index in range(CONFIG["num_hidden_layers"])],
        "norm": saved["model.norm.weight"],
    }


def rotate(heads: jax.Array, position: jax.Array) -> jax.Array:
    angles = position * CONFIG["rope_theta"] ** (-jnp.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    first, second = jnp.split(heads, 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def attend(qkv: jax.Array, cache: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
    query, key, value = jnp.split(qkv.reshape(-1, HEAD_SIZE), [HEADS, HEADS + KV_HEADS])
    cache = cache.at[:, position].set(jnp.stack([rotate(key, position), value]))
    seen = jnp.arange(cache.shape[1]) <= position
    mixed = jax.nn.dot_product_attention(rotate(query, position)[None], *cache, mask=seen)
    return mixed.reshape(1, -1).astype(qkv.dtype), cache


@functools.partial(jax.jit, donate_argnames="caches")
def step(
    model: dict[str, Any], caches: list[jax.Array], token: jax.Array, position: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    x = thinmm.unpack(model["embedding"], token[None])
    for index, layer in enumerate(model["layers"]):
        qkv = linear(x, layer["qkv"], norm=layer["attention_norm"])
        mixed, caches[index] = attend(qkv, caches[index], position)
        x = linear(mixed, layer["output"], residual=x)
        inner = linear(
            x, layer["gate_up"], norm=layer["mlp_norm"], activation="silu", gate="halves"
        )
        x = linear(inner, layer["down"], residual=x)
    return linear(x, model["embedding"], norm=model["norm"], out_dtype="float32").argmax(), caches


def main(prompt: str = "The capital of France is") -> None:
    model, tokenizer = load(), Tokenizer.from_file(fetch("tokenizer.json"))
    tokens = tokenizer.encode(prompt).ids or [CONFIG["bos_token_id"]]
    length = len(tokens) + NEW_TOKENS
    caches = [jnp.zeros((2, length, KV_HEADS, HEAD_SIZE)) for _ in model["layers"]]
    caches = jax.device_put(caches, jax.devices()[0])  # As a step returns them: one compilation.
    for position in range(length - 1):
        best, caches = step(model, caches, jnp.int32(tokens[position]), jnp.int32(position))
        if position + 1 == len(tokens):
            tokens.append(int(best))
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main(*sys.argv[1:2])
