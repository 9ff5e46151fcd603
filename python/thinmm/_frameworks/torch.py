from typing import Any

import torch
import torch.utils.dlpack

from thinmm._errors import error
from thinmm._frameworks import CPU, CUDA, DTYPE_NUMBERS, METAL, Description, cuda_names

DTYPES = {name: getattr(torch, name) for name in DTYPE_NUMBERS if hasattr(torch, name)}
DEVICE_TYPES = {"cpu": CPU, "mps": METAL} | ({} if torch.version.hip else {"cuda": CUDA})
EXCHANGE_TABLE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
HOOKS = "thinmm._torch.hooks"

from_dlpack = torch.utils.dlpack.from_dlpack
is_neg = torch.Tensor.is_neg
storage_offset = torch.Tensor.storage_offset
new_empty = torch.Tensor.new_empty
detach = torch.Tensor.detach
# What Inductor's own code allocates with: an ordinary tensor, in half the time of new_empty.
empty_on_cpu = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)
empty_on_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
current_gpu = getattr(torch._C, "_cuda_getDevice", None)


def check_class(cls: Any, name: str) -> None:
    if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        remedy = "pass the ordinary tensor that holds its values"
        raise error("NO_PLAIN_MEMORY", argument=name, kind=f"a {cls.__name__}", remedy=remedy)


def _without_storage(name: str) -> Exception:
    kind = "a tensor without storage"
    return error("NO_PLAIN_MEMORY", argument=name, kind=kind, remedy="load its values first")


def check_storage(tensor: torch.Tensor, name: str) -> None:
    """Refuses a view whose storage was shrunk or freed under it, as offloaders do."""
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not is_plain or tensor.is_nested or not torch._C._has_storage(tensor) or not tensor.numel():
        return
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((extent - 1) * stride for extent, stride in steps)
    if (last + 1) * tensor.element_size() > tensor.untyped_storage().nbytes():
        raise _without_storage(name)


def describe(tensor: torch.Tensor, name: str) -> Description:
    device = tensor.device
    if device.type not in DEVICE_TYPES:
        raise error("UNKNOWN_DEVICE", argument=name, device=device)
    if tensor.is_nested or tensor.layout != torch.strided:
        kind, remedy = ("nested", "unbind") if tensor.is_nested else (tensor.layout, "to_dense")
        raise error(
            "NO_PLAIN_MEMORY", argument=name, kind=f"a {kind} tensor", remedy=f"call .{remedy}()"
        )
    try:
        address = tensor.data_ptr()
    except RuntimeError as cause:
        raise error("TRACED_ARRAY", argument=name, transform="torch.func") from cause
    if not address and tensor.numel():
        raise _without_storage(name)
    check_storage(tensor, name)
    strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
    place = DEVICE_TYPES[device.type], device.index or 0
    return address, place, tensor.dtype, tensor.shape, strides


def devices() -> list[str]:
    names = ["cpu", "mps"] if torch.backends.mps.is_available() else ["cpu"]
    if "cuda" in DEVICE_TYPES and torch.cuda.is_available():
        names += cuda_names(torch.cuda.device_count(), torch.cuda.current_device())
    return names


def empty(shape: tuple[int, ...], dtype: torch.dtype, index: int) -> torch.Tensor:
    if index >= 0:
        return torch.empty(shape, dtype=dtype, device=f"cuda:{index}")
    try:
        return torch.empty(shape, dtype=dtype, device="cpu")
    except RuntimeError as cause:  # How the CPU allocator says that it has no room.
        raise MemoryError from cause


def contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def current_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)
