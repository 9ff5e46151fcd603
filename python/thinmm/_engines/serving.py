"""Multiplying for an engine's layer. Dynamo traces this file."""

from typing import Any, NamedTuple

from torch import Tensor, nn

import thinmm
import thinmm._torch.library  # A graph from an engine's compile cache needs the ops at once.
from thinmm._models.weight import HALF_DTYPES, PackedTensor, packed_of, rows_of


class Shortcut(NamedTuple):
    """Kept on a packed layer, so that its compiled graph has no tensor subclass for an input."""

    parameter: Tensor
    packed: thinmm.PackedWeight


def is_multipliable(weight: Any) -> bool:
    return (
        isinstance(weight, Tensor)
        and weight.ndim == 2
        and weight.dtype in HALF_DTYPES
        and weight.device.type in ("cpu", "cuda")
    )


def _operand(layer: Any, weight: Tensor) -> Any:
    shortcut = getattr(layer, "_thinmm_shortcut", None)
    if shortcut is not None and shortcut.parameter is weight:
        return shortcut.packed
    if isinstance(weight, PackedTensor):
        packed = packed_of(weight)
        return packed if rows_of(weight) == (0, packed.shape[0]) else None
    return weight


def multiply(
    layer: Any, x: Any, bias: Tensor | None, deterministic: bool, **options: Any
) -> Tensor | None:
    """`x @ layer.weight.T + bias`, or None for a call that the engine must make itself."""
    weight: Any = getattr(layer, "weight", None)
    if not is_multipliable(weight) or not isinstance(x, Tensor):
        return None
    if (x.dtype, x.device) != (weight.dtype, weight.device):
        return None
    if bias is not None and (bias.ndim != 1 or bias.dtype != x.dtype):
        return None
    operand = _operand(layer, weight)
    if operand is None:
        return None
    # An offloader passes an ordinary tensor, which it has only just copied.
    is_static = isinstance(weight, nn.Parameter)
    return thinmm.linear(
        x, operand, bias, static_weight=is_static, batch_invariant=deterministic, **options
    )
