"""The activations, the gates and the norm in PyTorch's own operations, with their derivatives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from thinmm._options import constants_of


class Curve(NamedTuple):
    """A function of each element."""

    value: Callable[[Tensor], Tensor]
    # Gives `change` times the slope at z, and can itself be differentiated.
    times_slope: Callable[[Tensor, Tensor], Tensor]


_SAME = Curve(lambda z: z, lambda change, z: change)


def _swish(steepness: float) -> Curve:
    def times_slope(change: Tensor, z: Tensor) -> Tensor:
        sigmoid = (steepness * z).sigmoid()
        return change * sigmoid * (1 + steepness * z * (1 - sigmoid))

    value = functional.silu if steepness == 1 else lambda z: z * (steepness * z).sigmoid()
    return Curve(value, times_slope)


def _clamped(curve: Curve, lowest: float | None, highest: float) -> Curve:
    def times_slope(change: Tensor, z: Tensor) -> Tensor:
        inside = z.clamp(lowest, highest)
        return torch.where(inside == z, curve.times_slope(change, inside), 0)

    return Curve(lambda z: curve.value(z.clamp(lowest, highest)), times_slope)


def _softly_capped(cap: float) -> Curve:
    return Curve(
        lambda z: cap * (z / cap).tanh(), lambda change, z: change * (1 - (z / cap).tanh() ** 2)
    )


def _times_sigmoid(curve: Curve) -> Curve:
    def times_slope(change: Tensor, z: Tensor) -> Tensor:
        sigmoid = z.sigmoid()
        return sigmoid * (curve.times_slope(change, z) + change * curve.value(z) * (1 - sigmoid))

    return Curve(lambda z: curve.value(z) * z.sigmoid(), times_slope)


def _gelu(approximate: str) -> Curve:
    return Curve(
        lambda z: functional.gelu(z, approximate=approximate),
        lambda change, z: torch.ops.aten.gelu_backward(change, z, approximate=approximate),
    )


_RELU = Curve(functional.relu, lambda change, z: torch.where(z > 0, change, 0))
_RELU2 = Curve(lambda z: z.relu().square(), lambda change, z: 2 * change * z.relu())
_PLUS_ONE = Curve(lambda z: z + 1, _SAME.times_slope)

# From an activation's constants to its curves: that of the gate's value, and that of its partner.
_CURVES: dict[str | None, Callable[..., tuple[Curve, Curve]]] = {
    None: lambda: (_SAME, _SAME),
    "relu": lambda: (_RELU, _SAME),
    "gelu": lambda: (_gelu("none"), _SAME),
    "gelu_tanh": lambda: (_gelu("tanh"), _SAME),
    "silu": lambda: (_swish(1), _SAME),
    "relu2": lambda: (_RELU2, _SAME),
    "swiglu_oai": lambda limit, steepness: (
        _clamped(_swish(steepness), None, limit),
        _clamped(_PLUS_ONE, -limit, limit),
    ),
    "swiglu_clamp": lambda limit: (
        _clamped(_swish(1), None, limit),
        _clamped(_SAME, -limit, limit),
    ),
    "situ": lambda cap, up_cap: (_times_sigmoid(_softly_capped(cap)), _softly_capped(up_cap)),
}


def curves(activation: str | None, constants: Sequence[float] | None) -> tuple[Curve, Curve]:
    return _CURVES[activation](*constants_of(activation, constants))


def split(sums: Tensor, gate: str) -> tuple[Tensor, Tensor]:
    """The gate's values, and their partners."""
    if gate == "interleaved":
        return sums[..., 0::2], sums[..., 1::2]
    first, second = sums.tensor_split(2, -1)
    return first, second


def join(first: Tensor, second: Tensor, gate: str) -> Tensor:
    return torch.stack([first, second], -1 if gate == "interleaved" else -2).flatten(-2)


def activate(
    sums: Tensor, activation: str | None, gate: str | None, constants: Sequence[float] | None = None
) -> Tensor:
    of_value, of_partner = curves(activation, constants)
    if not gate:
        return of_value.value(sums)
    value, partner = split(sums, gate)
    return of_value.value(value) * of_partner.value(partner)


class Normed(NamedTuple):
    """The pieces of an RMS norm, in float32."""

    unit: Tensor  # x, scaled to a mean square of 1.
    factor: Tensor  # What scaled each row.
    gain: Tensor

    @classmethod
    def of(cls, x: Tensor, norm: Tensor, eps: float, offset: float) -> "Normed":
        wide = x.float()
        factor = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
        return cls(wide * factor, factor, norm.float() + offset)

    def value(self, dtype: torch.dtype) -> Tensor:
        return (self.unit * self.gain).to(dtype)

    def times_slope(self, change: Tensor) -> Tensor:
        """Of `unit` against x. That matrix is symmetric, so this serves both directions."""
        return self.factor * (change - self.unit * (change * self.unit).mean(-1, keepdim=True))
