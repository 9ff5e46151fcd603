"""The arguments of `experts` and `route`, declared once for all that pass them along."""

from collections.abc import Sequence
from typing import NamedTuple

from thinmm._options import Array, DType


class ExpertsCall(NamedTuple):
    """In the order of ext/experts.h."""

    x: Array
    gate_up: Array  # Or a PackedWeight, as may `down` be.
    down: Array
    ids: Array
    weights: Array
    gate_up_bias: Array | None
    down_bias: Array | None
    residual: Array | None
    out: Array | None
    out_dtype: DType | None
    activation: str | None
    activation_constants: Sequence[float] | None
    gate: str | None
    weight_on_input: bool
    batch_invariant: bool
    pdl: bool
    tactic: str | None


class RouteCall(NamedTuple):
    """In the order of ext/experts.h."""

    logits: Array
    correction: Array | None
    expert_scale: Array | None
    chosen: Array | None
    top_k: int
    score: str
    renormalize: bool
    groups: int
    top_groups: int
    group_score: str
    scale: float
    pdl: bool
