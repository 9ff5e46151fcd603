"""Prefill-sized calls, which PyTorch's own GEMM does faster than kernels built for few rows.

The extension has validated them, and has kept those that are batch-invariant or force a tactic.
The result is still rounded once: whatever the GEMM cannot fuse is applied to its fp32 sums.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from thinmm import _core
from thinmm._packed import PackedWeight, unpack
from thinmm._torch.activations import ACTIVATIONS
from thinmm._torch.entry import as_dtype

# Up to this many rows, reading a packed weight in place beats unpacking it first.
MOST_PACKED_ROWS = 768

_SCALE_PER_BLOCK = 3  # Of tmm_scaling.
_HAS_FP32_SUMS = hasattr(torch.ops.aten.mm, "dtype")


@functools.cache
def _cpu_has_bf16_gemm() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_amx_tile_supported())


def _torch_is_faster(x: Tensor, needs_fp32_sums: bool) -> bool:
    if x.is_cuda:
        return _HAS_FP32_SUMS or not needs_fp32_sums
    return not needs_fp32_sums and x.dtype == torch.bfloat16 and _cpu_has_bf16_gemm()


def _is_aligned(matrix: Tensor) -> bool:
    steps = matrix.stride()
    return matrix.data_ptr() % 16 == 0 and all(step == 1 or step % 8 == 0 for step in steps)


def _fuses(bias: Tensor, x: Tensor, weight: Any, out: Tensor | None) -> bool:
    """cuBLAS adds a bias before it rounds, but only in its kernels for aligned matrices."""
    return (
        bias.dtype == x.dtype
        and len(weight.shape) == 2
        and not any(extent % 8 for extent in weight.shape)
        and all(_is_aligned(each) for each in (x, weight, out) if isinstance(each, Tensor))
    )


def _gemm(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """out = a @ b + bias, for a contiguous out. Autocast leaves the `out=` forms alone."""
    if b.dim() > 2:
        a, b = (each.expand(*out.shape[:-2], -1, -1).flatten(0, -3) for each in (a, b))
        out = out.flatten(0, -3)
    elif a.dim() > 2:
        a, out = a.flatten(0, -2), out.flatten(0, -2)
    if bias is not None:
        # cuBLASLt's fused bias must be dense, and has faulted on unaligned addresses.
        if bias.stride(0) != 1 or bias.data_ptr() % 16:
            bias = bias.clone(memory_format=torch.contiguous_format)
        torch.addmm(bias, a, b, out=out)
    elif out.dtype == a.dtype:
        (torch.mm if b.dim() == 2 else torch.bmm)(a, b, out=out)
    else:
        (torch.mm if b.dim() == 2 else torch.bmm)(a, b, out_dtype=out.dtype, out=out)


def _finish(
    sums: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    gate: str | None,
    residual: Tensor | None,
    out: Tensor,
) -> None:
    if scale is not None:
        sums.mul_(scale)
    if bias is not None:
        sums.add_(bias)
    value, up = sums.tensor_split(2, -1) if gate else (sums, None)
    value = ACTIVATIONS[activation](value)
    # The last step writes to out itself, which saves a pass over the sums.
    if residual is not None:
        torch.add(value if up is None else value.mul_(up), residual, out=out)
    elif up is not None:
        torch.mul(value, up, out=out)
    elif value is not out:
        out.copy_(value)


def _is_worth_unpacking(weight: PackedWeight, rows: int) -> bool:
    # Scales that vary along k cannot be applied to the sums, and would round the weight.
    return rows > MOST_PACKED_ROWS and weight._layout[2] != _SCALE_PER_BLOCK


def _unpacked(weight: PackedWeight, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The exact values as `dtype`, and what multiplies each column of the product."""
    if weight.format == "fp8":
        return unpack(weight).to(dtype), weight.scale.flatten()
    return unpack(weight), None


def _multiply(name: str, *arguments: Any) -> Any:
    x, weight, bias, out, out_dtype, activation, gate, residual = arguments[:8]
    dtype = (as_dtype(out_dtype) or x.dtype) if out is None else out.dtype
    is_packed = isinstance(weight, PackedWeight)
    needs_fp32_sums = bool(
        activation
        or gate
        or dtype != x.dtype
        or residual is not None
        or (bias is not None and not _fuses(bias, x, weight, out))
        or (is_packed and weight.format == "fp8")
    )
    rows = x.shape[:-1]
    stays_packed = is_packed and not _is_worth_unpacking(weight, math.prod(rows))
    if stays_packed or 0 in weight.shape or not _torch_is_faster(x, needs_fp32_sums):
        return getattr(_core, name)(*arguments)

    weight, scale = _unpacked(weight, x.dtype) if is_packed else (weight, None)
    if name == "linear":
        weight = weight.t()
    elif weight.dim() > 2:
        rows = (*torch.broadcast_shapes(rows[:-1], weight.shape[:-2]), rows[-1])
    n = weight.shape[-1]
    if out is None:
        out = x.new_empty((*rows, n // 2 if gate else n), dtype=dtype)
    if needs_fp32_sums:
        fits = dtype == torch.float32 and not gate and residual is None and out.is_contiguous()
        sums = out if fits else x.new_empty((*rows, n), dtype=torch.float32)
        _gemm(x, weight, None, sums)
        _finish(sums, scale, bias, activation, gate, residual, out)
    elif out.is_contiguous():
        _gemm(x, weight, bias, out)
    else:
        dense = x.new_empty(out.shape)
        _gemm(x, weight, bias, dense)
        out.copy_(dense)
    return out


linear_many_rows = functools.partial(_multiply, "linear")
matmul_many_rows = functools.partial(_multiply, "matmul")
