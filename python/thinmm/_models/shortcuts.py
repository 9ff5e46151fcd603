"""PyTorch's operations that thinmm can do on a window without unpacking it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thinmm import _gemm, _packing
from thinmm._errors import Error
from thinmm._models.store import HALF_DTYPES, Store
from thinmm._models.window import Window, read, rows_of
from thinmm._packed import PackedWeight

aten = torch.ops.aten


def note_use(store: Store) -> None:
    if is_capturing(store.memory):
        store.mark_captured()


def is_capturing(tensor: Tensor) -> bool:
    return (
        tensor.is_cuda
        and not torch.compiler.is_compiling()
        and torch._C._cuda_isCurrentStreamCapturing()
    )


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """`x @ weight + bias` straight from the store, where `weight` is the transpose of its rows."""
    if not isinstance(weight, Window) or isinstance(x, Window) or x.layout != torch.strided:
        return None
    seat = weight._cell.seat
    rows = rows_of(weight, transposed=True)
    if isinstance(bias, Window):
        bias = read(bias)
    fits = bias is None or (bias.shape == weight.shape[1:] and bias.dtype == x.dtype)
    if rows is None or not fits or x.dtype not in HALF_DTYPES or seat is not weight._cell.seat:
        return None
    if (x.dtype, x.device, x.shape[1:]) != (weight.dtype, weight.device, weight.shape[:1]):
        return None
    store, wanted = seat.store, slice(*rows)
    with torch.no_grad():  # Autograd has seen this call already.
        if not store.is_packed:
            return _gemm.linear(x, store.values[wanted], bias)
        if store.rows == weight.shape[1]:
            return _gemm.linear(x, store.values, bias)
        sums = _gemm.linear(x, store.values, out_dtype=torch.float32)[:, wanted]
        return (sums if bias is None else sums + bias).to(x.dtype).contiguous()


def _multiply_add(bias: Tensor, x: Tensor, weight: Tensor, **factors: float) -> Tensor | None:
    return _multiply(x, weight, bias) if set(factors.values()) <= {1} else None


def _look_up(weight: Tensor, indices: Tensor, *_: object) -> Tensor | None:
    if not isinstance(weight, Window) or not weight._is_whole or weight._cell.transposed:
        return None
    return look_up(weight._cell.seat.operand, indices, weight.dtype)


def look_up(packed: Any, indices: Tensor, dtype: torch.dtype) -> Tensor | None:
    if not isinstance(packed, PackedWeight) or dtype not in (*HALF_DTYPES, torch.float32):
        return None
    try:
        rows: Tensor = _packing.unpack(packed, indices.reshape(-1), dtype=dtype)
    except Error:  # PyTorch has its own error for a wrong index.
        return None
    return rows.view(*indices.shape, packed.shape[1])


# Each returns None where the general way must be taken.
SHORTCUTS: dict[Any, Callable[..., Tensor | None]] = {
    aten.mm.default: _multiply,
    aten.addmm.default: _multiply_add,
    aten.embedding.default: _look_up,
}
