"""Turns a call of thinmm.linear or matmul into one of a custom op. Dynamo traces this file."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

import thinmm
from thinmm import _core
from thinmm._errors import error
from thinmm._packed import PackedWeight
from thinmm._torch.gradients import differentiable, is_forward_mode

_NARROW = (torch.bfloat16, torch.float16)
_RESULT_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}


def _autocast(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Narrows float32 operands, as autocast does for F.linear."""
    device = x.device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return x, weight
    dtype = torch.get_autocast_dtype(device)
    if x.dtype == torch.float32:
        x = x.to(weight.dtype if weight.dtype in _NARROW else dtype)
    if weight.dtype == torch.float32:
        weight = weight.to(x.dtype)
    return x, weight


def _as_tensor(array: Any) -> Any:
    return array if array is None or isinstance(array, Tensor) else thinmm.convert(array, "torch")


def as_dtype(dtype: Any) -> Any:
    """PyTorch's spelling of any framework's dtype. What is no result's dtype stays as it is."""
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    return _RESULT_DTYPES.get(name.rpartition(".")[2], dtype)


def _refuse_gradients(*operands: Tensor | None) -> None:
    for name, operand in zip(("x", "the weight", "bias", "residual", "out"), operands, strict=True):
        if operand is not None and (
            (operand.requires_grad and torch.is_grad_enabled())
            or (is_forward_mode() and unpack_dual(operand).tangent is not None)
        ):
            raise error("OUT_WITH_GRADIENT", argument=name)


def _multiply(name: str, *arguments: Any) -> Any:
    x, weight, bias, out, out_dtype, activation, gate, residual = arguments[:8]
    static_weight, batch_invariant, pdl, tactic = arguments[8:]
    out_dtype = as_dtype(out_dtype)
    layout = weight._layout if isinstance(weight, PackedWeight) else None
    fits_schema = (
        all(text is None or isinstance(text, str) for text in (activation, gate, tactic))
        and (out_dtype is None or isinstance(out_dtype, torch.dtype))
        and all(isinstance(switch, int) for switch in (static_weight, batch_invariant, pdl))
        and weight is not None
        and (layout is None or name == "linear")
    )
    if not fits_schema:
        getattr(_core, f"plan_{name}")(*arguments)  # Raises the error that explains it.

    if layout is not None:
        weight = weight._storage
    x, weight = _autocast(x, _as_tensor(weight))
    operands = (x, weight, _as_tensor(bias), _as_tensor(residual))
    call = (
        *operands, layout, out_dtype, activation, gate,
        bool(static_weight), bool(batch_invariant), bool(pdl), tactic,
    )  # fmt: skip
    if out is not None:
        target = out if isinstance(out, Tensor) else thinmm.convert(out, "torch", copy=False)
        _refuse_gradients(*operands, target)
        getattr(torch.ops.thinmm, f"{name}_out").default(*call, target)
        return out
    if torch.is_grad_enabled() or is_forward_mode() or torch.compiler.is_exporting():
        return differentiable(name, *call)
    return getattr(torch.ops.thinmm, f"{name}_inference").default(*call)


def linear(*arguments: Any) -> Any:
    return _multiply("linear", *arguments)


def matmul(*arguments: Any) -> Any:
    return _multiply("matmul", *arguments)
