import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from copy import copy as shallow_copy
from typing import Any, NoReturn

import mlx.core as mx

from thinmm._errors import error
from thinmm._frameworks import CPU, DTYPE_NUMBERS

if not hasattr(mx, "from_dlpack"):
    raise ImportError("thinmm needs MLX 0.32 or later")

DTYPES = {name: getattr(mx, name) for name in DTYPE_NUMBERS if hasattr(mx, name)}
DTYPES["bool"] = mx.bool_
HAS_METAL = mx.metal.is_available()
HAS_CUDA = mx.cuda.is_available()


def _export_unless_on_gpu(array: mx.array) -> Any:
    """MLX's CUDA build exports only host memory, to which it would quietly move the array."""
    if mx.default_device() == mx.gpu:
        raise BufferError("CUDA DLPack export is not supported.")
    return array.__dlpack__()


to_dlpack: Callable[[mx.array], Any] = mx.array.__dlpack__
if HAS_METAL:  # There MLX gives a buffer's handle, unless it is asked for an address.
    to_dlpack = functools.partial(mx.array.__dlpack__, dl_device=(CPU, 0))
elif HAS_CUDA:
    to_dlpack = _export_unless_on_gpu


def check_class(cls: type, name: str) -> None:
    """Every MLX array is plain memory once evaluated."""


def raise_refusal(array: object, name: str, cause: BaseException) -> NoReturn:
    if "function transformations" in str(cause):
        raise error("TRACED_ARRAY", argument=name, transform="mx.compile or vmap") from cause
    if "in current thread" in str(cause):
        raise error("MLX_OTHER_THREAD", argument=name) from cause
    if "CUDA DLPack export" in str(cause):
        raise error("MLX_ON_CUDA", argument=name) from cause
    raise cause


_probe_runs = 0


@functools.partial(mx.compile, shapeless=True)
def _probe(array: mx.array) -> mx.array:
    """Once compiled, MLX runs this body only for an array that is being transformed."""
    global _probe_runs
    _probe_runs += 1
    return array


def refuse_gradient(array: mx.array, name: str) -> None:
    """MLX shows that an array is being differentiated only by refusing to evaluate it early.

    Asking wakes MLX's thread and takes ten times as long as the probe, which rules most arrays out.
    """
    runs_before = _probe_runs
    _probe(array)
    if _probe_runs == runs_before:
        return
    try:
        mx.async_eval(mx.stop_gradient(array, stream=mx.cpu))  # type: ignore[no-untyped-call]
    except ValueError as cause:
        raise error("TRACED_ARRAY", argument=name, transform="mx.grad") from cause


def from_dlpack(loan: Any, dtype: mx.Dtype, copy: bool | None) -> mx.array:
    try:
        return mx.asarray(loan, dtype=dtype, copy=copy)  # Without `dtype`, float64 is narrowed.
    except ValueError as cause:
        if copy is not False:
            raise
        reason = "MLX borrows only memory that Metal can share"
        raise error("COPY_NEEDED", framework="mlx", reason=reason) from cause


def devices() -> list[str]:
    return ["cpu", "mps"] if HAS_METAL else ["cpu"]


def evaluate(arrays: Sequence[mx.array], name: str) -> None:
    try:
        mx.eval(*arrays)
    except (RuntimeError, ValueError) as cause:
        raise_refusal(arrays, name, cause)


@contextlib.contextmanager
def borrowing(inputs: Sequence[mx.array], device: str) -> Iterator[None]:
    """The scope in which to run an operation on borrowed inputs, and to evaluate its results."""
    # MLX reuses a buffer that only its graph refers to, as after `x += 1` on an input.
    pins = [shallow_copy(array) for array in inputs]
    needs_cpu = device == "cpu" and any(array.dtype == mx.float64 for array in inputs)
    with mx.stream(mx.cpu) if needs_cpu else contextlib.nullcontext():
        yield
    del pins
