"""Accelerated nn.Linear, Conv1D and nn.Embedding.

Each has a short way straight to thinmm, and otherwise runs its original `forward`, in which a
PackedTensor serves as any tensor does. So gradients, autocast and errors stay PyTorch's.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import thinmm
from thinmm._models import sharded
from thinmm._models.variants import Variant
from thinmm._models.weight import (
    HALF_DTYPES,
    PackedTensor,
    format_of,
    look_up,
    packed_of,
    packed_parameters,
    rows_of,
    unpacked,
)


def is_multipliable(weight: Tensor) -> bool:
    return weight.dtype in HALF_DTYPES and weight.device.type in ("cpu", "cuda")


class Operands:
    """A layer's parameters as thinmm takes them. Compiled code then meets no tensor subclass."""

    def __init__(self, weight: Tensor | None, bias: Tensor | None, transposed: bool) -> None:
        self.weight, self.bias = weight, bias  # The parameters that the rest was derived from.
        self.store: Any = None  # Holds the weight, perhaps among others; None if unusable.
        self.store_bias: Tensor | None = None
        self.memory: Tensor | None = None  # Of the store.
        self.first_row = self.end_row = self.store_rows = 0
        self.dtype: torch.dtype | None = None
        if weight is None or weight.ndim != 2 or not is_multipliable(weight):
            return
        if isinstance(weight, PackedTensor):
            rows = rows_of(weight, transposed=transposed)
            store, memory = packed_of(weight), weight._values
            count = store.shape[0]
        elif type(weight) is nn.Parameter:
            store, memory, count = weight, weight, weight.shape[transposed]
            rows = 0, count
        else:
            return
        if isinstance(bias, PackedTensor):
            if rows_of(bias) != rows or len(bias._values) != count:
                return
            bias = bias._values
        elif bias is not None and (type(bias) is not nn.Parameter or rows != (0, count)):
            return
        if rows is not None:
            self.store, self.store_bias, self.memory, self.dtype = store, bias, memory, weight.dtype
            self.first_row, self.end_row, self.store_rows = *rows, count

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """The copied layer derives its own."""


class Layer(Variant):
    """A module that may hold PackedTensors, and moves and saves them as ordinary ones."""

    _added_attributes = ("_operands",)
    _operands: Operands
    _transposed = False

    def _connect(self) -> None:
        parameters = self._parameters
        self._operands = Operands(
            parameters.get("weight"), parameters.get("bias"), self._transposed
        )

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._connect()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, thinmm={format_of(sharded.local(self.weight))}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        held: dict[str, Any] = {
            name: p for name, p in self._parameters.items() if isinstance(p, PackedTensor)
        }
        self._parameters.update(dict.fromkeys(held))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters.update(held)
            self._connect()
        for name, parameter in held.items():
            replace_parameter(self, name, _converted(parameter, fn))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, parameter in self._parameters.items():
            if not keep_vars and parameter is not None and holds_window(parameter):
                destination[prefix + name] = _snapshot(parameter, destination, prefix + name)


class Linear(Layer):
    def forward(self, input: Tensor) -> Tensor:
        return multiply(self, input) if serves_alone(self, input) else super().forward(input)


class Conv1D(Layer):
    """GPT-2's linear layer, whose weight is [K, N]."""

    _transposed = True

    def forward(self, x: Tensor) -> Tensor:
        return multiply(self, x) if serves_alone(self, x) else super().forward(x)


class Embedding(Layer):
    """An embedding that is tied to a packed head."""

    def forward(self, input: Tensor) -> Tensor:
        operands, weight = self._operands, self.weight
        if (
            weight is operands.weight
            and isinstance(operands.store, thinmm.PackedWeight)
            and self.max_norm is None
            and not (torch.is_grad_enabled() and weight.requires_grad)
        ):
            return look_up(operands.store, input, weight.dtype)
        return super().forward(input)  # type: ignore[no-any-return]


def serve(layers: Sequence[Layer], x: Tensor) -> bool:
    """Whether thinmm can multiply `x` by each layer's store with nothing for PyTorch to do."""
    if type(x) is not Tensor or x.layout != torch.strided or x.is_nested:
        return False
    dtype, device, kind = x.dtype, x.device, "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != dtype:
        return False
    is_recording = torch.is_grad_enabled()
    for layer in layers:
        operands, parameters = layer._operands, layer._parameters
        weight, bias = parameters.get("weight"), parameters.get("bias")
        if weight is None or weight is not operands.weight or bias is not operands.bias:
            return False
        if dtype != operands.dtype or dtype != weight.dtype or device != weight.device:
            return False
        if is_recording and (weight.requires_grad or (bias is not None and bias.requires_grad)):
            return False
    return not (is_recording and x.requires_grad)


