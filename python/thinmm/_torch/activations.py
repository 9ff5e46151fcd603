"""The activations and their slopes in PyTorch's own operations."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def _silu_slope(z: Tensor) -> Tensor:
    sigmoid = z.sigmoid()
    return sigmoid * (1 + z * (1 - sigmoid))


ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda z: z,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda z: functional.gelu(z, approximate="tanh"),
    "silu": functional.silu,
}

# Each gives `change` times the slope at z, and can itself be differentiated.
TIMES_SLOPE: dict[str | None, Callable[[Tensor, Tensor], Tensor]] = {
    None: lambda change, z: change,
    "relu": lambda change, z: torch.where(z > 0, change, 0),
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": lambda change, z: torch.ops.aten.gelu_backward(change, z, approximate="tanh"),
    "silu": lambda change, z: change * _silu_slope(z),
}
