"""mlx-lm's transformer blocks, which take a new token in one call into C.

Layer by layer, a block would wait for MLX's thread six times. Nothing is kept between calls, so a
block follows every change to its layers and its cache.
"""

import functools
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import llama, qwen2, qwen3
from mlx_lm.models.cache import KVCache
from mlx_lm.models.rope_utils import Llama3RoPE
from numpy.typing import NDArray

from thinmm import _core, decoder
from thinmm._errors import Error
from thinmm._mlx.layers import Accelerated, Multiplying, or_by_mlx
from thinmm._mlx.small_layers import RMSNorm, RoPE, values_of


class _UnknownPart(Exception):
    """A layer that was skipped, patched or replaced, as by a LoRA adapter."""


def _linear(layer: Any, x: mx.array) -> decoder.Linear:
    if not (isinstance(layer, Multiplying) and (prepared := layer._prepared_for(x))):
        raise _UnknownPart
    return decoder.Linear(prepared.matrices[0], prepared.biases[0])


def _norm(layer: Any, x: mx.array) -> decoder.Norm:
    if type(layer) is not RMSNorm or layer["weight"].dtype != x.dtype:
        raise _UnknownPart
    return decoder.Norm(values_of(layer["weight"]), layer.eps)


@functools.lru_cache(maxsize=4)
def _even_frequencies(dims: int, base: float, scale: float) -> NDArray[np.float32]:
    return (scale * base ** (-np.arange(0, dims, 2) / dims)).astype(np.float32)


def _frequencies(rope: Any) -> Any:
    if type(rope) is RoPE and "_freqs" not in rope:
        return _even_frequencies(rope.dims, rope.base, rope.scale)
    if type(rope) is Llama3RoPE:
        return 1 / values_of(rope["_freqs"])
    raise _UnknownPart


def _is_unpatched(family: Any) -> bool:
    calls = (cls.__call__ for cls in (family.TransformerBlock, family.Attention, family.MLP))
    return all(getattr(call, "__globals__", None) is vars(family) for call in calls)


def _described(block: Any, family: Any, x: mx.array, head_dim: int) -> decoder.Layer:
    attention, mlp = block["self_attn"], block["mlp"]
    if (type(attention), type(mlp)) != (family.Attention, family.MLP) or not _is_unpatched(family):
        raise _UnknownPart
    return decoder.Layer(
        attention.n_heads,
        attention.n_kv_heads,
        head_dim,
        qkv=tuple(_linear(attention[name], x) for name in ("q_proj", "k_proj", "v_proj")),
        output=_linear(attention["o_proj"], x),
        attention=decoder.Attention(
            q_norm=_norm(attention["q_norm"], x) if family is qwen3 else None,
            k_norm=_norm(attention["k_norm"], x) if family is qwen3 else None,
            frequencies=_frequencies(attention["rope"]),
            adjacent_pairs=bool(attention["rope"].traditional),
            scale=attention.scale,
        ),
        gate_up=(_linear(mlp["gate_proj"], x), _linear(mlp["up_proj"], x)),
        down=_linear(mlp["down_proj"], x),
        attention_norm=_norm(block["input_layernorm"], x),
        mlp_norm=_norm(block["post_attention_layernorm"], x),
    )


def _is_plain_and_begun(cache: Any) -> bool:
    return type(cache) is KVCache and cache.keys is not None


def _with_room(cached: mx.array, length: int) -> NDArray[Any]:
    """A copy, as a write to MLX's memory would reach every array that shares it."""
    values = values_of(cached)
    batch, heads, _, head_dim = values.shape
    copy = np.empty((batch, heads, length + 1, head_dim), values.dtype)
    copy[:, :, :length] = values[:, :, :length]
    return copy


class _Block(Accelerated):
    _family: Any

    def _stepped(self, x: mx.array, mask: Any, cache: Any) -> Any:
        is_one_token = x.ndim == 3 and x.shape[1] == 1 and mask is None
        if not (is_one_token and _is_plain_and_begun(cache)):
            return None
        length = cache.offset
        try:
            layer = _described(self, self._family, x, cache.keys.shape[-1])
            hidden = values_of(x)[:, 0].copy()
            keys, values = _with_room(cache.keys, length), _with_room(cache.values, length)
            step = decoder.Step(decoder.Decoder([layer]), hidden, np.full(len(hidden), length))
            step.attach([(keys, values)])
        except (_UnknownPart, Error):  # The layers take what a step does not, or say why not.
            return None
        step.run()
        new = (_core.convert(each[:, :, length:], "mlx") for each in (keys, values))
        cache.update_and_fetch(*new)
        # The result does not depend on the update, and no other thread could evaluate it later.
        mx.async_eval(cache.keys, cache.values)  # type: ignore[no-untyped-call]
        return _core.convert(hidden[:, None], "mlx")

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        return or_by_mlx(self._stepped, super().__call__, x, mask, cache)  # type: ignore[misc]


# Each is nested so that it keeps the name that a printed model shows, and can still be pickled.
class Llama:
    class TransformerBlock(_Block, llama.TransformerBlock):
        _family = llama


class Qwen2:
    class TransformerBlock(_Block, qwen2.TransformerBlock):
        _family = qwen2


class Qwen3:
    class TransformerBlock(_Block, qwen3.TransformerBlock):
        _family = qwen3


CLASSES: list[type[Accelerated]] = [
    Llama.TransformerBlock,
    Qwen2.TransformerBlock,
    Qwen3.TransformerBlock,
]
