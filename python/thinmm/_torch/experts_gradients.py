"""The gradients of thinmm.experts, in fp32 by PyTorch's own operations.

The hidden values are computed again, one expert at a time, so no stack is unpacked whole.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thinmm import _core
from thinmm._expert_calls import ExpertsCall
from thinmm._packed import PackedWeight
from thinmm._torch.activations import activate, curves, join, split

_NAMES = ("x", "gate_up", "down", "weights", "gate_up_bias", "down_bias")
DIFFERENTIABLE = tuple(map(ExpertsCall._fields.index, _NAMES))


def _matrix(stack: Any, expert: int) -> Tensor:
    if not isinstance(stack, PackedWeight):
        matrix: Tensor = stack[expert]
    else:
        dtype = None if stack.dtype in (torch.bfloat16, torch.float16) else torch.float32
        matrix = _core.unpack(stack.expert(expert), None, dtype)
    return matrix.float()


def _biased(sums: Tensor, bias: Tensor | None, expert: int) -> Tensor:
    return sums if bias is None else sums + bias[expert]


def _through_activation(call: ExpertsCall, change: Tensor, sums: Tensor) -> Tensor:
    of_value, of_partner = curves(call.activation, call.activation_constants)
    if not call.gate:
        return of_value.times_slope(change, sums)
    value, partner = split(sums, call.gate)
    return join(
        of_value.times_slope(change * of_partner.value(partner), value),
        of_partner.times_slope(change * of_value.value(value), partner),
        call.gate,
    )


def gradients(call: ExpertsCall, change: Tensor, wanted: Sequence[int]) -> list[Tensor]:
    """Those of the call's fields at the `wanted` places, given the result's."""
    width, top_k = call.x.shape[-1], call.ids.shape[-1]
    all_x, all_changes = call.x.reshape(-1, width), change.reshape(-1, width)
    ids, all_weights = call.ids.flatten(), call.weights.flatten()
    operands = {name: getattr(call, name) for name in (call._fields[place] for place in wanted)}
    found = {name: operand.new_zeros(operand.shape) for name, operand in operands.items()}
    of_x = torch.zeros(all_x.shape, dtype=torch.float32, device=all_x.device)

    for expert in ids[(ids >= 0) & (ids < call.down.shape[0])].unique().tolist():
        pairs = (ids == expert).nonzero()[:, 0]
        tokens, weights = pairs // top_k, all_weights[pairs, None].float()
        x, of_output = all_x[tokens].float(), all_changes[tokens].float()
        gate_up, down = _matrix(call.gate_up, expert), _matrix(call.down, expert)
        inputs = x * weights if call.weight_on_input else x
        sums = _biased(inputs @ gate_up.T, call.gate_up_bias, expert)
        hidden = activate(sums, call.activation, call.gate, call.activation_constants)
        hidden = hidden.to(call.x.dtype).float()

        of_down_sums = of_output if call.weight_on_input else of_output * weights
        of_sums = _through_activation(call, of_down_sums @ down, sums)
        of_inputs = of_sums @ gate_up
        of_x.index_add_(0, tokens, of_inputs * weights if call.weight_on_input else of_inputs)
        for name, of_result, read in [("gate_up", of_sums, inputs), ("down", of_down_sums, hidden)]:
            if name in found:
                found[name][expert] = of_result.T @ read
            if f"{name}_bias" in found:
                found[f"{name}_bias"][expert] = of_result.sum(0)
        if "weights" in found:
            terms = (
                of_inputs * x
                if call.weight_on_input
                else of_output * _biased(hidden @ down.T, call.down_bias, expert)
            )
            found["weights"].view(-1)[pairs] = terms.sum(-1).to(call.weights.dtype)
    if "x" in found:
        found["x"].copy_(of_x.view(call.x.shape))
    return list(found.values())
