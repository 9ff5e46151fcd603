"""What a fused attention module's original `forward` gets as `self`.

When one token attends to its cache, transformers may copy or reread each key and value head for
every query head that shares it. The stand-in names an attention function that reads them once.
In a compiled step on a GPU every launch costs over a microsecond, so the rest here saves launches.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_ONE_TOKEN = "thinmm_one_token"
_LONGEST_REDUCTION = 512  # Reductions start faster than SDPA, but cost more for each token.

Projection = Callable[[Tensor], Tensor]


def is_compiled_for_gpu(x: Tensor) -> bool:
    return torch.compiler.is_compiling() and x.is_cuda


class _Proxy:
    """Has the attributes that it is given, and for all others is the real object."""

    def __init__(self, real: Any) -> None:
        object.__setattr__(self, "real", real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


class _OneTokenConfig(_Proxy):
    _attn_implementation = _ONE_TOKEN


class StandIn(_Proxy):
    def __init__(self, real: Any, x: Tensor, *projections: Projection) -> None:
        super().__init__(real)
        for name, projection in zip(
            ("q_proj", "k_proj", "v_proj", "o_proj"), projections, strict=True
        ):
            object.__setattr__(self, name, projection)
        if x.shape[-2] == 1 and real.config._attn_implementation == "sdpa":
            object.__setattr__(self, "config", _OneTokenConfig(real.config))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.real, name, value)


@functools.cache
def register() -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(_ONE_TOKEN, _attend)


def _attend(
    module: StandIn, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> Any:
    """q is [batch, heads, 1, d], k and v [batch, shared heads, cache, d]."""
    is_plain = not options.get("dropout") and options.get("position_bias") is None
    # Without a mask, a GPU has a kernel of its own for shared heads.
    gains = q.is_cpu if mask is None else mask.ndim == 4 and mask.shape[1] == 1
    if not gains or not is_plain:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        return ALL_ATTENTION_FUNCTIONS["sdpa"](module.real, q, k, v, mask, **options)
    (batch, heads, _, width), length = q.shape, k.shape[2]
    # The query heads that share a key head are taken as so many tokens of that head.
    grouped = q.reshape(batch, k.shape[1], -1, width)
    scale = options.get("scaling") or width**-0.5
    if mask is not None and is_compiled_for_gpu(q) and batch == 1 and length <= _LONGEST_REDUCTION:
        values = attend_by_reductions(grouped, k, v, mask, scale)
    else:
        values = torch.nn.functional.scaled_dot_product_attention(grouped, k, v, mask, scale=scale)
    return values.reshape(batch, 1, heads, -1), None


def attend_by_reductions(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Compiles to two kernels that spread over the GPU; SDPA's has one block for each head."""
    scores = (q.float().unsqueeze(3) * k.float().unsqueeze(2)).sum(-1) * scale
    lowest = torch.finfo(scores.dtype).min
    scores = scores.masked_fill(~mask, lowest) if mask.dtype == torch.bool else scores + mask
    values = v.float().mT.unsqueeze(2)
    spread = scores.unsqueeze(3).expand(-1, -1, -1, v.shape[-1], -1)
    shares = (spread - spread.amax(-1, keepdim=True)).exp()
    return ((shares * values).sum(-1) / shares.sum(-1)).to(q.dtype)


def written_together(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The same values. Inductor fuses kernels that read the same memory, and now both writes do."""
    both = torch.where(torch.arange(2, device=k.device) == 0, k.unsqueeze(-1), v.unsqueeze(-1))
    return both[..., 0], both[..., 1]


def advance_together(cache: Any) -> None:
    """Adds zero, which makes Inductor store every layer's length in one kernel, not one each."""
    lengths = [getattr(layer, "cumulative_length", None) for layer in cache.layers]
    if counters := [length for length in lengths if isinstance(length, Tensor)]:
        torch._foreach_add_(counters, 0)
