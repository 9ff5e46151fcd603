import importlib
import operator
from typing import Any, NoReturn

import jax
import jax.dlpack
import jax.numpy as jnp

from thinmm._errors import error
from thinmm._frameworks import numpy

DTYPES = numpy.DTYPES
HOOKS = "thinmm._jax.hooks"
# JAX must know PackedWeight before a transformation meets one, which is before any hook is asked.
importlib.import_module("thinmm._jax.pytree")

from_dlpack = jax.dlpack.from_dlpack
to_dlpack = operator.methodcaller("__dlpack__")  # Given no stream, it waits for the values.


def check_class(cls: Any, name: str) -> None:
    if cls.__name__ == "PRNGKeyArray":
        remedy = "call jax.random.key_data"
        raise error("NO_PLAIN_MEMORY", argument=name, kind="a random key", remedy=remedy)


def require_x64(dtype: str) -> None:
    if jax.dtypes.canonicalize_dtype(DTYPES[dtype]) != DTYPES[dtype]:
        remedy = 'cast the array first, or call jax.config.update("jax_enable_x64", True)'
        raise error("DTYPE_NOT_HELD", framework="jax", dtype=dtype, remedy=remedy)


def raise_refusal(array: Any, name: str, cause: BaseException) -> NoReturn:
    if array.is_deleted():
        kind, remedy = "deleted or donated", "use the array that replaced it"
    elif len(array.devices()) > 1:
        kind, remedy = "spread over several devices", "jax.device_put it on one"
    elif str(array.dtype) not in DTYPES:
        raise error("UNKNOWN_DTYPE", argument=name, dtype=array.dtype) from cause
    else:
        raise cause
    raise error("NO_PLAIN_MEMORY", argument=name, kind=kind, remedy=remedy) from cause


def _cuda_devices() -> dict[int, Any]:
    try:
        return {device.local_hardware_id: device for device in jax.local_devices(backend="cuda")}
    except RuntimeError:
        return {}


def devices() -> list[str]:
    return ["cpu", *(f"cuda:{index}" for index in _cuda_devices())]


def empty(shape: tuple[int, ...], dtype: Any, index: int) -> Any:
    with jax.ensure_compile_time_eval():
        return jnp.zeros(shape, dtype, device=_cuda_devices()[index])


def contiguous_copy(array: Any) -> Any:
    with jax.ensure_compile_time_eval():
        return array.reshape(-1).reshape(array.shape)
