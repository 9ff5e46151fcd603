"""Fast `x @ weight.T + bias` for few rows in x, on the arrays of any framework."""

import importlib as _importlib
import typing as _typing

from thinmm._call import call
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
from thinmm._tuning import load_tuning, save_tuning

# These need `dataclasses`, which is slow to import, so they load when they are first used.
_MODULES = {
    "Explanation": "_catalog.record",
    "Report": "_report",
    "accelerate": "_accelerate",
    "explain": "_catalog.search",
    "restore": "_accelerate",
}

if _typing.TYPE_CHECKING:
    from thinmm._accelerate import accelerate, restore
    from thinmm._catalog.record import Explanation
    from thinmm._catalog.search import explain
    from thinmm._report import Report
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'thinmm' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"thinmm.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})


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
