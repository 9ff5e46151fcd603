"""What a fused module's original `forward` gets as `self`.

When one token attends to its cache, transformers may copy or reread each key and value head for
every query head that shares it. The stand-in names an attention function that reads them once.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from thinmm._models.reach import is_library_code

_ONE_TOKEN = "thinmm_one_token"
_stock: list[Any] = []  # transformers' registry of attention functions, and its own "sdpa".


class Proxy:
    """Has the attributes that it is given, and for all others is the real object."""

    def __init__(self, real: Any, **attributes: Any) -> None:
        # One at a time: PyTorch 2.11 cannot compile an update of `__dict__`.
        for name, value in {**attributes, "real": real}.items():
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.real, name, value)


@functools.cache
def register() -> None:
    """transformers must have been imported."""
    registry = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    registry.register(_ONE_TOKEN, _attend)
    if is_library_code(registry["sdpa"]):
        _stock.extend([registry, registry["sdpa"]])


def one_token_config(module: Any, x: Tensor) -> dict[str, Any]:
    """The attribute with which a stand-in for `module` reads shared heads once, where it can."""
    config = getattr(module, "config", None)
    if x.shape[-2] == 1 and _stock and getattr(config, "_attn_implementation", None) == "sdpa":
        return {"config": Proxy(config, _attn_implementation=_ONE_TOKEN)}
    return {}


def _attend(
    module: Proxy, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    """q is [batch, heads, 1, d], k and v [batch, shared heads, cache, d]."""
    (registry, stock), mask = _stock, attention_mask
    is_plain = not options.get("dropout") and all(
        options.get(name) is None for name in ("position_bias", "softcap", "s_aux")
    )
    # Without a mask, a GPU has a kernel of its own for shared heads.
    gains = q.is_cpu if mask is None else mask.ndim == 4 and mask.shape[1] == 1
    if not gains or not is_plain or q.shape[2] != 1 or registry["sdpa"] is not stock:
        return registry["sdpa"](module.real, q, k, v, mask, **options)
    batch, heads, _, width = q.shape
    # The query heads that share a key head are taken as so many tokens of that head.
    grouped, scale = q.reshape(batch, k.shape[1], -1, width), options.get("scaling")
    values = torch.nn.functional.scaled_dot_product_attention(grouped, k, v, mask, scale=scale)
    return values.reshape(batch, 1, heads, -1), None
