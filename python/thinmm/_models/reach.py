"""What a function can reach besides its arguments, and so what could change its results later."""

import builtins
import dis
import functools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

PLAIN_DATA = (bool, int, float, str, type(None))
_LIBRARIES = ("torch", "transformers", "kernels")  # The last wraps attention for transformers.
_PURE_MODULES = ("torch", "math")
_PURE_BUILTINS = ("super", "isinstance", "len", "float", "int", "min", "max", "tuple", "range")


class Unbounded(Exception):
    """The code depends on something that cannot be watched, or has an effect of its own."""


def is_library_code(function: Any) -> bool:
    """Whether it is in the source of PyTorch or transformers, whatever `functools.wraps` says."""
    if not isinstance(function, types.FunctionType):
        return isinstance(function, types.BuiltinFunctionType)
    packages: list[Any] = [sys.modules.get(name) for name in _LIBRARIES]
    homes = tuple(os.path.dirname(each.__file__) + os.sep for each in packages if each)
    return function.__code__.co_filename.startswith(homes)


@functools.lru_cache(maxsize=256)
def _global_paths(code: types.CodeType) -> list[list[str]]:
    """Each global that the code names, with the attributes that it goes on to, as in `F.silu`."""
    paths: list[list[str]] = []
    path: list[str] = []
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            paths.append(path := [step.argval])
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(step.argval)
        elif step.opname != "PUSH_NULL":
            path = []
    nested = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return paths + [path for each in nested for path in _global_paths(each)]


def reach(function: Any, seen: set[int]) -> Iterator[tuple[Any, str, Any]]:
    """Yields (owner, name, value) for the code that a function calls through a module or a base.

    The libraries' own functions are trusted to keep no state. Any other may use only its arguments,
    PyTorch, `math`, and functions that it wraps.
    """
    if id(function) in seen or isinstance(function, types.BuiltinFunctionType):
        return
    if isinstance(function, functools.partial):
        if not all(
            isinstance(each, PLAIN_DATA) for each in (*function.args, *function.keywords.values())
        ):
            raise Unbounded
        yield from reach(function.func, seen)
        return
    if not isinstance(function, types.FunctionType):
        raise Unbounded
    seen.add(id(function))
    is_trusted = is_library_code(function)
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if not is_trusted and not all(isinstance(value, PLAIN_DATA) for value in defaults):
        raise Unbounded
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        value = cell.cell_contents
        if name == "__class__":  # It calls `super()`.
            for base in value.__mro__[1:]:
                if inherited := vars(base).get(function.__name__):
                    yield base, function.__name__, inherited
                    yield from reach(inherited, seen)
                    break
        elif isinstance(value, types.FunctionType) or not is_trusted:
            yield from reach(value, seen)
    for first, *attributes in _global_paths(function.__code__):
        owner = function.__globals__.get(first)
        if not isinstance(owner, types.ModuleType) or not owner.__name__.startswith(_PURE_MODULES):
            if not is_trusted and not (first in _PURE_BUILTINS and owner in (None, builtins)):
                raise Unbounded
            continue
        for name in attributes:
            value = getattr(owner, name, None)
            if not isinstance(value, types.ModuleType):
                if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
                    yield owner, name, value
                    if not is_library_code(value):
                        yield from reach(value, seen)
                break
            owner = value
