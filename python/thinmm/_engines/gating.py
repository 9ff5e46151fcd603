"""An MLP's gate, up and activation in one kernel. Dynamo traces this file.

The model's `forward` stays as it is. Its `gate_up_proj` may return the activated half, which its
`act_fn` then passes on. Prefill keeps the two apart, since the framework's GEMM cannot fuse them.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

import thinmm
from thinmm._engines.serving import has_many_rows, is_static, multiply, operand_for
from thinmm._packed import PackedWeight


class UnlessActivated(nn.Module):
    def __init__(self, activation: nn.Module, width: int) -> None:
        super().__init__()
        self.activation, self.width = activation, width

    def forward(self, x: Tensor) -> Any:
        return x if x.shape[-1] == self.width else self.activation(x)


def _activation_of(module: Any) -> str | None:
    if type(module).__name__ == "GeluAndMul":
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(module.approximate)
    return "silu" if type(module).__name__ == "SiluAndMul" else None


def _place_of_activation(mlp: nn.Module, mlps: Collection[str]) -> tuple[nn.Module, str] | None:
    # vLLM adds this to a model of transformers' once it has traced the same pattern there.
    for child in mlp.children():
        if type(child).__name__ == "ActAndMulQuant":
            return child, "act"
    is_known = type(mlp).forward.__qualname__.removesuffix(".forward") in mlps
    return (mlp, "act_fn") if is_known else None


def fuse(model: nn.Module, mlps: Collection[str], served: Collection[nn.Module]) -> int:
    """`mlps` names the classes whose `forward` shows gate and up to nothing but `act_fn`."""
    count = 0
    mlp: Any
    for mlp in list(model.modules()):
        layer: Any = getattr(mlp, "gate_up_proj", None)
        if not (mlps and layer in served and (place := _place_of_activation(mlp, mlps))):
            continue
        activation = _activation_of(getattr(*place))
        if activation and not (layer.gather_output or layer.skip_bias_add):
            layer._thinmm_activation = activation
            setattr(*place, UnlessActivated(getattr(*place), layer.weight.shape[0] // 2))
            count += 1
    return count


def _activated(gate_up: Tensor, activation: str) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    # vLLM's own kernels, which take one pass.
    if gate_up.is_cuda and (kernel := getattr(torch.ops._C, f"{activation}_and_mul", None)):
        result = gate_up.new_empty(up.shape)
        kernel(result, gate_up)
        return result
    if activation == "silu":
        return nn.functional.silu(gate).mul_(up)
    return nn.functional.gelu(gate, approximate="none" if activation == "gelu" else "tanh").mul_(up)


def _fused(x: Tensor, operand: Any, bias: Tensor | None, activation: str) -> Tensor:
    static = is_static(operand)
    return thinmm.linear(
        x, operand, bias, activation=activation, gate="halves", static_weight=static
    )


@torch.library.custom_op("thinmm::gated_for_engine", mutates_args=())
def _gated(
    x: Tensor, weight: Tensor, layout: list[int] | None, bias: Tensor | None, activation: str
) -> Tensor:
    """One compiled graph serves every batch size, so the choice is made inside an op."""
    operand = PackedWeight(weight, tuple(layout)) if layout else weight
    if has_many_rows(x):
        gate_up = thinmm.linear(x, operand, bias, static_weight=is_static(operand))
        return _activated(gate_up, activation)
    return _fused(x, operand, bias, activation)


@_gated.register_fake
def _(x: Tensor, weight: Tensor, layout: list[int] | None, *_: Any) -> Tensor:
    rows = (PackedWeight(weight, tuple(layout)) if layout else weight).shape[0]
    return x.new_empty((*x.shape[:-1], rows // 2))


def apply(layer: Any, x: Any, bias: Tensor | None, deterministic: bool) -> Tensor | None:
    """As `multiply`, but with the activation where `fuse` has allowed it."""
    activation = getattr(layer, "_thinmm_activation", None)
    # Deterministic mode needs the same rounding at every batch size.
    if activation is None or deterministic or (not is_compiling() and has_many_rows(x)):
        return multiply(layer, x, bias, deterministic)
    operand = operand_for(layer, x, bias, deterministic)
    if operand is None:
        return None
    if not is_compiling():
        return _fused(x, operand, bias, activation)
    is_packed = isinstance(operand, PackedWeight)
    weight, layout = (operand._storage, list(operand._layout)) if is_packed else (operand, None)
    result: Tensor = _gated(x, weight, layout, bias, activation)
    return result
