"""The custom ops torch.ops.thinmm.linear and matmul, each in three forms, and unpack_weight.

They are opaque to torch.compile, so the kernel is chosen from the real M on every call. `NAME` is
differentiable, `NAME_out` writes to a given tensor, and `NAME_inference` is `NAME` without the
autograd layer, which doubles the cost of dispatch.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thinmm import _core
from thinmm._packed import PackedWeight
from thinmm._torch import gradients
from thinmm._torch.call import SCHEMA, Call

_library = torch.library.Library("thinmm", "FRAGMENT")


def _belongs_to_a_module(weight: Tensor) -> bool:
    """Compiled code may pass a copy that the previous kernel is still writing. A copy is never a
    parameter or a buffer, and lacks the mark that Dynamo leaves on a module's other tensors.
    """
    return (
        isinstance(weight, torch.nn.Parameter)
        or hasattr(weight, "_dynamo_static_input_type")
        or isinstance(weight, torch.nn.Buffer)
    )


def _implementation(name: str) -> Callable[..., Any]:
    routed = f"{name}_routed"

    def run(
        x: Tensor,
        weight: Any,
        bias: Tensor | None,
        residual: Tensor | None,
        layout: list[int] | None,
        out_dtype: torch.dtype | None,
        activation: str | None,
        gate: str | None,
        static_weight: bool,
        batch_invariant: bool,
        pdl: bool,
        tactic: str | None,
        out: Tensor | None = None,
    ) -> Any:
        if layout is not None:
            weight = PackedWeight(weight, tuple(layout))
        elif static_weight:
            static_weight = _belongs_to_a_module(weight)
        result = getattr(_core, routed)(
            x, weight, bias, out, out_dtype, activation, gate, residual,
            static_weight, batch_invariant, pdl, tactic,
        )  # fmt: skip
        return result if out is None else None

    return run


def _fake(name: str, *arguments: Any) -> Tensor:
    """Describes the result of a valid call. The others are refused, in C, when they run."""
    call = Call(*arguments)
    rows = tuple(call.x.shape[:-1])
    if call.layout is not None:
        n = PackedWeight(call.weight, tuple(call.layout)).shape[0]
    elif min(call.x.dim(), call.weight.dim()) < 1:
        n = 0
    elif name == "linear":
        n = call.weight.shape[0]
    else:
        n = call.weight.shape[-1]
        rows = (*torch.broadcast_shapes(rows[:-1], call.weight.shape[:-2]), *rows[-1:])
    return call.x.new_empty((*rows, n // 2 if call.gate else n), dtype=call.out_dtype)


def _define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"thinmm::{name}", fake, lib=_library)


for _name in ("linear", "matmul"):
    _run = _implementation(_name)
    _define(f"{_name}_out", f"({SCHEMA}, Tensor(a!) out) -> ()", _run, lambda *_: None)
    for _form in (_name, f"{_name}_inference"):
        _define(_form, f"({SCHEMA}) -> Tensor", _run, functools.partial(_fake, _name))
    torch.library.register_autograd(
        f"thinmm::{_name}",
        gradients.backward,
        setup_context=functools.partial(gradients.remember, _name),
        lib=_library,
    )


def _unpack(
    storage: Tensor, layout: list[int], rows: Tensor | None, dtype: torch.dtype | None
) -> Any:
    return _core.unpack(PackedWeight(storage, tuple(layout)), rows, dtype)


def _fake_unpack(
    storage: Tensor, layout: list[int], rows: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    weight = PackedWeight(storage, tuple(layout))
    n, k = weight.shape
    return storage.new_empty((n if rows is None else rows.numel(), k), dtype=dtype or weight.dtype)


_define(
    "unpack_weight",
    "(Tensor storage, int[] layout, Tensor? rows, ScalarType? dtype) -> Tensor",
    _unpack,
    _fake_unpack,
)
