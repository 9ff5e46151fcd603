"""The custom ops torch.ops.thinmm.experts, experts_out, experts_backward and route.

They are opaque to torch.compile, so every call plans for its real number of tokens.
An op takes the fields of an ExpertsCall, except that a packed weight is passed as its storage, and
the two weights' layouts take the place of `out`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thinmm import _core
from thinmm._errors import error
from thinmm._expert_calls import ExpertsCall, RouteCall
from thinmm._packed import PackedWeight
from thinmm._torch.experts_gradients import DIFFERENTIABLE, gradients

_ARRAYS = ExpertsCall._fields.index("out")
_EXPERTS = (
    "Tensor x, Tensor gate_up, Tensor down, Tensor ids, Tensor weights, Tensor? gate_up_bias, "
    "Tensor? down_bias, Tensor? residual, int[]? gate_up_layout, int[]? down_layout, "
    "ScalarType? out_dtype, str? activation, float[]? activation_constants, str? gate, "
    "bool weight_on_input, bool batch_invariant, bool pdl, str? tactic"
)
_ROUTE = (
    "Tensor logits, Tensor? correction, Tensor? expert_scale, Tensor? chosen, int top_k, "
    "str score, bool renormalize, int groups, int top_groups, str group_score, float scale, "
    "bool pdl"
)
_library = torch.library.Library("thinmm", "FRAGMENT")


def op_arguments(call: ExpertsCall) -> tuple[Any, ...]:
    stacks = call.gate_up, call.down
    storages = [each._storage if isinstance(each, PackedWeight) else each for each in stacks]
    layouts = [each._layout if isinstance(each, PackedWeight) else None for each in stacks]
    return (call.x, *storages, *call[3:_ARRAYS], *layouts, *call[_ARRAYS + 1 :])


def _call_of(arguments: Sequence[Any], out: Tensor | None = None) -> ExpertsCall:
    stacks = [
        stack if layout is None else PackedWeight(stack, tuple(layout))
        for stack, layout in zip(arguments[1:3], arguments[_ARRAYS : _ARRAYS + 2], strict=True)
    ]
    return ExpertsCall._make(
        [arguments[0], *stacks, *arguments[3:_ARRAYS], out, *arguments[_ARRAYS + 2 :]]
    )


def _experts_into(*arguments: Any) -> None:
    _core.experts(*_call_of(arguments[:-1], out=arguments[-1]))


def _fake_experts(*arguments: Any) -> Tensor:
    """Describes the result of a valid call. The others are refused, in C, when they run."""
    call = _call_of(arguments)
    result: Tensor = call.x.new_empty(call.x.shape, dtype=call.out_dtype)
    return result


def _fake_gradients(_change: Tensor, wanted: list[int], *arguments: Any) -> list[Tensor]:
    return [arguments[place].new_empty(arguments[place].shape) for place in wanted]


def _fake_route(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = RouteCall(*arguments)
    shape = (*call.logits.shape[:-1], call.top_k)
    return (
        call.logits.new_empty(shape, dtype=torch.int32),
        call.logits.new_empty(shape, dtype=torch.float32),
    )


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # The residual's values are not needed, and may be overwritten before the backward pass.
    ctx.save_for_backward(*inputs[: _ARRAYS - 1])
    ctx.options = inputs[_ARRAYS:]


def _backward(ctx: Any, change: Tensor) -> tuple[Tensor | None, ...]:
    wanted = [place for place in DIFFERENTIABLE if ctx.needs_input_grad[place]]
    arguments = (*ctx.saved_tensors, None, *ctx.options)
    found = torch.ops.thinmm.experts_backward(change, wanted, *arguments) if wanted else []
    by_place = dict(zip(wanted, found, strict=True))
    if ctx.needs_input_grad[_ARRAYS - 1]:
        by_place[_ARRAYS - 1] = change
    return tuple(by_place.get(place) for place in range(len(arguments)))


def _refuse_second_derivatives(*_: Any) -> None:
    raise error("EXPERTS_DERIVATIVE", kind="second derivatives")


_OPS: dict[str, tuple[str, Callable[..., Any], Callable[..., Any]]] = {
    "experts": (f"({_EXPERTS}) -> Tensor", lambda *a: _core.experts(*_call_of(a)), _fake_experts),
    "experts_out": (f"({_EXPERTS}, Tensor(a!) out) -> ()", _experts_into, lambda *_: None),
    "experts_backward": (
        f"(Tensor change, int[] wanted, {_EXPERTS}) -> Tensor[]",
        lambda change, wanted, *a: gradients(_call_of(a), change, wanted),
        _fake_gradients,
    ),
    "route": (f"({_ROUTE}) -> (Tensor, Tensor)", _core.route, _fake_route),
}
for _name, (_signature, _run, _fake) in _OPS.items():
    _library.define(_name + _signature, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"thinmm::{_name}", _fake, lib=_library)
torch.library.register_autograd("thinmm::experts", _backward, setup_context=_remember, lib=_library)
torch.library.register_autograd(
    "thinmm::experts_backward", _refuse_second_derivatives, lib=_library
)
