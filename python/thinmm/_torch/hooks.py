"""The calls that the extension leaves to PyTorch: see thinmm._hooks."""

from typing import Any

import torch

from thinmm._options import Call
from thinmm._torch.entry import traced
from thinmm._torch.many_rows import many_rows

__all__ = ["many_rows", "take_refused", "traced"]


def take_refused(name: str, call: Call) -> Any:
    """The custom ops take meta tensors, and float32 ones that autocast narrows."""
    if not isinstance(call.x, torch.Tensor):
        return NotImplemented
    dtypes = [each.dtype for each in (call.x, call.weight) if isinstance(each, torch.Tensor)]
    is_narrowed = torch._C._is_any_autocast_enabled() and torch.float32 in dtypes
    return traced(name, call) if call.x.is_meta or is_narrowed else NotImplemented
