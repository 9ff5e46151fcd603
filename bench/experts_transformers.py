"""transformers' own implementations of routed experts, as rivals on the CPU.

thinmm bench --experts --device cpu --m 1 --rivals bench/experts_transformers.py
"""

import copy
import functools
from typing import Any

import torch
from thinmm._bench.experts_workload import ExpertBatch
from thinmm._bench.workload import Contender
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts


def contender(implementation: str, batch: ExpertBatch) -> Contender | None:
    layer = batch.workload.layer
    if (layer.activation, layer.gate, layer.bias) != ("silu", "halves", False):
        return None
    config: Any = Qwen3MoeConfig()
    config.num_experts, config.hidden_size = layer.experts, layer.hidden
    config.moe_intermediate_size, config._experts_implementation = layer.width, implementation
    with torch.device("meta"):
        empty = Qwen3MoeExperts(config)  # type: ignore[no-untyped-call]
    modules = []
    for pair in batch.workload.copies("plain", len(batch.ids)):
        module = copy.deepcopy(empty)
        module.gate_up_proj, module.down_proj = (torch.nn.Parameter(w, False) for w in pair)
        modules.append(module)
    x, weights = batch.x, batch.weights.to(batch.x.dtype)
    return batch.contender(lambda module, ids: module(x, ids.long(), weights), modules, "plain")


RIVALS = {
    f"default:{name}": functools.partial(contender, name)
    for name in ("eager", "batched_mm", "grouped_mm")
}
