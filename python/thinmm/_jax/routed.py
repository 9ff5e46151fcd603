"""`experts` and `route` as operations of JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from thinmm._expert_calls import ExpertsCall, RouteCall
from thinmm._jax.custom_call import Operation
from thinmm._jax.dense import activate, more_rows, values_of


def _known(ids: Any, count: int) -> tuple[Any, Any]:
    """Which ids name an expert, and the ids with 0 in the place of the others."""
    is_known = (ids >= 0) & (ids < count)
    return is_known, jnp.where(is_known, ids, 0)


def _layer(inputs: Any, weight: Any, bias: Any, ids: Any) -> Any:
    """inputs [..., top_k, K] by their experts. This runs every expert, since gathering a matrix for
    each slot would take far more memory."""
    values = values_of(weight, inputs.dtype)
    every = jnp.einsum("...k,enk->...en", inputs, values, preferred_element_type=jnp.float32)
    sums = jnp.take_along_axis(every, ids[..., None, None], -2).squeeze(-2)
    return sums if bias is None else sums + bias[ids]


def _experts(call: ExpertsCall, result: Any) -> Any:
    is_known, ids = _known(call.ids, call.gate_up.shape[0])
    factors = jnp.where(is_known, call.weights, 0).astype(jnp.float32)[..., None]
    inputs = call.x[..., None, :]
    if call.weight_on_input:
        inputs, factors = (inputs * factors).astype(call.x.dtype), is_known[..., None]
    hidden = activate(_layer(inputs, call.gate_up, call.gate_up_bias, ids), call)
    each = _layer(hidden.astype(call.x.dtype), call.down, call.down_bias, ids)
    total = (each * factors).sum(-2)
    return (total if call.residual is None else total + call.residual).astype(result.dtype)


_SCORES: dict[str, Callable[[Any], Any]] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrt_softplus": lambda logits: jnp.sqrt(jax.nn.softplus(logits)),
}


def _route(call: RouteCall, result: Any) -> Any:
    is_known, ids = _known(result[0], call.logits.shape[-1])
    scores = _SCORES[call.score](call.logits.astype(jnp.float32))
    weights = jnp.where(is_known, jnp.take_along_axis(scores, ids, -1), 0)
    if call.renormalize:
        weights /= weights.sum(-1, keepdims=True) + 1e-20  # As in src/backend/scores.h.
    if call.expert_scale is not None:
        weights *= call.expert_scale[ids]
    return result[0], weights * call.scale


EXPERTS = Operation(
    "experts",
    operands=ExpertsCall._fields[: ExpertsCall._fields.index("out")],
    required=("x", "gate_up", "down", "ids", "weights"),
    weights=("gate_up", "down"),
    formula=_experts,
    merge=functools.partial(more_rows, ("x", "ids", "weights", "residual")),
)
ROUTE = Operation(
    "route",
    operands=("logits", "correction", "expert_scale", "chosen"),
    required=("logits",),
    weights=(),
    formula=_route,
    merge=functools.partial(more_rows, ("logits", "chosen")),
    result_count=2,
)
