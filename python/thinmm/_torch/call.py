"""A `Call` as the arguments of a custom op.

They are the call's fields in order, except that a packed weight is passed as its storage, with its
layout in the place of `out`.
"""

from collections.abc import Sequence
from typing import Any

from thinmm._options import Array, Call, DType
from thinmm._packed import PackedWeight

_SCHEMA_TYPES: dict[object, str] = {
    Array: "Tensor",
    Array | None: "Tensor?",
    DType | None: "ScalarType?",
    str | None: "str?",
    bool: "bool",
    float: "float",
    Sequence[float] | None: "float[]?",
}
# What the schema calls each field's type.
KINDS = tuple(_SCHEMA_TYPES[annotation] for annotation in Call.__annotations__.values())
LAYOUT = Call._fields.index("out")


def schema(*, writes: bool) -> str:
    parameters = [f"{kind} {name}" for kind, name in zip(KINDS, Call._fields, strict=True)]
    parameters[LAYOUT] = "int[]? layout"
    listed = ", ".join(parameters)
    return f"({listed}, Tensor(a!) out) -> ()" if writes else f"({listed}) -> Tensor"


def op_arguments(call: Call) -> tuple[Any, ...]:
    weight, layout = call.weight, None
    if isinstance(weight, PackedWeight):
        weight, layout = weight._storage, weight._layout
    return (call.x, weight, call.bias, call.residual, layout, *call[LAYOUT + 1 :])


def call_of(arguments: Sequence[Any], out: Any = None) -> Call:
    x, weight, bias, residual, layout, *options = arguments
    if layout is not None:
        weight = PackedWeight(weight, tuple(layout))
    return Call(x, weight, bias, residual, out, *options)
