"""What the extension asks PyTorch on every call. Imported only once PyTorch has been."""

import torch
from torch.autograd import forward_ad as forward_ad

Tensor = torch.Tensor
Parameter = torch.nn.Parameter
is_grad_enabled = torch.is_grad_enabled
increment_version = torch.autograd.graph.increment_version

# These have no public counterparts that cover every case, or that are as quick.
dispatch_mode_count = torch._C._len_torch_dispatch_stack
is_tracing = torch._C._is_tracing
is_transforming = torch._C._are_functorch_transforms_active
