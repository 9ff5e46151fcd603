"""Prefill-sized calls, which PyTorch's own GEMM does faster than kernels built for few rows.

The extension has validated them, and src/gemm/many_rows.c has chosen them. The result is still
rounded once: whatever the GEMM cannot fuse is applied to its fp32 sums. A weight with groups is
rounded to x's dtype first, since scales that vary along a row cannot be applied to the sums.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from thinmm import _core
from thinmm._formats import FORMATS
from thinmm._options import Call
from thinmm._packed import PackedWeight
from thinmm._torch.activations import Normed, curves, split
from thinmm._torch.entry import as_dtype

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


def _finish(sums: Tensor, scale: Tensor | None, call: Call, out: Tensor) -> None:
    if scale is not None:
        sums.mul_(scale)
    if call.bias is not None:
        sums.add_(call.bias)
    curve, partner_curve = curves(call.activation, call.activation_constants)
    value, partner = split(sums, call.gate) if call.gate else (sums, None)
    value = curve.value(value)
    if partner is not None:
        partner = partner_curve.value(partner)
    # The last step writes to out itself, which saves a pass over the sums.
    if call.residual is not None:
        torch.add(value if partner is None else value.mul_(partner), call.residual, out=out)
    elif partner is not None:
        torch.mul(value, partner, out=out)
    elif value is not out:
        out.copy_(value)


def _scales_its_sums(weight: object) -> bool:
    format = FORMATS[weight.format] if isinstance(weight, PackedWeight) else None
    return format is not None and format.is_lossy and not format.has_groups


def _unpacked(weight: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The values as `dtype`, and what multiplies each column of the product."""
    if not isinstance(weight, PackedWeight):
        return weight, None
    weight = PackedWeight(weight._storage, weight._layout)  # Whoever packed it, to get tensors.
    if _scales_its_sums(weight):
        return _core.unpack(weight, None, None).to(dtype), weight.scale.flatten()
    return _core.unpack(weight, None, dtype), None


def many_rows(name: str, call: Call) -> Any:
    x, bias, out, gate = call.x, call.bias, call.out, call.gate
    dtype = (as_dtype(call.out_dtype) or x.dtype) if out is None else out.dtype
    needs_fp32_sums = bool(
        call.activation
        or gate
        or dtype != x.dtype
        or call.residual is not None
        or (bias is not None and not _fuses(bias, x, call.weight, out))
        or _scales_its_sums(call.weight)
    )
    if 0 in call.weight.shape or not _torch_is_faster(x, needs_fp32_sums):
        return NotImplemented

    if call.norm is not None:
        x = Normed.of(x, call.norm, call.norm_eps, call.norm_offset).value(x.dtype)
    weight, scale = _unpacked(call.weight, x.dtype)
    rows = x.shape[:-1]
    if name == "linear":
        weight = weight.t()
    elif weight.dim() > 2:
        rows = (*torch.broadcast_shapes(rows[:-1], weight.shape[:-2]), rows[-1])
    n = weight.shape[-1]
    if out is None:
        out = x.new_empty((*rows, n // 2 if gate else n), dtype=dtype)
    if needs_fp32_sums:
        fits = dtype == torch.float32 and not gate and call.residual is None and out.is_contiguous()
        sums = out if fits else x.new_empty((*rows, n), dtype=torch.float32)
        _gemm(x, weight, None, sums)
        _finish(sums, scale, call, out)
    elif out.is_contiguous():
        _gemm(x, weight, bias, out)
    else:
        dense = x.new_empty(out.shape)
        _gemm(x, weight, bias, dense)
        out.copy_(dense)
    return out
