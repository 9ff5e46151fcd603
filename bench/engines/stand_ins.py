"""Lets SGLang start on a host that lacks sglang-kernel and some other packages.

`install` makes them importable. Calling anything that is not listed here raises, so no measurement
can pass through a slow substitute unnoticed.
"""

import functools
import os
import pkgutil
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ONLY_IMPORTED = ("IPython", "jsonschema", "soundfile")  # For notebooks, tool calls and speech.

# SGLang also has these as JIT or Triton kernels, which take the same arguments.
_IN_SGLANG = {
    "fused_add_rmsnorm": "layernorm.norm:fused_add_rmsnorm",
    "moe_align_block_size": "moe.moe_align:moe_align_block_size",
    "moe_sum_reduce": "moe.fused_moe_triton_kernels:moe_sum_reduce_triton",
}


class _MarlinType(NamedTuple):
    size_bits: int
    id: int  # The bit fields of SGLang's scalar_type.hpp.


def _integers(bits: int, bias: int) -> _MarlinType:
    return _MarlinType(bits, bits << 8 | bias << 17 | 1 << 50)


def _floats(exponent: int, mantissa: int, nan_kind: int) -> _MarlinType:
    fields = exponent | mantissa << 8 | 1 << 16 | 1 << 49 | nan_kind << 50
    return _MarlinType(1 + exponent + mantissa, fields)


def _first_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """Runs once a step. SGLang's JIT kernel refuses gpt-oss's width."""
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


def _fp8_gemm(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: Any, bias: Any = None
) -> Tensor:
    """PyTorch's kernel for scaled rows and columns."""
    scales = a_scale.view(-1, 1), b_scale.view(1, -1)
    return torch._scaled_mm(a, b, *scales, bias=bias, out_dtype=out_dtype, use_fast_accum=True)


_OWN = {
    "rmsnorm": _first_norm,
    "fp8_scaled_mm": _fp8_gemm,
    "is_arch_support_pdl": lambda: torch.cuda.get_device_capability() >= (9, 0),
    "ScalarType": _MarlinType,
    "scalar_types": SimpleNamespace(
        uint4=_integers(4, 0),
        uint4b8=_integers(4, 8),
        uint8=_integers(8, 0),
        uint8b128=_integers(8, 128),
        float4_e2m1f=_floats(2, 1, nan_kind=0),
        float8_e4m3fn=_floats(4, 3, nan_kind=2),
    ),
}


@functools.cache
def _resolve(name: str) -> Callable[..., Any]:
    """Not before the first call, since SGLang is only half imported when it asks for a name."""
    if name not in _IN_SGLANG:
        raise NotImplementedError(f"{__file__} has nothing in the place of {name}")
    kernel: Callable[..., Any] = pkgutil.resolve_name(f"sglang.kernels.ops.{_IN_SGLANG[name]}")
    return kernel


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name[0] == "_":
            return super().__getattribute__(name)
        return _OWN.get(name) or (lambda *args, **kwargs: _resolve(name)(*args, **kwargs))


class _Importer(MetaPathFinder, Loader):
    def __init__(self, packages: set[str]) -> None:
        self._packages = packages

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        is_ours = name.partition(".")[0] in self._packages
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Package(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install() -> None:
    missing = [name for name in _ONLY_IMPORTED if not find_spec(name)]
    sys.meta_path.insert(0, _Importer({"sgl_kernel", *missing}))
    os.environ["SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK"] = "1"
    # This kernel is for Blackwell, but SGLang imports CuTe DSL to find that out.
    pkgutil.resolve_name("sglang.srt.layers.dual_gemm:DualGemm")._select_mode = lambda *_: None
