"""Freeing a weight's memory safely, and so that the process really shrinks."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

_MADV_PAGEOUT = 21
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def wait_for(device: torch.device) -> None:
    """Work on any stream may still use memory that is about to be freed or read by the host."""
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize(device)


def release_cache(device: torch.device) -> None:
    """Hands the allocator's free memory back to the driver or the system."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif trim := getattr(_libc, "malloc_trim", None):
        trim(0)


def page_out(tensor: Tensor) -> None:
    """A checkpoint's file stays mapped for its other tensors. This changes no value in it."""
    if _libc is None or not tensor.is_cpu or tensor.untyped_storage().resizable():
        return
    storage = tensor.untyped_storage()
    start = storage.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    length = storage.data_ptr() + storage.nbytes() - start
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_PAGEOUT)
