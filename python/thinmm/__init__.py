"""Fast `x @ weight.T + bias` for few rows in x, on the arrays of any framework."""

from thinmm._accelerate import accelerate, restore
from thinmm._call import call
from thinmm._catalog.record import Explanation
from thinmm._catalog.search import explain
from thinmm._core import convert, get_threads, set_threads
from thinmm._core import version as __version__
from thinmm._devices import Device, devices
from thinmm._errors import Error
from thinmm._experts import experts, route
from thinmm._gemm import linear, matmul
from thinmm._load import load
from thinmm._packed import PackedWeight
from thinmm._packing import pack, repack, unpack
from thinmm._plan import Plan, plan_linear, plan_matmul
from thinmm._report import Report
from thinmm._tuning import load_tuning, save_tuning

__all__ = [
    "Device",
    "Error",
    "Explanation",
    "PackedWeight",
    "Plan",
    "Report",
    "__version__",
    "accelerate",
    "call",
    "convert",
    "devices",
    "experts",
    "explain",
    "get_threads",
    "linear",
    "load",
    "load_tuning",
    "matmul",
    "pack",
    "plan_linear",
    "plan_matmul",
    "repack",
    "restore",
    "route",
    "save_tuning",
    "set_threads",
    "unpack",
]
