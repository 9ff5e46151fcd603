"""A layer of routed experts in every format, and the contenders that run it. Needs PyTorch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import thinmm
from thinmm._bench.coded import CodedWeight
from thinmm._bench.experts_layers import ExpertLayer
from thinmm._bench.machine import Machine
from thinmm._bench.timer import Copies
from thinmm._bench.workload import CODINGS, MODES, Contender
from thinmm._torch.activations import activate

COLD_BYTES = 1_000_000_000  # Random ids seldom meet an expert twice within a cache's worth of it.
_FEWEST_CALLS, _MOST_CALLS = 8, 200
_BLOCK = 128


class Stack(NamedTuple):
    weight: Any  # What thinmm is given.
    values: Callable[[int], Tensor]  # An expert's matrix in float64, which owes thinmm nothing.
    nbytes: int  # What a kernel cannot avoid reading.


def _fp8_stack(machine: Machine, experts: int, n: int, k: int) -> Stack:
    codes = machine.arrays.normal((experts, n, k), 40, machine.dtype).to(torch.float8_e4m3fn)
    blocks = experts, -(-n // _BLOCK), -(-k // _BLOCK)
    scale = (machine.arrays.normal(blocks, 1, "float32").abs() + 0.5) / 2048

    def values(expert: int) -> Tensor:
        spread = scale[expert].repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)
        matrix: Tensor = codes[expert].double() * spread[:n, :k]
        return matrix

    return Stack(thinmm.pack(codes, "fp8", scale=scale), values, codes.nbytes + scale.nbytes)


def _coded_stack(machine: Machine, format: str, experts: int, n: int, k: int) -> Stack:
    coded = CodedWeight(machine.arrays, CODINGS[format], experts * n, k, machine.dtype)
    parts = {
        name: part.unflatten(0, (experts, n)) if isinstance(part, Tensor) else part
        for name, part in coded.parts.items()
    }
    packed = thinmm.pack(coded.codes.unflatten(0, (experts, n)), CODINGS[format].format, **parts)
    return Stack(packed, lambda expert: coded[expert * n : (expert + 1) * n], coded.nbytes)


def _cloned(weight: Any) -> Any:
    if isinstance(weight, Tensor):
        return weight.clone()
    return thinmm.PackedWeight(weight._storage.clone(), weight._layout)


class ExpertWorkload:
    """Stacks and their copies are made at first use, and serve every number of tokens."""

    def __init__(self, machine: Machine, layer: ExpertLayer):
        self.machine, self.layer = machine, layer
        self.shapes = (
            (layer.experts, layer.rows, layer.hidden),
            (layer.experts, layer.hidden, layer.width),
        )
        self.biases = [
            machine.arrays.normal(shape[:2], 1, machine.dtype) if layer.bias else None
            for shape in self.shapes
        ]
        self.kept: dict[str, Any] = {}  # For rivals, whose own weights should last as long.
        self._stacks: dict[str, list[Stack]] = {}
        self._copies: dict[str, list[list[Any]]] = {}

    def stacks(self, format: str) -> list[Stack]:
        """gate_up and down."""
        if format not in self._stacks:
            self._stacks[format] = [self._make(format, index) for index in range(2)]
        return self._stacks[format]

    def _make(self, format: str, index: int) -> Stack:
        if format in CODINGS:
            return _coded_stack(self.machine, format, *self.shapes[index])
        if format == "fp8":
            return _fp8_stack(self.machine, *self.shapes[index])
        if format == "plain":
            weight = self.machine.arrays.normal(self.shapes[index], 0.02, self.machine.dtype)
            return Stack(weight, lambda expert: weight[expert].double(), weight.nbytes)
        plain = self.stacks("plain")[index]
        packed = thinmm.pack(plain.weight, format)
        return Stack(packed, plain.values, packed.nbytes)

    def expert_bytes(self, format: str) -> float:
        return sum(stack.nbytes for stack in self.stacks(format)) / self.layer.experts

    def copies(self, format: str, most: int) -> list[list[Any]]:
        """Equal pairs of stacks at different addresses."""
        made = self._copies.setdefault(format, [[stack.weight for stack in self.stacks(format)]])
        wanted = min(math.ceil(COLD_BYTES / self.expert_bytes(format) / self.layer.experts), most)
        made += [[_cloned(weight) for weight in made[0]] for _ in range(wanted - len(made))]
        return made


class Expected:
    """The float64 result of one call."""

    def __init__(self, batch: "ExpertBatch", format: str):
        layer, (up, down) = batch.workload.layer, batch.workload.stacks(format)
        up_bias, down_bias = batch.workload.biases
        ids, order = batch.checked_ids.flatten().sort()
        experts, counts = ids.unique_consecutive(return_counts=True)
        tokens = order // layer.top_k
        outputs = []
        for expert, x in zip(
            experts.tolist(), batch.x[tokens].double().split(counts.tolist()), strict=True
        ):
            sums = x @ up.values(expert).T
            sums = sums if up_bias is None else sums + up_bias[expert]
            output = activate(sums, layer.activation, layer.gate) @ down.values(expert).T
            outputs.append(output if down_bias is None else output + down_bias[expert])
        terms = torch.cat(outputs) * batch.weights.flatten()[order, None]
        self._value = torch.zeros_like(batch.x, dtype=torch.float64).index_add_(0, tokens, terms)

    def wrong_values(self, result: Tensor, *, rounds_once: bool) -> int:
        """Rounded hidden values move a result by about half a rounding of its row's typical value.

        Eight times that is allowed, and 64 times to a rival that rounds more. NaN is wrong.
        """
        if result.shape != self._value.shape:
            return self._value.numel()
        typical = self._value.square().mean(-1, keepdim=True).sqrt()
        bound = (
            (self._value.abs() + (4 if rounds_once else 32) * typical)
            * torch.finfo(result.dtype).eps
            / 2
        )
        return int((~((result - self._value).abs() <= bound)).sum())


class ExpertBatch:
    """Some tokens for a workload. Each call of a contender has its own ids, the same for all."""

    def __init__(self, workload: ExpertWorkload, tokens: int, *, skewed: bool = False):
        self.workload, machine, layer = workload, workload.machine, workload.layer
        self.x = machine.arrays.normal((tokens, layer.hidden), 1, machine.dtype)
        self.weights = machine.arrays.normal((tokens, layer.top_k), 1, "float32").softmax(-1)
        read = layer.expert_bytes * min(layer.experts, layer.top_k * (1 if skewed else tokens))
        calls = min(max(machine.timer.copy_count(read, read // 4), _FEWEST_CALLS), _MOST_CALLS)
        merits = machine.arrays.normal(
            (calls, 1 if skewed else tokens, layer.experts), 1, "float32"
        )
        ids = merits.topk(layer.top_k).indices.expand(-1, tokens, -1)
        used = ids.new_zeros(calls, layer.experts).scatter_(1, ids.flatten(1), 1)
        self.experts_hit = int(used.sum()) / calls
        self.ids = list(ids.int().contiguous())
        # A graph gives back its last call's result, and the CPU's timer its first's.
        self.checked_ids = self.ids[-1 if machine.device == "cuda" else 0]
        self._expected: dict[str, Expected] = {}

    def contender(
        self,
        run: Callable[[Any, Tensor], Tensor],
        copies: Sequence[Any],
        format: str,
        *,
        rounds_once: bool = False,
    ) -> Contender:
        """`run` takes one of the copies of its weights, and the ids."""
        turns = [(copies[index % len(copies)], ids) for index, ids in enumerate(self.ids)]
        values = "plain" if format in ("tiled", "lossless") else format
        if values not in self._expected:
            self._expected[values] = Expected(self, values)
        return Contender(
            lambda turn: run(*turn), Copies(turns), self._expected[values], rounds_once
        )

    def thinmm(self, mode: str) -> Contender:
        layer, (up_bias, down_bias) = self.workload.layer, self.workload.biases
        format, x, weights = MODES[mode].format, self.x, self.weights
        run = functools.partial(
            thinmm.experts,
            activation=layer.activation,
            gate=layer.gate,
            gate_up_bias=up_bias,
            down_bias=down_bias,
            batch_invariant=MODES[mode].options.get("batch_invariant", False),
        )
        copies = self.workload.copies(format, len(self.ids))
        return self.contender(
            lambda pair, ids: run(x, pair[0], pair[1], ids, weights),
            copies,
            format,
            rounds_once=True,
        )

    def dense(self, mode: str) -> Contender:
        """For a layer of one expert: two calls of `linear`, which may read their weights early."""
        layer, format, x = self.workload.layer, MODES[mode].format, self.x
        up_bias, down_bias = (None if bias is None else bias[0] for bias in self.workload.biases)
        options: dict[str, Any] = MODES[mode].options | {"static_weight": True}

        def run(pair: Sequence[Any], _ids: Tensor) -> Tensor:
            hidden = thinmm.linear(
                x, pair[0], up_bias, activation=layer.activation, gate=layer.gate, **options
            )
            output: Tensor = thinmm.linear(hidden, pair[1], down_bias, **options)
            return output

        copies = [
            [stack[0] if isinstance(stack, Tensor) else stack.expert(0) for stack in pair]
            for pair in self.workload.copies(format, len(self.ids))
        ]
        return self.contender(run, copies, format, rounds_once=True)
