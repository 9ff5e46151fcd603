"""Takes the calls that the extension refuses because JAX is tracing them. See thinmm._hooks."""

import functools
from typing import Any

from thinmm._errors import error
from thinmm._frameworks import has_jax_tracer
from thinmm._jax import dense, routed
from thinmm._jax.custom_call import apply
from thinmm._packed import PackedWeight

_OPERATIONS = {
    each.name: each for each in (dense.LINEAR, dense.MATMUL, routed.EXPERTS, routed.ROUTE)
}


def take_refused(name: str, call: Any) -> Any:
    operation = _OPERATIONS[name]
    operands = [getattr(call, field) for field in operation.operands]
    if not has_jax_tracer(*(getattr(each, "_storage", each) for each in operands)):
        return NotImplemented
    if getattr(call, "out", None) is not None:
        raise error("OUT_READ_ONLY")
    return apply(operation, call)


experts = functools.partial(take_refused, "experts")
route = functools.partial(take_refused, "route")


def unpack(packed: PackedWeight, rows: Any, dtype: Any) -> Any:
    return apply(dense.UNPACK, dense.UnpackCall(packed, rows, dtype))
