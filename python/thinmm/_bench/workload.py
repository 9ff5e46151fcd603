"""One layer's weights in every format, and the contenders that multiply by them."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, NamedTuple

import thinmm
from thinmm._bench.arrays import Array
from thinmm._bench.coded import CodedWeight, Coding
from thinmm._bench.layers import Layer
from thinmm._bench.machine import Machine, describe_device
from thinmm._bench.reference import Check, Reference
from thinmm._bench.timer import Call, Copies
from thinmm._errors import error
from thinmm._formats import FORMATS


class Mode(NamedTuple):
    format: str  # "plain", a format without groups, or a key of CODINGS.
    options: dict[str, Any]


CODINGS = {name: Coding(name) for name, format in FORMATS.items() if format.has_groups} | {
    "int4-zeros": Coding("int4", has_zeros=True),
    "int4-g32": Coding("int4", group_size=32),
}
MODES = {
    "default": Mode("plain", {}),
    "static": Mode("plain", {"static_weight": True}),
    "invariant": Mode("plain", {"static_weight": True, "batch_invariant": True}),
    **{name: Mode(name, {}) for name in (*FORMATS, *CODINGS)},
}
_WEIGHT_STD = 0.02
_E4M3_GAIN = 2048  # Puts e4m3's largest value 11 standard deviations out.


@dataclass(frozen=True)
class Contender:
    call: Call
    copies: Copies
    reference: Check
    rounds_once: bool


class Workload:
    """Copies are made at first use and serve every M."""

    def __init__(self, machine: Machine, layer: Layer, weight: Array = None):
        self.machine, self.layer = machine, layer
        normal, dtype = machine.arrays.normal, machine.dtype
        self.weight = normal((layer.n, layer.k), _WEIGHT_STD, dtype) if weight is None else weight
        self.bias = normal((layer.n,), 1, dtype) if layer.bias else None
        self.kept: dict[str, Any] = {}  # For rivals, whose own weights should serve every M too.
        self._copies: dict[str, Copies] = {}
        self._coded: dict[str, CodedWeight] = {}

    @functools.cached_property
    def _scaled_rows(self) -> tuple[Array, Array]:
        """Codes and scales as a checkpoint has them, so that the reference owes thinmm nothing."""
        arrays = self.machine.arrays
        scale = (abs(arrays.normal((self.layer.n, 1), 1, "float32")) + 0.5) / _E4M3_GAIN
        return arrays.cast(self.weight * _E4M3_GAIN, "float8_e4m3fn"), scale

    def values(self, format: str) -> tuple[Any, Array]:
        """The weight that a mode's format holds, and a scale for each row or None."""
        if format not in CODINGS:
            is_lossy = format in FORMATS and FORMATS[format].is_lossy
            return self._scaled_rows if is_lossy else (self.weight, None)
        if format not in self._coded:
            arrays, dtype, layer = self.machine.arrays, self.machine.dtype, self.layer
            self._coded[format] = CodedWeight(arrays, CODINGS[format], layer.n, layer.k, dtype)
        return self._coded[format], None

    def stored(self, format: str) -> Any:
        """A new copy of the weight, as `linear` takes it."""
        weight, scale = self.values(format)
        if format == "plain":
            return self.machine.arrays.copy(weight)
        if format in CODINGS:
            return thinmm.pack(weight.codes, CODINGS[format].format, **weight.parts)
        return thinmm.pack(weight, format, scale=scale)

    def copies(self, format: str) -> Copies:
        if format not in self._copies:
            first = self.stored(format)
            if format != "plain" and self.machine.device == "cuda":
                # Packing each copy would wait for the GPU hundreds of times.
                others = (type(first)(first._storage.clone(), first._layout) for _ in count())
            else:
                others = (self.stored(format) for _ in count())
            self._copies[format] = self.replicate(chain([first], others).__next__)
        return self._copies[format]

    def replicate(self, make: Callable[[], Any]) -> Copies:
        first = make()
        # Padding is not counted, as a kernel need not read it.
        stored_bytes = min(first.nbytes, self.layer.weight_bytes)
        wanted = self.machine.timer.copy_count(self.layer.weight_bytes, stored_bytes)
        return Copies([first, *(make() for _ in range(wanted - 1))])

    def packed_bytes(self) -> dict[str, int]:
        stored = {name: c.weights[0] for name, c in self._copies.items() if name != "plain"}
        return {name: weight.nbytes for name, weight in (stored | self._coded).items()}


class Batch:
    """M rows of activations for a workload."""

    def __init__(self, workload: Workload, m: int):
        self.workload, self._machine = workload, workload.machine
        self.x = self._all_rows = self._machine.arrays.normal(
            (m, workload.layer.k), 1, self._machine.dtype
        )
        self._references: dict[int, Reference] = {}
        device = describe_device(self._machine.device)
        # With more rows, thinmm may hand a call to PyTorch: see src/gemm/many_rows.c.
        self._thin_rows = 128 if device.capability // 10 in (0, 9) else 32

    def first_rows(self, m: int) -> "Batch":
        """It shares the references, each of which takes a pass over a weight in float64."""
        part = copy.copy(self)
        part.x = self.x[:m]
        return part

    def thinmm(self, mode: str, **more_options: Any) -> Contender:
        format, options = MODES[mode].format, MODES[mode].options | more_options
        x, bias, linear = self.x, self.workload.bias, thinmm.linear
        is_exact_on_cpu = self._machine.device == "cpu" and format not in CODINGS
        return Contender(
            lambda weight: linear(x, weight, bias, **options),
            self.workload.copies(format),
            self.reference(format),
            rounds_once=is_exact_on_cpu or len(x) <= self._thin_rows,
        )

    def peer(self, name: str) -> Contender:
        import torch

        x, bias, reference = self.x, self.workload.bias, self.reference()
        if name == "oneDNN":
            ops, weight = torch.ops.mkldnn, self.workload.weight
            copies = self.workload.replicate(lambda: ops._reorder_linear_weight(weight, len(x)))
            multiply = ops._linear_pointwise.default
            return Contender(
                lambda w: multiply(x, w, bias, "none", [], ""), copies, reference, False
            )
        linear, copies = torch.nn.functional.linear, self.workload.copies("plain")
        return Contender(lambda w: linear(x, w, bias), copies, reference, False)

    def reference(self, format: str = "plain") -> Reference:
        machine, (weight, scale) = self._machine, self.workload.values(format)
        if id(weight) not in self._references:
            self._references[id(weight)] = Reference(
                machine.arrays, machine.dtype, self._all_rows, weight, scale, self.workload.bias
            )
        return self._references[id(weight)].first_rows(len(self.x))


def check_memory(machine: Machine, layers: Iterable[Layer], modes: Sequence[str], m: int) -> None:
    """Refuses a run at its start if some layer will not fit."""
    formats = {"plain", *(MODES[mode].format for mode in modes)}
    # A GPU has as many copies of a small format as of a plain weight, and a CPU as many bytes.
    bits = [FORMATS[CODINGS[name].format].code_bits + 1 for name in formats & set(CODINGS)]
    spared = sum(1 - each / 16 for each in bits) if machine.device == "cuda" else 0
    weight_sets = len(formats) - spared + ("oneDNN" in machine.peers)
    free = machine.timer.free_bytes()
    for layer in layers:
        copies = machine.timer.copy_count(layer.weight_bytes, layer.weight_bytes)
        weights = layer.weight_bytes * (weight_sets * copies + 3 + sum(bits) / 8)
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
