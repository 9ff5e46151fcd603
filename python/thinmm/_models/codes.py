"""Joining, cutting and editing quantised weights by their codes, so that no other value changes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thinmm import _packing
from thinmm._packed import PackedWeight

BLOCK_SPAN = 128  # The rows, and the columns, that share a block scale.
_BY_ROW = ("scale", "zero", "offset", "row_scale")


def as_bytes(tensor: Tensor) -> Tensor:
    """PyTorch lacks most operations on 8-bit floats."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _cat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([as_bytes(tensor) for tensor in tensors]).view(tensors[0].dtype)


def _parts(packed: PackedWeight) -> dict[str, Any]:
    """As `parts()`, with a scale that spans whole rows repeated for each of them."""
    parts, count = dict(packed.parts()), packed.shape[0]
    scale = parts["scale"]
    if scale.shape[1] == 1 and len(scale) != count:
        span = count if len(scale) == 1 else BLOCK_SPAN
        parts["scale"] = as_bytes(scale).repeat_interleave(span, 0)[:count].view(scale.dtype)
    return parts


def _has_blocks(packed: PackedWeight, parts: dict[str, Any]) -> bool:
    return bool(len(parts["scale"]) != packed.shape[0])


def _kind(packed: PackedWeight, parts: dict[str, Any]) -> tuple[Any, ...]:
    forms = {
        name: (part.dtype, part.shape[1:]) if name in _BY_ROW else torch.as_tensor(part).tolist()
        for name, part in parts.items()
        if part is not None
    }
    blocks = _has_blocks(packed, parts)
    return packed.format, packed.dtype, packed.device, packed.shape[1:], blocks, forms


def join(weights: Sequence[PackedWeight]) -> PackedWeight | None:
    """The matrices, one below the other; None if no one weight can hold their values."""
    parts = [_parts(packed) for packed in weights]
    first, *others = map(_kind, weights, parts)
    if any(kind != first for kind in others):
        return None
    if _has_blocks(weights[0], parts[0]) and any(w.shape[0] % BLOCK_SPAN for w in weights[:-1]):
        return None
    joined: dict[str, Any] = {
        name: _cat([each[name] for each in parts]) if name in _BY_ROW and part is not None else part
        for name, part in parts[0].items()
    }
    return _packing.pack(_cat([_packing.unpack(w) for w in weights]), weights[0].format, **joined)


def rows(packed: PackedWeight, first: int, end: int) -> PackedWeight:
    """A copy of some rows of a matrix. With block scales, `first` starts a block."""
    parts = _parts(packed)
    span = BLOCK_SPAN if _has_blocks(packed, parts) else 1
    cut = {
        name: part[first // span : -(-end // span)]
        if name in _BY_ROW and part is not None
        else part
        for name, part in parts.items()
    }
    return _packing.pack(_packing.unpack(packed)[first:end], packed.format, **cut)


def round_rows_into(packed: PackedWeight, chosen: Tensor, values: Tensor) -> None:
    """Replaces the rows that the mask `chosen` picks, in a weight that thinmm quantised."""
    fresh = _packing.pack(values, packed.format, quantize=True)
    codes, parts, fresh_parts = _packing.unpack(packed), packed.parts(), _parts(fresh)
    as_bytes(codes)[chosen] = as_bytes(_packing.unpack(fresh))
    for name in _BY_ROW:
        if parts.get(name) is not None:
            as_bytes(parts[name])[chosen] = as_bytes(fresh_parts[name])
    arrays: dict[str, Any] = {n: p for n, p in parts.items() if isinstance(p, Tensor)}
    _packing.repack(packed, codes, **arrays)
