"""Turns a call of thinmm.experts or route into one of a custom op. Dynamo traces this file."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from thinmm import _core
from thinmm._errors import error
from thinmm._expert_calls import ExpertsCall, RouteCall
from thinmm._options import constants_of
from thinmm._packed import PackedWeight
from thinmm._torch import state


def _is_forward_mode() -> bool:
    return bool(state.forward_ad._current_level >= 0)


def _with_gradient(call: ExpertsCall | RouteCall) -> str | None:
    """The name of an argument that autograd follows."""
    if state.is_grad_enabled():
        for name, value in zip(call._fields, call, strict=True):
            if isinstance(value, Tensor) and value.requires_grad:
                return name
    return None


def must_see(call: ExpertsCall | RouteCall) -> bool:
    """Whether autograd, a tracer or a subclass would miss a call that went straight to a kernel."""
    if not isinstance(call[0], Tensor):
        if name := _with_gradient(call):
            raise error("GRADIENT_ACROSS_FRAMEWORKS", argument=name)
        return False
    if torch.compiler.is_dynamo_compiling():
        return True
    kinds = set(map(type, call)) - {Tensor, state.Parameter}
    return bool(
        any(issubclass(kind, Tensor) for kind in kinds)
        or call[0].is_meta
        or state.dispatch_mode_count()
        or state.is_tracing()
        or state.is_transforming()
        or _is_forward_mode()
        or _with_gradient(call)
    )


def _as_tensor(array: Any) -> Any:
    is_ready = array is None or isinstance(array, (Tensor, PackedWeight))
    return array if is_ready else _core.convert(array, "torch")


def _suit_an_op(texts: list[Any], numbers: list[Any]) -> bool:
    return all(text is None or isinstance(text, str) for text in texts) and all(
        isinstance(number, (int, float, torch.SymInt)) for number in numbers
    )


def experts(given: ExpertsCall) -> Any:
    from thinmm._torch.entry import as_dtype
    from thinmm._torch.experts_ops import op_arguments

    switches = [given.weight_on_input, given.batch_invariant, given.pdl]
    if not _suit_an_op([given.activation, given.gate, given.tactic], switches):
        _core.check_experts_options(*given)
    constants = constants_of(given.activation, given.activation_constants)
    fields: list[Any] = [
        *[_as_tensor(array) for array in given[:8]], None, as_dtype(given.out_dtype),
        given.activation, [float(constant) for constant in constants] or None, given.gate,
        *[bool(switch) for switch in switches], given.tactic,
    ]  # fmt: skip
    call = ExpertsCall(*fields)
    if _is_forward_mode() and any(
        isinstance(value, Tensor) and unpack_dual(value).tangent is not None for value in call
    ):
        raise error("EXPERTS_DERIVATIVE", kind="forward-mode derivatives")
    if given.out is None:
        return torch.ops.thinmm.experts.default(*op_arguments(call))
    if name := _with_gradient(given):
        raise error("OUT_WITH_GRADIENT", argument=name)
    out = (
        given.out
        if isinstance(given.out, Tensor)
        else _core.convert(given.out, "torch", copy=False)
    )
    torch.ops.thinmm.experts_out.default(*op_arguments(call), out)
    return given.out


def _weights_in_pytorch(call: RouteCall, ids: Tensor) -> Tensor:
    logits, exists = call.logits.float(), ids >= 0
    ids = ids.clamp(min=0).long()
    if call.score == "softmax":
        weights = logits.softmax(-1).gather(-1, ids)
    elif call.score == "sigmoid":
        weights = logits.gather(-1, ids).sigmoid()
    else:
        weights = torch.nn.functional.softplus(logits.gather(-1, ids)).sqrt()
    weights = weights * exists
    if call.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if call.expert_scale is not None:
        weights = weights * call.expert_scale.float()[ids]
    scaled: Tensor = weights * call.scale
    return scaled


def route(given: RouteCall) -> tuple[Tensor, Tensor]:
    from thinmm._torch import experts_ops  # noqa: F401  It defines the op.

    counts = [given.top_k, given.groups, given.top_groups, given.renormalize, given.pdl]
    if not _suit_an_op([given.score, given.group_score], [*counts, given.scale]):
        _core.check_route_options(*given)
    fields: list[Any] = [*[_as_tensor(array) for array in given[:4]], *given[4:]]
    call = RouteCall(*fields)
    arrays = [None if array is None else array.detach() for array in call[:4]]
    ids, weights = torch.ops.thinmm.route.default(*arrays, *call[4:])
    if _is_forward_mode() or _with_gradient(call):
        # The choice has no derivative. The weights keep their bits, and take PyTorch's slope.
        followed = _weights_in_pytorch(call, ids)
        weights = weights + (followed - followed.detach())
    return ids, weights
