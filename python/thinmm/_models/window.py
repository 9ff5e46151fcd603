"""The layout of a window: a tensor that has no memory, and shows part of a cell by its strides."""

import math
from typing import Any

import torch
from torch import Tensor

from thinmm._errors import error
from thinmm._models.store import Cell

_NO_MEMORY = str(error("WEIGHT_MEMORY", reason="it was passed straight to compiled code"))


class Window(Tensor):
    _cell: Cell
    _is_whole: bool  # It shows all of the cell, in the cell's own form.
    _is_saved: bool  # It comes from `state_dict()`.
    _lent: Tensor  # The copy whose address a saved window has given out.


def open_window(kind: Any, cell: Cell, place: tuple[Any, Any, Any], dtype: torch.dtype) -> Any:
    """`place` is the shape, the strides and the offset."""
    window = Tensor._make_wrapper_subclass(
        kind, *place, dtype=dtype, device=cell.store.memory.device
    )
    # Its own address is null, which code that bypasses dispatch, as gloo can, would follow.
    storage = Tensor.untyped_storage(window)
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _NO_MEMORY)
    window._cell, window._is_saved = cell, False
    window._is_whole = (*map(tuple, place[:2]), place[2], dtype) == (*whole_place(cell), cell.dtype)
    return window


def whole_place(cell: Cell) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return cell.shape, tuple(math.prod(cell.shape[i + 1 :]) for i in range(len(cell.shape))), 0


def place_of(tensor: Tensor) -> tuple[Any, Any, Any]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def outline(window: Window) -> Tensor:
    """A meta tensor laid out as the window, on which view operations can work out their result."""
    cell = window._cell
    return within(window, torch.empty(cell.shape, dtype=cell.dtype, device="meta"))


def within(window: Window, values: Tensor, skipped_bytes: int = 0) -> Tensor:
    """The window's view of `values`: the cell's, contiguous, less their first bytes."""
    if values.dtype != window.dtype:
        values = values.view(-1).view(window.dtype)
    offset = window.storage_offset() - skipped_bytes // window.element_size()
    return values.as_strided(window.shape, window.stride(), values.storage_offset() + offset)


def read(window: Window) -> Tensor:
    """Unpacks only the rows, or the expert, that the window touches."""
    cell = window._cell
    if window.dtype != cell.dtype or not window.numel():
        return within(window, cell.read())
    width, start = math.prod(cell.shape[1:]), int(window.storage_offset())
    last = start + sum(
        (n - 1) * step for n, step in zip(window.shape, window.stride(), strict=True)
    )
    values, begin = cell.read_part(start // width, last // width + 1)
    return within(window, values, begin * width * cell.dtype.itemsize)


def rows_of(window: Window, *, transposed: bool = False) -> tuple[int, int] | None:
    """The rows of the store that `window` is, or is the transpose of; None for any other view."""
    cell = window._cell
    store, first, end, _ = cell.seat
    size, stride = tuple(window.shape), window.stride()
    if window.dtype != cell.dtype or len(size) != len(cell.shape):
        return None
    if cell.transposed and not store.is_packed:
        return None
    if transposed != cell.transposed and len(size) > 1:
        size, stride = ((*each[:-2], each[-1], each[-2]) for each in (size, stride))
    shape, whole_stride, _ = whole_place(cell)
    if size[1:] != shape[1:] or stride != whole_stride:
        return None
    if cell.transposed:
        return (first, end) if size == shape else None
    begin, remainder = divmod(int(window.storage_offset()), stride[0])
    return None if remainder else (first + begin, first + begin + size[0])
