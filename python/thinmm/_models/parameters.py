"""Packing, unpacking, moving and casting a model's parameters, each in place."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thinmm._errors import error
from thinmm._models import sharded
from thinmm._models import store as stores
from thinmm._models.identity import transplant
from thinmm._models.memory import page_out, wait_for
from thinmm._models.store import HALF_DTYPES, ORDINARY, Cell, is_lossy, rearranging
from thinmm._models.weight import dress, settle, store_for, window_on
from thinmm._models.window import Window, read


def is_multipliable(weight: Tensor) -> bool:
    return weight.dtype in HALF_DTYPES and weight.device.type in ("cpu", "cuda")


def cell_of(tensor: Any) -> Cell | None:
    """The cell that the tensor shows all of."""
    return tensor._cell if isinstance(tensor, Window) and tensor._is_whole else None


def has_given_codes(tensor: Tensor) -> bool:
    """Whether it is quantised as a checkpoint had it, which no other format may replace."""
    cell = cell_of(tensor)
    return cell is not None and is_lossy(cell.store.format) and cell.store.rounded_from is None


def pack(parameters: Sequence[Tensor], format: str, transposed: bool = False) -> bool:
    """Puts the parameters in this format, and returns whether they are also in one store."""
    tensors = list(map(sharded.local, parameters))
    # A shard reaches thinmm only through dispatch, so even a plain one is a window.
    is_alone = len(tensors) == 1 and tensors[0] is parameters[0]
    with rearranging():
        if is_alone and format == "plain" and not has_given_codes(tensors[0]):
            unpack(tensors[0])
            return True
        waiting = [tensor for tensor in tensors if _differs(tensor, format)]
        for group in [tensors] if len(waiting) == len(tensors) else ([each] for each in waiting):
            _pack_anew(group, format, transposed)
        cells: list[Any] = list(map(cell_of, tensors))
        if len(cells) == 1:
            stores.split(cells[0].store)
        return len(cells) == 1 or stores.join(cells)


def _differs(tensor: Tensor, format: str) -> bool:
    cell = cell_of(tensor)
    return cell is None or (cell.store.format != format and not has_given_codes(tensor))


def _pack_anew(tensors: Sequence[Tensor], format: str, transposed: bool) -> None:
    transposed = transposed and format != "plain"
    store, cells, pairs = store_for(tensors, format, transposed), [], []
    for tensor in tensors:
        cell = cell_of(tensor)
        # Rounded values get a new cell, so that a state dict from before keeps the exact ones.
        if cell is None or cell.transposed != transposed or is_lossy(format):
            cell = Cell(tensor.shape, tensor.dtype, transposed)
            pairs.append((tensor, cell))
        cells.append(cell)
    store.seat(cells)
    for tensor, _ in pairs:
        if not isinstance(tensor, Window):
            page_out(tensor)
    transplant((tensor, window_on(cell, tensor)) for tensor, cell in pairs)


def unpack(tensor: Tensor) -> None:
    """Its views go on sharing its memory."""
    if isinstance(tensor, Window):
        tensor._cell.make_ordinary()
        settle(tensor, even_if_held=True)


def convert(parameter: Window, function: Callable[[Tensor], Tensor]) -> Tensor:
    """What `Module.to` and its relatives make of a parameter: itself, wherever PyTorch's would."""
    probe = torch.zeros([1] * parameter.ndim, dtype=parameter.dtype, device=parameter.device)
    with rearranging():
        target = function(probe)
        if (target.dtype, target.device) == (probe.dtype, probe.device):
            if target.is_cpu and target.is_shared():
                parameter.share_memory_()  # type: ignore[no-untyped-call]
            return parameter
        converted = _converted(parameter, function, target)
        is_kept = torch._has_compatible_shallow_copy_type(probe, target)
        if not is_kept or torch.__future__.get_overwrite_module_params_on_conversion():
            if parameter.grad is not None:
                converted.grad = function(parameter.grad)
            return converted
        if parameter.grad is not None:
            parameter.grad.data = function(parameter.grad)
        cell = parameter._cell
        transplant([(parameter, converted)])
        cell.is_replaced = (new := cell_of(parameter)) is not None and new.store is cell.store
        return parameter


def _converted(parameter: Window, function: Callable[[Tensor], Tensor], target: Tensor) -> Tensor:
    old = parameter._cell
    store, first, end, operand = old.seat
    cell = Cell(parameter.shape, target.dtype, old.transposed)
    if target.is_meta:
        return dress(target.new_empty(parameter.shape), parameter)
    if is_lossy(store.format) and parameter._is_whole:
        if target.device == parameter.device:
            cell.sit(store, first, end)  # Codes stand for the same values in any dtype.
        elif target.device.type in ("cpu", "cuda"):
            store.like((operand or old.alone().values).to(target.device)).seat([cell])
        else:
            action = f"move to {target.device}"
            raise error("WEIGHT_WRITE", action=action, reason="it is quantised")
        return window_on(cell, parameter)
    values = function(read(parameter))
    wait_for(parameter.device)  # The copy may be non-blocking, and packing reads it at once.
    if store.format == ORDINARY or not parameter._is_whole or not is_multipliable(values):
        store.warn(f"{str(target.dtype).removeprefix('torch.')} on {target.device.type}")
        return dress(values, parameter)
    store.like(values.mT if old.transposed else values).seat([cell])
    return window_on(cell, parameter)
