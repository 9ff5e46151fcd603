"""Where the extension sends PyTorch calls that cannot go straight to a kernel."""

from thinmm._torch import library
from thinmm._torch.entry import linear, matmul
from thinmm._torch.many_rows import linear_many_rows, matmul_many_rows

__all__ = ["library", "linear", "linear_many_rows", "matmul", "matmul_many_rows"]
