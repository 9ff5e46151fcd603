"""Derivatives of the custom ops, in plain PyTorch. The sums before the activation are computed
again instead of being kept, since the kernels never write them.
"""

from typing import Any, cast

import torch
from torch import Tensor

from thinmm._options import Call
from thinmm._packed import PackedWeight
from thinmm._torch.activations import Normed, curves, join, split
from thinmm._torch.call import call_of, op_arguments

_SAVED = tuple(map(Call._fields.index, ("x", "weight", "bias", "norm")))


def remember(name: str, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors = [inputs[place] for place in _SAVED]
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.operation, ctx.result_dtype = name, output.dtype
    ctx.options = [None if isinstance(each, Tensor) else each for each in inputs]


def _recall(ctx: Any) -> Call:
    arguments = list(ctx.options)
    for place, tensor in zip(_SAVED, ctx.saved_tensors, strict=True):
        arguments[place] = tensor
    return call_of(arguments)


def _right_factor(name: str, weight: Any, dtype: torch.dtype) -> Tensor:
    """The weight's values as [..., k, n]."""
    if isinstance(weight, PackedWeight):
        weight = torch.ops.thinmm.unpack_weight(weight._storage, weight._layout, None, dtype)
    return cast(Tensor, weight.mT if name == "linear" else weight)


def _left_factor(call: Call) -> tuple[Tensor, Normed | None]:
    if call.norm is None:
        return call.x, None
    normed = Normed.of(call.x, call.norm, call.norm_eps, call.norm_offset)
    return normed.value(call.x.dtype), normed


def _sums(name: str, call: Call) -> Tensor:
    bare = call._replace(
        out_dtype=torch.float32, activation=None, activation_constants=None, gate=None, tactic=None
    )
    return differentiable(name, *op_arguments(bare))


def _through_epilogue(name: str, call: Call, gradient: Tensor) -> Tensor:
    curve, partner_curve = curves(call.activation, call.activation_constants)
    if call.gate:
        value, partner = split(_sums(name, call), call.gate)
        of_value = curve.times_slope(gradient * partner_curve.value(partner), value)
        of_partner = partner_curve.times_slope(gradient * curve.value(value), partner)
        return join(of_value, of_partner, call.gate)
    if call.activation:
        return curve.times_slope(gradient.float(), _sums(name, call))
    return gradient


def _of_weight(name: str, call: Call, of_sums: Tensor, x: Tensor) -> Tensor:
    if name == "linear":
        return _as_rows(of_sums).mT @ _as_rows(x)
    return _as_rows(x).mT @ _as_rows(of_sums) if call.weight.dim() == 2 else x.mT @ of_sums


def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd itself sums over broadcast dimensions and casts to each operand's dtype."""
    name, call = ctx.operation, _recall(ctx)
    needed = {
        field for field, is_so in zip(Call._fields, ctx.needs_input_grad, strict=False) if is_so
    }
    x, normed = _left_factor(call)
    of_sums = _through_epilogue(name, call, gradient)
    narrow = of_sums.to(x.dtype)
    found = {"residual": gradient}
    if "weight" in needed:
        found["weight"] = _of_weight(name, call, narrow, x)
    if "bias" in needed:
        found["bias"] = _as_rows(of_sums).sum(0, dtype=torch.float32)
    if needed & {"x", "norm"}:
        found["x"] = narrow @ _right_factor(name, call.weight, x.dtype).mT
        if normed:
            found["norm"] = _as_rows(found["x"] * normed.unit).sum(0)
            found["x"] = normed.times_slope(found["x"] * normed.gain)
    return tuple(found[field] if field in needed else None for field in Call._fields)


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
        of = Call(*changes[:-1])
        x, normed = _left_factor(call)
        of_x = of.x.float()
        if normed:
            of_x = normed.times_slope(of_x) * normed.gain
            of_x = of_x if of.norm is None else of_x + normed.unit * of.norm
        change: Tensor = of_x @ _right_factor(name, call.weight, x.dtype).float()
        if not isinstance(call.weight, PackedWeight):
            change = change + x.float() @ _right_factor(name, of.weight, x.dtype).float()
        if of.bias is not None:
            change = change + of.bias
        curve, partner_curve = curves(call.activation, call.activation_constants)
        if call.gate:
            value, partner = split(_sums(name, call), call.gate)
            of_value, of_partner = split(change, call.gate)
            change = curve.times_slope(of_value, value) * partner_curve.value(partner)
            change = change + curve.value(value) * partner_curve.times_slope(of_partner, partner)
        elif call.activation:
            change = curve.times_slope(change, _sums(name, call))
        if of.residual is not None:
            change = change + of.residual
        return change.to(ctx.result_dtype)


def is_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def differentiable(name: str, *arguments: Any) -> Tensor:
    if is_forward_mode() or torch._C._are_functorch_transforms_active():
        return cast(Tensor, _Multiplication.apply(*arguments, name))
    return cast(Tensor, getattr(torch.ops.thinmm, name).default(*arguments))
