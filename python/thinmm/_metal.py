"""Crossings to and from PyTorch's MPS device, whose memory has handles and no addresses.

PyTorch and MLX order no work between them, so the host waits: for PyTorch with a fence, and for
MLX by evaluating. SGLang's tests patch and count `torch.mps.synchronize`, `mx.eval` and
`torch.utils.dlpack.from_dlpack`, so those are looked up on every call.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.utils.dlpack

from thinmm import _core
from thinmm._errors import error
from thinmm._frameworks import load

# The two frameworks must not encode Metal commands at once. An operation may cross again.
LOCK = threading.RLock()


def is_mps(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "mps"


def has_lazy_sign(tensor: torch.Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()


def refuse_lazy_sign(tensor: torch.Tensor) -> None:
    if has_lazy_sign(tensor):
        reason = "it is a lazily negated or conjugated view"
        raise error("COPY_NEEDED", framework="mlx", reason=reason)


def _require_offsets() -> None:
    """A slice of a Metal buffer is a handle and a byte offset, which older releases drop."""
    if torch.__version__ < "2.10":
        raise error("TORCH_TOO_OLD_FOR_MPS", version=torch.__version__)


def borrow(tensor: torch.Tensor, copy: bool | None) -> Any:
    """Imports a detached MPS tensor that has been fenced and has no lazy sign."""
    _require_offsets()
    mlx = load("mlx")
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in mlx.DTYPES:
        raise error("DTYPE_NOT_HELD", framework="mlx", dtype=dtype, remedy="cast the tensor first")
    return mlx.from_dlpack(tensor, mlx.DTYPES[dtype], copy)


def lend_to_mlx(arrays: Sequence[Any], *, fence: bool = False) -> list[Any]:
    """Borrows the MPS tensors among `arrays` behind one fence, and leaves the rest as they are."""
    # Resolving a sign is work on the GPU, so it comes before the fence.
    plain = [a.detach().resolve_conj().resolve_neg() if is_mps(a) else a for a in arrays]
    if fence or any(map(is_mps, plain)):
        torch.mps.synchronize()
    return [borrow(array, None) if is_mps(array) else array for array in plain]


def copy_to_mlx(arrays: Sequence[Any]) -> list[Any]:
    """Copies MPS tensors and MLX arrays in one evaluation, and leaves the rest as they are."""
    mx = load("mlx").mx
    # Evaluating lets go of the GIL, where a copying import keeps it and can hang.
    lent = lend_to_mlx(arrays)
    copies = [mx.asarray(each, copy=True) if isinstance(each, mx.array) else each for each in lent]
    mx.eval(*(each for each in copies if isinstance(each, mx.array)))
    return copies


def without_hazards(arrays: Sequence[Any], device: str) -> list[Any]:
    """Replaces evaluated MLX arrays that are reversed or broadcast, in one further evaluation."""
    mx = load("mlx").mx
    stream = mx.cpu if device == "cpu" else mx.default_device()
    copies = {
        index: mx.contiguous(array, stream=stream)
        for index, array in enumerate(arrays)
        if _core.why_copied(array, "torch", False)
    }
    if copies:
        mx.eval(*copies.values())
    return [copies.get(index, array) for index, array in enumerate(arrays)]


def share_with_torch(array: Any, device: str) -> torch.Tensor:
    """Returns a tensor on an evaluated MLX array's memory."""
    if reason := _core.why_copied(array, "torch", True):
        raise error("COPY_NEEDED", framework="torch", reason=reason)
    if device == "cpu":
        return torch.utils.dlpack.from_dlpack(_core.to_capsule(array))
    _require_offsets()
    # PyTorch refuses a scalar's offset, and trips on a negative stride even along one element.
    if array.ndim == 0 or min(memoryview(array).strides or ()) < 0:
        return torch.utils.dlpack.from_dlpack(array.squeeze()[None]).view(array.shape)
    return torch.utils.dlpack.from_dlpack(array)


def refuse_wide_dtypes(arrays: Sequence[Any]) -> None:
    for array in arrays:
        dtype = str(array.dtype).rpartition(".")[2]
        if dtype in ("float64", "complex128") or dtype.startswith("float8"):
            remedy = "cast the array first, or pass device='cpu'"
            raise error("DTYPE_NOT_HELD", framework="an MPS tensor", dtype=dtype, remedy=remedy)


def convert(array: Any, origin: str, to: str, device: str, copy: bool | None) -> Any:
    """`thinmm.convert` for an MPS source or target. MLX's device is given as "cpu"."""
    if origin == "other":
        raise error("UNKNOWN_DEVICE", argument="array", device="Metal by way of plain DLPack")
    if device == "mps":
        refuse_wide_dtypes([array])
    with LOCK:
        if to == "mlx":
            if copy is not False:
                return copy_to_mlx([array])[0]
            refuse_lazy_sign(array)
            torch.mps.synchronize()
            return borrow(array.detach(), False)
        if origin == "mlx":
            array = copy_to_mlx([array])[0] if copy else array
            return share_with_torch(
                array if copy is False else without_hazards([array], device)[0], device
            )
        if copy is False:
            raise error("COPY_NEEDED", framework=to, reason="it is on another device")
        tensor = _core.convert(array, "torch").detach()
        moved = tensor.to(device, copy=True, memory_format=torch.contiguous_format)
        return _core.convert(moved, to)
