"""One layer's weights in every format, and the contenders that multiply by them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import thinmm
from thinmm._bench.arrays import Array
from thinmm._bench.layers import Layer
from thinmm._bench.machine import Machine
from thinmm._bench.reference import Reference
from thinmm._bench.timer import Call, Copies
from thinmm._errors import error

Storage = str


class Mode(NamedTuple):
    format: Storage
    options: dict[str, Any]


MODES = {
    "default": Mode("plain", {}),
    "static": Mode("plain", {"static_weight": True}),
    "invariant": Mode("plain", {"static_weight": True, "batch_invariant": True}),
    "tiled": Mode("tiled", {}),
    "lossless": Mode("lossless", {}),
    "fp8": Mode("fp8", {}),
}
_WEIGHT_STD = 0.02
_FP8_GAIN = 2048  # Puts e4m3's largest value 11 standard deviations out.
_LARGEST_THIN_M = 128  # Above it, thinmm may hand a GPU call to PyTorch.


@dataclass(frozen=True)
class Contender:
    call: Call
    copies: Copies
    reference: Reference
    rounds_once: bool


class Workload:
    """Copies are made at first use and serve every M."""

    def __init__(self, machine: Machine, layer: Layer, weight: Array = None):
        self.machine, self.layer = machine, layer
        normal, dtype = machine.arrays.normal, machine.dtype
        self.weight = normal((layer.n, layer.k), _WEIGHT_STD, dtype) if weight is None else weight
        self.bias = normal((layer.n,), 1, dtype) if layer.bias else None
        self._copies: dict[str, Copies] = {}
        self._fp8: tuple[Array, Array] | None = None

    def fp8(self) -> tuple[Array, Array]:
        """Codes and scales as a checkpoint has them, so that the reference owes thinmm nothing."""
        if self._fp8 is None:
            arrays = self.machine.arrays
            scale = (abs(arrays.normal((self.layer.n, 1), 1, "float32")) + 0.5) / _FP8_GAIN
            self._fp8 = arrays.cast(self.weight * _FP8_GAIN, "float8_e4m3fn"), scale
        return self._fp8

    def copies(self, format: Storage) -> Copies:
        if format not in self._copies:
            if format == "plain":
                copies = self.replicate(lambda: self.machine.arrays.copy(self.weight))
            elif format == "fp8":
                codes, scale = self.fp8()
                copies = self.replicate(lambda: thinmm.pack(codes, "fp8", scale=scale))
            else:
                copies = self.replicate(lambda: thinmm.pack(self.weight, format))
            self._copies[format] = copies
        return self._copies[format]

    def replicate(self, make: Callable[[], Any]) -> Copies:
        first = make()
        # Padding is not counted, as a kernel need not read it.
        stored_bytes = min(first.nbytes, self.layer.weight_bytes)
        count = self.machine.timer.copy_count(self.layer.weight_bytes, stored_bytes)
        return Copies([first, *(make() for _ in range(count - 1))])

    def packed_bytes(self) -> dict[str, int]:
        return {name: c.weights[0].nbytes for name, c in self._copies.items() if name != "plain"}


class Batch:
    """M rows of activations for a workload."""

    def __init__(self, workload: Workload, m: int):
        self._workload, self._machine, self._m = workload, workload.machine, m
        self.x = self._machine.arrays.normal((m, workload.layer.k), 1, self._machine.dtype)
        self._references: dict[bool, Reference] = {}

    def thinmm(self, mode: str, **more_options: Any) -> Contender:
        format, options = MODES[mode].format, MODES[mode].options | more_options
        x, bias, linear = self.x, self._workload.bias, thinmm.linear
        return Contender(
            lambda weight: linear(x, weight, bias, **options),
            self._workload.copies(format),
            self._reference(fp8=format == "fp8"),
            rounds_once=self._machine.device == "cpu" or self._m <= _LARGEST_THIN_M,
        )

    def peer(self, name: str) -> Contender:
        import torch

        x, bias, reference = self.x, self._workload.bias, self._reference(fp8=False)
        if name == "oneDNN":
            ops, weight = torch.ops.mkldnn, self._workload.weight
            copies = self._workload.replicate(lambda: ops._reorder_linear_weight(weight, self._m))
            multiply = ops._linear_pointwise.default
            return Contender(
                lambda w: multiply(x, w, bias, "none", [], ""), copies, reference, False
            )
        linear, copies = torch.nn.functional.linear, self._workload.copies("plain")
        return Contender(lambda w: linear(x, w, bias), copies, reference, False)

    def _reference(self, *, fp8: bool) -> Reference:
        if fp8 not in self._references:
            machine, workload = self._machine, self._workload
            weight, scale = workload.fp8() if fp8 else (workload.weight, None)
            self._references[fp8] = Reference(
                machine.arrays, machine.dtype, self.x, weight, scale, workload.bias
            )
        return self._references[fp8]


def check_memory(machine: Machine, layers: Iterable[Layer], modes: Sequence[str], m: int) -> None:
    """Refuses a run at its start if some layer will not fit."""
    formats = {"plain", *(MODES[mode].format for mode in modes)}
    weight_sets = len(formats) + ("oneDNN" in machine.peers)
    free = machine.timer.free_bytes()
    for layer in layers:
        copies = machine.timer.copy_count(layer.weight_bytes, layer.weight_bytes)
        weights = layer.weight_bytes * (weight_sets * copies + 3)
        # The float64 references and the comparison's temporaries outweigh x and the outputs.
        needed = weights + 80 * m * layer.n + 20 * m * layer.k + min(2**29, 8 * layer.weight_bytes)
        if needed > free:
            raise error(
                "BENCH_MEMORY",
                layer=f"{layer.name} ({layer.n} x {layer.k}, M = {m})",
                needed=f"{needed / 1e9:,.1f}",
                free=f"{free / 1e9:,.1f}",
                device=machine.device,
            )
