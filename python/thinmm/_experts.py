"""Routed experts. The extension does the work; these functions give it a signature."""

import importlib
import sys
from typing import Any, TypeVar

from thinmm import _core, _frameworks
from thinmm._errors import Error
from thinmm._expert_calls import ExpertsCall, RouteCall

Array = TypeVar("Array")


def _run(name: str, call: ExpertsCall | RouteCall) -> Any:
    """Runs a kernel, unless the call is one that a framework traces or differentiates."""
    if sys.modules.get("torch"):
        import thinmm._torch.experts_entry as entry

        if entry.must_see(call):
            return getattr(entry, name)(call)
    try:
        return getattr(_core, name)(*call)
    except Error:
        result = _offer_refused(name, call)
        if result is NotImplemented:
            raise
    return result


def _offer_refused(name: str, call: ExpertsCall | RouteCall) -> Any:
    """A framework's HOOKS (see _hooks) may take a traced call, as `experts` or `route`."""
    arrays = [getattr(argument, "_storage", argument) for argument in call]
    for framework in _frameworks.NAMES:
        if any(_frameworks.is_array_of(framework, array) for array in arrays):
            hooks = getattr(_frameworks.load(framework), "HOOKS", None)
            take = hooks and getattr(importlib.import_module(hooks), name, None)
            if take and (result := take(call)) is not NotImplemented:
                return result
    return NotImplemented


def route(
    logits: Array,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    correction: Any = None,
    groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2_sum",
    scale: float = 1.0,
    expert_scale: Any = None,
    chosen: Any = None,
    pdl: bool = True,
) -> tuple[Array, Array]:
    """Return each token's best experts, best first: int32 ids and float32 weights, [..., top_k].

    Ties go to the lowest index and NaN ranks last, so the ids are always valid and distinct.

    Args:
        logits: [..., E], bfloat16, float16 or float32.
        top_k: How many experts a token gets.
        score: What a logit becomes: "softmax", "sigmoid" or "sqrt_softplus".
        renormalize: Divide the chosen scores by their sum.
        correction: [E], added to the scores for the choice alone.
        groups: Cut the experts into this many equal runs, of which only the best compete.
        top_groups: How many groups compete.
        group_score: What a group is ranked by: its "max", or the "top2_sum" of its best two.
        scale: Multiplies the weights, after `renormalize`.
        expert_scale: [E], a further factor on each expert's weight.
        chosen: [..., top_k], ids that were chosen elsewhere and only need their weights.
        pdl: Let the GPU kernel start while the one before it ends.
    """
    call = RouteCall(
        logits, correction, expert_scale, chosen, top_k, score, renormalize,
        groups, top_groups, group_score, scale, pdl,
    )  # fmt: skip
    result: tuple[Array, Array] = _run("route", call)
    return result


def experts(
    x: Array,
    gate_up: Any,
    down: Any,
    ids: Any,
    weights: Any,
    *,
    activation: str | None = "silu",
    activation_constants: Any = None,
    gate: str | None = "halves",
    gate_up_bias: Any = None,
    down_bias: Any = None,
    weight_on_input: bool = False,
    residual: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    batch_invariant: bool = False,
    pdl: bool = True,
    tactic: str | None = None,
) -> Array:
    """Return `residual + sum(weights[j] * expert(ids[j], x) for j in range(top_k))` for each token.

    Expert e is `linear(linear(x, gate_up[e], activation=activation, gate=gate), down[e])`, with
    its biases. Its hidden values are rounded to x's dtype; the rest is fp32, rounded once.

    Args:
        x: [..., H], bfloat16 or float16.
        gate_up: [E, 2I, H], or [E, I, H] without a gate: of x's dtype, or the result of `pack`.
            For weights stored as [E, H, 2I], pass the transposed view.
        down: [E, H, I], likewise.
        ids: [..., top_k], int32 or int64. An id outside 0..E-1 adds nothing.
        weights: [..., top_k], float32 or x's dtype.
        activation: As in `linear`.
        activation_constants: As in `linear`.
        gate: "halves", "interleaved" or None, as in `linear`.
        gate_up_bias: [E, 2I], of x's dtype or float32.
        down_bias: [E, H], likewise.
        weight_on_input: The routing weight multiplies x, not the expert's output.
        residual: Shaped as x, of its dtype or float32: a shared expert's output, for instance.
        out: Receives the result and is returned. It may be `residual`, but overlap nothing else.
        out_dtype: x's dtype (the default) or float32.
        batch_invariant: Make each token's bits independent of the other tokens and their number.
        pdl: Let each GPU kernel start while the one before it ends.
        tactic: Force a GPU plan. For tests and tuning: names change between releases.
    """
    call = ExpertsCall(
        x, gate_up, down, ids, weights, gate_up_bias, down_bias, residual, out, out_dtype,
        activation, activation_constants, gate, weight_on_input, batch_invariant, pdl, tactic,
    )  # fmt: skip
    result: Array = _run("experts", call)
    return result
