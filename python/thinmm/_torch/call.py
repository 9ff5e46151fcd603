"""The arguments of the custom ops."""

from typing import NamedTuple

import torch
from torch import Tensor


class Call(NamedTuple):
    x: Tensor
    weight: Tensor  # With a layout, the storage of a packed weight.
    bias: Tensor | None
    residual: Tensor | None
    layout: list[int] | None
    out_dtype: torch.dtype | None
    activation: str | None
    gate: str | None
    static_weight: bool
    batch_invariant: bool
    pdl: bool
    tactic: str | None


SCHEMA = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? residual, int[]? layout, "
    "ScalarType? out_dtype, str? activation, str? gate, bool static_weight, bool batch_invariant, "
    "bool pdl, str? tactic"
)
