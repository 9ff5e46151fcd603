"""Turns a call of thinmm.linear or matmul into one of a custom op. Dynamo traces this file."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from thinmm import _core
from thinmm._errors import error
from thinmm._options import Call, constants_of
from thinmm._packed import PackedWeight
from thinmm._torch import library  # noqa: F401  It defines the ops.
from thinmm._torch.call import KINDS, op_arguments
from thinmm._torch.gradients import differentiable, is_forward_mode

_NARROW = (torch.bfloat16, torch.float16)
_RESULT_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}


def _autocast(x: Tensor, weight: Any) -> tuple[Tensor, Any]:
    """Narrows float32 operands, as autocast does for F.linear."""
    device = x.device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return x, weight
    weight_dtype = weight.dtype if isinstance(weight, Tensor) else None
    if x.dtype == torch.float32:
        x = x.to(weight.dtype if weight_dtype in _NARROW else torch.get_autocast_dtype(device))
    if weight_dtype == torch.float32:
        weight = weight.to(x.dtype)
    return x, weight


def as_dtype(dtype: Any) -> Any:
    """PyTorch's spelling of any framework's dtype. What is no result's dtype stays as it is."""
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    return _RESULT_DTYPES.get(name.rpartition(".")[2], dtype)


def _is_usual(kind: str, value: Any) -> bool:
    """Whether a value surely suits an op's argument of this type."""
    if value is None:
        return kind[-1] == "?"
    if kind == "float[]?":
        return isinstance(value, (tuple, list)) and all(isinstance(v, float) for v in value)
    if kind == "ScalarType?":
        return isinstance(as_dtype(value), torch.dtype)
    if kind == "float":
        return isinstance(value, (float, int)) and not isinstance(value, bool)
    return kind[0] == "T" or isinstance(value, int if kind == "bool" else str)


def _as_kind(kind: str, value: Any) -> Any:
    if kind == "bool":
        return bool(value)
    if value is None or kind == "str?":
        return value
    if kind == "float[]?":
        return [float(each) for each in value]
    if kind == "ScalarType?":
        return as_dtype(value)
    if kind == "float":
        return float(value)
    return value if isinstance(value, (Tensor, PackedWeight)) else _core.convert(value, "torch")


def _refuse_gradients(call: Call) -> None:
    for name, operand in zip(Call._fields, call, strict=True):
        if isinstance(operand, Tensor) and (
            (operand.requires_grad and torch.is_grad_enabled())
            or (is_forward_mode() and unpack_dual(operand).tangent is not None)
        ):
            raise error("OUT_WITH_GRADIENT", argument="the weight" if name == "weight" else name)


def _for_op(name: str, given: Call) -> Call:
    """The call with every argument in the type that the op's schema gives it."""
    fields = dict(zip(Call._fields, given, strict=True))
    if given.activation_constants is not None and isinstance(given.activation, str):
        constants = constants_of(given.activation, given.activation_constants)
        fields["activation_constants"] = [float(v) if type(v) is int else v for v in constants]
    pairs = list(zip(KINDS, fields.values(), strict=True))
    is_packed_matmul = name == "matmul" and isinstance(given.weight, PackedWeight)
    if is_packed_matmul or not all(_is_usual(kind, value) for kind, value in pairs):
        getattr(_core, f"plan_{name}")(*given)  # Raises the error that explains it, if any.
    if given.out is not None and not isinstance(given.out, Tensor):
        pairs[Call._fields.index("out")] = "Tensor", _core.convert(given.out, "torch", copy=False)
    x, weight, *rest = [_as_kind(kind, value) for kind, value in pairs]
    return Call(*_autocast(x, weight), *rest)


def traced(name: str, given: Call) -> Any:
    call = _for_op(name, given)
    arguments = op_arguments(call)
    if call.out is not None:
        _refuse_gradients(call)
        getattr(torch.ops.thinmm, f"{name}_out").default(*arguments, call.out)
        return given.out
    if torch.is_grad_enabled() or is_forward_mode() or torch.compiler.is_exporting():
        return differentiable(name, *arguments)
    return getattr(torch.ops.thinmm, f"{name}_inference").default(*arguments)


def linear(*arguments: Any) -> Any:
    return traced("linear", Call(*arguments))


def matmul(*arguments: Any) -> Any:
    return traced("matmul", Call(*arguments))