def serves_alone(layer: Layer, x: Tensor) -> bool:
    operands = layer._operands
    return operands.end_row - operands.first_row == operands.store_rows and serve([layer], x)


def share_a_store(layers: Sequence[Any]) -> bool:
    """Whether the layers' rows, in this order, make up one store."""
    row = 0
    for layer in layers:
        if not isinstance(layer, Linear):
            return False
        operands, first = layer._operands, layers[0]._operands
        if operands.memory is not first.memory or operands.store_bias is not first.store_bias:
            return False
        if operands.store is None or operands.first_row != row:
            return False
        row = operands.end_row
    return bool(row == layers[0]._operands.store_rows)


def multiply(layer: Layer, x: Tensor, **options: Any) -> Tensor:
    """Multiplies by the layer's whole store. `serve` must have agreed."""
    operands = layer._operands
    store = operands.store
    if layer._transposed and isinstance(store, Tensor):
        store = store.t()
    return thinmm.linear(x, store, operands.store_bias, **options)


def holds_window(parameter: Tensor) -> bool:
    return isinstance(sharded.local(parameter), PackedTensor)


def ordinary(parameter: Tensor) -> Tensor:
    """The parameter with its values unpacked; itself if they are not packed."""
    return sharded.map_local(parameter, unpacked) if holds_window(parameter) else parameter


def stored(parameters: Sequence[Tensor], format: str, transposed: bool = False) -> Sequence[Tensor]:
    """New parameters whose values lie in one store of this format."""
    if sharded.is_sharded(parameters[0]):
        (parameter,) = parameters

        def pack(shard: Tensor) -> Tensor:
            return packed_parameters([shard], format, transposed=transposed)[0]

        return [sharded.map_local(parameter, pack)]
    if format == "plain" and len(parameters) == 1:
        return [ordinary(parameters[0])]
    return packed_parameters(parameters, format, transposed=transposed)


def replace_parameter(module: nn.Module, name: str, new: Tensor) -> None:
    old = module._parameters[name]
    if old is new or old is None:
        return
    if new.grad is None and old.grad is not None:
        new.grad = old.grad.to(new.device, new.dtype)
    module.register_parameter(name, new)  # type: ignore[arg-type]
    if isinstance(window := sharded.local(old), PackedTensor):
        window._history.successor = new


def store_together(layers: Sequence[Any], format: str) -> None:
    """Nothing changes unless all of it succeeds."""
    new = {"weight": stored([layer.weight for layer in layers], format)}
    if layers[0].bias is not None:
        new["bias"] = stored([layer.bias for layer in layers], "plain")
    for name, parameters in new.items():
        for layer, parameter in zip(layers, parameters, strict=True):
            replace_parameter(layer, name, parameter)


def _converted(window: PackedTensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """What `.to()` and its relatives make of a parameter."""
    probe = convert(torch.empty(0, dtype=window.dtype, device=window.device))
    target = probe.dtype, probe.device
    if target == (window.dtype, window.device):
        return window
    tied = window._history.successor
    if tied is not None and target == (tied.dtype, tied.device):
        return tied  # Its other owner was converted first.
    values = unpacked(window, convert)
    if not is_multipliable(values):
        return values
    return stored([values], window._history.format, window._geometry.transposed)[0]


# For each parameter that was saved: its key, and the copy, for as long as someone holds that.
_snapshots: weakref.WeakValueDictionary[tuple[int, str], Tensor] = weakref.WeakValueDictionary()


def _snapshot(parameter: Tensor, destination: dict[str, Any], key: str) -> Tensor:
    """Tied parameters get one copy, since that is how savers tell that they are tied."""
    copy: Tensor
    for (saved_id, saved_key), copy in list(_snapshots.items()):
        if saved_id == id(parameter) and saved_key != key and destination.get(saved_key) is copy:
            return _snapshots[saved_id, saved_key]
    copy = _snapshots[id(parameter), key] = ordinary(parameter).detach()
    return copy
