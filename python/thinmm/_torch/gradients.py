"""Derivatives of the custom ops, in plain PyTorch. The sums before the activation are computed
again instead of being kept, since the kernels never write them.
"""

from typing import Any, cast

import torch
from torch import Tensor

from thinmm._torch.activations import ACTIVATIONS, TIMES_SLOPE
from thinmm._torch.call import Call

_OPERANDS = 4  # x, weight, bias and residual lead the arguments.


def remember(name: str, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    call = Call(*inputs)
    ctx.save_for_backward(call.x, call.weight, call.bias)
    ctx.save_for_forward(call.x, call.weight, call.bias)
    ctx.operation, ctx.result_dtype = name, output.dtype
    ctx.options = inputs[_OPERANDS:]


def _recall(ctx: Any) -> Call:
    x, weight, bias = ctx.saved_tensors
    return Call(x, weight, bias, None, *ctx.options)


def _right_factor(name: str, call: Call) -> Tensor:
    """The weight's values as [..., k, n]."""
    weight = call.weight
    if call.layout is not None:
        weight = torch.ops.thinmm.unpack_weight(weight, call.layout, None, call.x.dtype)
    return weight.mT if name == "linear" else weight


def _sums(name: str, call: Call) -> Tensor:
    bare = call._replace(out_dtype=torch.float32, activation=None, gate=None, tactic=None)
    return differentiable(name, *bare)


def _through_epilogue(name: str, call: Call, gradient: Tensor) -> Tensor:
    if call.gate:
        gate, up = _sums(name, call).tensor_split(2, -1)
        of_gate = TIMES_SLOPE[call.activation](gradient * up, gate)
        return torch.cat([of_gate, gradient * ACTIVATIONS[call.activation](gate)], -1)
    if call.activation:
        return TIMES_SLOPE[call.activation](gradient.float(), _sums(name, call))
    return gradient


def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd itself sums over broadcast dimensions and casts to each operand's dtype."""
    name, call = ctx.operation, _recall(ctx)
    needs_x, needs_weight, needs_bias, needs_residual = ctx.needs_input_grad[:_OPERANDS]
    of_sums = _through_epilogue(name, call, gradient)
    narrow = of_sums.to(call.x.dtype)
    of_weight = None
    if needs_weight and name == "linear":
        of_weight = _as_rows(narrow).mT @ _as_rows(call.x)
    elif needs_weight and call.weight.dim() == 2:
        of_weight = _as_rows(call.x).mT @ _as_rows(narrow)
    elif needs_weight:
        of_weight = call.x.mT @ narrow
    return (
        narrow @ _right_factor(name, call).mT if needs_x else None,
        of_weight,
        _as_rows(of_sums).sum(0, dtype=torch.float32) if needs_bias else None,
        gradient if needs_residual else None,
        *[None] * (len(call) - _OPERANDS),
    )


def _as_rows(tensor: Tensor) -> Tensor:
    matrices: Tensor = torch.atleast_2d(tensor)
    return matrices.flatten(0, -2)


class _Multiplication(torch.autograd.Function):
    """Adds what a custom op's autograd lacks: forward mode, and the transforms of torch.func."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return getattr(torch.ops.thinmm, f"{arguments[-1]}_inference")(*arguments[:-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        remember(inputs[-1], ctx, inputs[:-1], output)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return (*backward(ctx, gradients[0]), None)

    @staticmethod
    def jvp(ctx: Any, *changes: Any) -> Tensor:
        name, call = ctx.operation, _recall(ctx)
        of_x, of_weight, of_bias, of_residual = changes[:_OPERANDS]
        change: Tensor = of_x.float() @ _right_factor(name, call).float()
        if call.layout is None:
            moved = _right_factor(name, call._replace(weight=of_weight))
            change = change + call.x.float() @ moved.float()
        if of_bias is not None:
            change = change + of_bias
        if call.gate:
            gate, up = _sums(name, call).tensor_split(2, -1)
            of_gate, of_up = change.tensor_split(2, -1)
            change = TIMES_SLOPE[call.activation](of_gate, gate) * up
            change = change + ACTIVATIONS[call.activation](gate) * of_up
        elif call.activation:
            change = TIMES_SLOPE[call.activation](change, _sums(name, call))
        if of_residual is not None:
            change = change + of_residual
        return change.to(ctx.result_dtype)


def is_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def differentiable(name: str, *arguments: Any) -> Tensor:
    if is_forward_mode() or torch._C._are_functorch_transforms_active():
        return cast(Tensor, _Multiplication.apply(*arguments, name))
    return cast(Tensor, getattr(torch.ops.thinmm, name).default(*arguments))
