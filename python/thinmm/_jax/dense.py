"""`linear`, `matmul` and `unpack` as operations of JAX."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from thinmm._jax.custom_call import Operation, apply
from thinmm._options import Call, constants_of
from thinmm._packed import PackedWeight


class UnpackCall(NamedTuple):
    packed: PackedWeight
    rows: Any
    dtype: Any


UNPACK = Operation("unpack", ("rows", "packed"), ("packed",), ("packed",), formula=None)


def values_of(weight: Any, dtype: Any) -> Any:
    is_packed = isinstance(weight, PackedWeight)
    return apply(UNPACK, UnpackCall(weight, None, dtype)) if is_packed else weight


def _swiglu(value: Any, partner: Any, limit: float, steepness: float = 1, shift: float = 0) -> Any:
    value = jnp.where(value > limit, limit, value)
    partner = jnp.where(abs(partner) > limit, jnp.sign(partner) * limit, partner)
    return value * jax.nn.sigmoid(steepness * value) * (partner + shift)


def _situ(value: Any, partner: Any, cap: float, partner_cap: float) -> Any:
    capped = cap * jnp.tanh(value / cap) * partner_cap * jnp.tanh(partner / partner_cap)
    return capped * jax.nn.sigmoid(value)


# Each takes the gate's values, their partners (1 without a gate) and its constants.
_ACTIVATIONS: dict[str | None, Callable[..., Any]] = {
    None: lambda value, partner: value * partner,
    "relu": lambda value, partner: jax.nn.relu(value) * partner,
    "relu2": lambda value, partner: jax.nn.relu(value) ** 2 * partner,
    "gelu": lambda value, partner: jax.nn.gelu(value, approximate=False) * partner,
    "gelu_tanh": lambda value, partner: jax.nn.gelu(value, approximate=True) * partner,
    "silu": lambda value, partner: jax.nn.silu(value) * partner,
    "swiglu_oai": functools.partial(_swiglu, shift=1),
    "swiglu_clamp": _swiglu,
    "situ": _situ,
}


def activate(sums: Any, call: Any) -> Any:
    value, partner = sums, jnp.ones_like(sums)
    if call.gate == "halves":
        value, partner = jnp.split(sums, 2, -1)
    elif call.gate:
        value, partner = sums[..., 0::2], sums[..., 1::2]
    constants = constants_of(call.activation, call.activation_constants)
    return _ACTIVATIONS[call.activation](value, partner, *constants)


def _product(call: Call, result: Any, *, is_linear: bool) -> Any:
    x, weight = call.x, values_of(call.weight, call.x.dtype)
    if call.norm is not None:
        wide = x.astype(jnp.float32)
        unit = wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + call.norm_eps)
        x = (unit * (call.norm.astype(jnp.float32) + call.norm_offset)).astype(x.dtype)
    sums = jnp.matmul(x, weight.T if is_linear else weight, preferred_element_type=jnp.float32)
    value = activate(sums if call.bias is None else sums + call.bias, call)
    return (value if call.residual is None else value + call.residual).astype(result.dtype)


def more_rows(by_row: Collection[str], call: Any, mapped: set[str], size: int) -> Any:
    """Where only the operands in `by_row` are mapped, their new axis is just more rows."""
    if not mapped.issubset(by_row):
        return None
    fixed = {name: getattr(call, name) for name in by_row if name not in mapped}
    return call._replace(
        **{
            name: jax.lax.broadcast(each, (size,))
            for name, each in fixed.items()
            if each is not None
        }
    )


def _more_matrices(call: Call, mapped: set[str], size: int) -> Call | None:
    merged: Call | None = more_rows(("x", "residual"), call, mapped - {"weight"}, size)
    if not merged:
        return None
    # Batch dimensions broadcast from the right, so the mapped axis must lead those of both.
    rank = max(merged.x.ndim, call.weight.ndim + ("weight" not in mapped))

    def widened(array: Any) -> Any:
        return jnp.expand_dims(array, tuple(range(1, 1 + rank - array.ndim)))

    weight = widened(call.weight) if "weight" in mapped else call.weight
    return merged._replace(x=widened(merged.x), weight=weight)


LINEAR = Operation(
    "linear",
    operands=("x", "weight", "bias", "residual", "norm"),
    required=("x", "weight"),
    weights=("weight",),
    formula=functools.partial(_product, is_linear=True),
    merge=functools.partial(more_rows, ("x", "residual")),
)
MATMUL = LINEAR._replace(
    name="matmul", formula=functools.partial(_product, is_linear=False), merge=_more_matrices
)
