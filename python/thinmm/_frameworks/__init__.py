"""One adapter per framework, imported when the extension first meets that framework.

The extension reads these names from an adapter:

    DTYPES                        the framework's dtype for each name that it can hold
    check_class(cls, name)        refuses a kind of array whose values are not plain memory
    describe(array, name)         address, device, dtype, shape and strides in bytes, or
    to_dlpack(array)              a capsule, once the values are ready, with
    raise_refusal(array, name, e) which raises to_dlpack's exception, or a clearer one
    from_dlpack(loan)             an array on the loan's memory
    empty(shape, dtype, index)    a new array on that CUDA device, or on the CPU for -1
    contiguous_copy(array)        a row-major copy on the same device
    current_stream(index)         the handle of the current CUDA stream
    devices()                     the names of its devices, the current CUDA device first
    HOOKS                         optional: the module that takes calls over (thinmm._hooks)

NumPy's arrays are read and made in C, through C_INTERFACE.
"""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from thinmm import _core
from thinmm._errors import error

# The module and the base class of each framework's arrays, in the order of tmm_py_framework.
ARRAY_CLASSES = {
    "torch": ("torch", "Tensor"),
    "numpy": ("numpy", "ndarray"),
    "mlx": ("mlx.core", "array"),
    "jax": ("jax", "Array"),
    "cupy": ("cupy", "ndarray"),
}
NAMES = tuple(ARRAY_CLASSES)
DTYPE_NUMBERS = _core.dtype_numbers()
CPU, CUDA, METAL = 1, 2, 8

Description = tuple[int, tuple[int, int], Any, tuple[int, ...], tuple[int, ...]]


@functools.cache
def load(framework: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{framework}")
    except ImportError as cause:
        raise error("FRAMEWORK_MISSING", framework=framework, cause=cause) from cause


def find_device(framework: str, device: object) -> tuple[int, int]:
    """Returns the type and the index. MLX's arrays count as CPU memory, even on a Mac."""
    name = str(device)
    name = {"cpu:0": "cpu", "mps:0": "mps"}.get(name, name)
    adapter = load(framework)
    if name == "cpu" and framework != "cupy":  # Spares starting CUDA.
        return CPU, 0
    offered = adapter.devices()
    found = next((each for each in offered if name in (each, each.partition(":")[0])), None)
    if found is None:
        choice = " or ".join(map(repr, sorted(offered))) or "none on this machine"
        raise error("DEVICE_NOT_OFFERED", framework=framework, device=repr(name), offered=choice)
    if found == "mps":
        return CPU if framework == "mlx" else METAL, 0
    return CUDA, int(found.removeprefix("cuda:"))


def cuda_names(count: int, current: int) -> list[str]:
    return [f"cuda:{index}" for index in sorted(range(count), key=lambda index: index != current)]


def number_of_name(framework: object) -> int:
    if not isinstance(framework, str) or framework not in NAMES:
        raise error("UNKNOWN_FRAMEWORK", framework=repr(framework))
    return NAMES.index(framework)


def number_of_class(cls: type, name: str) -> int:
    """Looks only at frameworks that are imported, as no other can have made an array."""
    if "jax" in sys.modules and issubclass(cls, importlib.import_module("jax.core").Tracer):
        raise error("TRACED_ARRAY", argument=name, transform="jax.jit, grad or vmap")
    for number, (framework, (module, base)) in enumerate(ARRAY_CLASSES.items()):
        if issubclass(cls, getattr(sys.modules.get(module), base, ())):
            load(framework).check_class(cls, name)
            return number
    return len(NAMES)


def is_array_of(framework: str, value: object) -> bool:
    module, base = ARRAY_CLASSES[framework]
    return isinstance(value, getattr(sys.modules.get(module), base, ()))


def has_jax_tracer(*values: object) -> bool:
    tracer = getattr(sys.modules.get("jax.core"), "Tracer", None)
    return bool(tracer and any(isinstance(value, tracer) for value in values))


def number_of_dtype(dtype: Any, name: str) -> int:
    if isinstance(dtype, type):  # A scalar type, such as np.float32 or jnp.bfloat16.
        text = dtype.__name__
    else:
        text = str(dtype).removeprefix("torch.").removeprefix("mlx.core.")
    if text not in DTYPE_NUMBERS:
        raise error("UNKNOWN_DTYPE", argument=name, dtype=text)
    return DTYPE_NUMBERS[text]
