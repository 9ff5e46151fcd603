"""The custom ops torch.ops.thinmm.linear and matmul, each in three forms, and unpack_weight.

They are opaque to torch.compile, so the kernel is chosen from the real M on every call. `NAME` is
differentiable, `NAME_out` writes to a given tensor, and `NAME_inference` is `NAME` without the
autograd layer, which doubles the cost of dispatch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from thinmm import _core
from thinmm._formats import FORMATS
from thinmm._packed import PackedWeight
from thinmm._torch import gradients
from thinmm._torch.call import call_of, schema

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


def _run(name: str, *arguments: Any, out: Tensor | None = None) -> Any:
    call, weight = call_of(arguments, out), arguments[1]
    if call.weight is not weight:
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():
            weight._thinmm_captured = True  # A graph now holds its address, so it must stay packed.
    elif call.static_weight and not _belongs_to_a_module(weight):
        call = call._replace(static_weight=False)
    return getattr(_core, f"{name}_routed")(*call)


def _run_into(name: str, *arguments: Any) -> None:
    _run(name, *arguments[:-1], out=arguments[-1])


def _fake(name: str, *arguments: Any) -> Any:
    """Describes the result of a valid call. The others are refused, in C, when they run."""
    call = call_of(arguments)
    rows = tuple(call.x.shape[:-1])
    if min(call.x.dim(), len(call.weight.shape)) < 1:
        n = 0
    elif name == "linear":
        n = call.weight.shape[0]
    else:
        n = call.weight.shape[-1]
        rows = (*torch.broadcast_shapes(rows[:-1], call.weight.shape[:-2]), *rows[-1:])
    return call.x.new_empty((*rows, n // 2 if call.gate else n), dtype=call.out_dtype)


def _define(name: str, signature: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"thinmm::{name}", fake, lib=_library)


for _name in ("linear", "matmul"):
    _define(f"{_name}_out", schema(writes=True), partial(_run_into, _name), lambda *_: None)
    for _form in (_name, f"{_name}_inference"):
        _define(_form, schema(writes=False), partial(_run, _name), partial(_fake, _name))
    torch.library.register_autograd(
        f"thinmm::{_name}",
        gradients.backward,
        setup_context=partial(gradients.remember, _name),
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
    *experts, n, k = weight.shape
    if dtype in (None, weight.dtype) and FORMATS[weight.format].code_bits == 4:
        k = (k + 1) // 2
    shape = (*experts, n if rows is None else rows.numel(), k)
    return storage.new_empty(shape, dtype=dtype or weight.dtype)


_define(
    "unpack_weight",
    "(Tensor storage, int[] layout, Tensor? rows, ScalarType? dtype) -> Tensor",
    _unpack,
    _fake_unpack,
)
