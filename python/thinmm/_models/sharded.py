"""DTensor parameters. Only the local shard is packed; PyTorch goes on doing the communication."""

import sys
from typing import Any

from torch import Tensor


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    shard: Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return shard
