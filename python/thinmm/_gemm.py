"""The multiplications. The extension does the work; these functions give it a signature."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from thinmm import _core

Array = TypeVar("Array")


def _is_being_compiled(x: object) -> bool:
    """Whether torch.compile is tracing this call, which it cannot follow into the extension."""
    # An import statement would add a twentieth to the host time of an eager call.
    return sys.modules["torch.compiler"].is_dynamo_compiling() and hasattr(x, "is_cuda")


def linear(
    x: Array,
    weight: Any,
    bias: Any = None,
    *,
    out: Any = None,
    out_dtype: Any = None,
    activation: str | None = None,
    gate: str | None = None,
    residual: Any = None,
    static_weight: bool = False,
    batch_invariant: bool = False,
    pdl: bool = True,
    tactic: str | None = None,
    norm: Any = None,
    norm_eps: float = 1e-6,
    norm_offset: float = 0.0,
    activation_constants: float | Sequence[float | None] | None = None,
) -> Array:
    """Return `residual + activation(x @ weight.T + bias)`, summed in fp32 and rounded once.

    The result is an array of x's framework, on its device, queued on its current stream.

    Args:
        x: [..., K], bfloat16 or float16, with any strides.
        weight: [N, K] of x's dtype, or the result of `pack`.
        bias: [N], of x's dtype or float32.
        out: Receives the result and is returned. It may be `residual`, but overlap nothing else.
        out_dtype: x's dtype (the default) or float32.
        activation: "relu", "gelu", "gelu_tanh", "silu" or "relu2". With a gate, also
            "swiglu_oai", "swiglu_clamp" or "situ", which change both of its factors.
        gate: "halves" gives `activation(first N/2 columns) * (the others)`, N/2 wide, and
            "interleaved" `activation(even columns) * (odd columns)`.
        residual: Shaped as the result, of x's dtype or float32.
        static_weight: A promise that no GPU work in flight writes the weight, which may then be
            read before that work ends.
        batch_invariant: Make each row's bits independent of the other rows and of their number.
        pdl: Let the GPU kernel start while the one before it ends.
        tactic: Force a kernel, by a name from `plan_linear`.
        norm: [K], of x's dtype or float32. x is first replaced by its RMS norm, rounded once:
            `x / sqrt(mean(x**2) + norm_eps) * (norm + norm_offset)`.
        norm_eps: See `norm`.
        norm_offset: See `norm`; 1 for Gemma's.
        activation_constants: (limit, alpha) of "swiglu_oai", by default (7, 1.702); the limit of
            "swiglu_clamp", 10; or the two caps of "situ", (4, 25).
    """
    run: Callable[..., Array] = _core.linear_dispatch
    if "torch._dynamo" in sys.modules and _is_being_compiled(x):
        from thinmm._torch import entry

        run = entry.linear
    return run(
        x, weight, bias, residual, out, out_dtype, activation, gate, static_weight,
        batch_invariant, pdl, tactic, norm, norm_eps, norm_offset, activation_constants,
    )  # fmt: skip


def matmul(
    a: Array,
    b: Any,
    bias: Any = None,
    *,
    out: Any = None,
    out_dtype: Any = None,
    activation: str | None = None,
    gate: str | None = None,
    residual: Any = None,
    static_weight: bool = False,
    batch_invariant: bool = False,
    pdl: bool = True,
    tactic: str | None = None,
    norm: Any = None,
    norm_eps: float = 1e-6,
    norm_offset: float = 0.0,
    activation_constants: float | Sequence[float | None] | None = None,
) -> Array:
    """Return `residual + activation(a @ b + bias)` for a [..., M, K] and b [..., K, N].

    Leading dimensions broadcast, and b is read in place whatever its strides. The options are
    those of `linear`, with b as the weight.
    """
    run: Callable[..., Array] = _core.matmul_dispatch
    if "torch._dynamo" in sys.modules and _is_being_compiled(a):
        from thinmm._torch import entry

        run = entry.matmul
    return run(
        a, b, bias, residual, out, out_dtype, activation, gate, static_weight,
        batch_invariant, pdl, tactic, norm, norm_eps, norm_offset, activation_constants,
    )  # fmt: skip
