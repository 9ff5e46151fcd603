"""The arguments of `linear` and `matmul`, declared once for all that pass them along."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from thinmm import _core

Array = Annotated[Any, "an array of any framework"]
DType = Annotated[Any, "a dtype of any framework, or its name"]

# Each activation's name, and the defaults of its constants.
ACTIVATIONS: dict[str, tuple[float, ...]] = _core.activations()


class Call(NamedTuple):
    """In the order of ext/gemm_arguments.h."""

    x: Array
    weight: Array  # Or a PackedWeight.
    bias: Array | None = None
    residual: Array | None = None
    out: Array | None = None
    out_dtype: DType | None = None
    activation: str | None = None
    gate: str | None = None
    static_weight: bool = False
    batch_invariant: bool = False
    pdl: bool = True
    tactic: str | None = None
    norm: Array | None = None
    norm_eps: float = 1e-6
    norm_offset: float = 0.0
    activation_constants: Sequence[float] | None = None


def constants_of(activation: str | None, given: Any) -> tuple[Any, ...]:
    """The constants that `given` stands for, with the activation's defaults in its gaps."""
    usual = ACTIVATIONS.get(activation or "", ())
    listed = tuple(given) if isinstance(given, (tuple, list)) else (given,)
    filled = [usual[i] if v is None and i < len(usual) else v for i, v in enumerate(listed)]
    return (*[value for value in filled if value is not None], *usual[len(listed) :])
