"""Where the extension offers a multiplication to a framework, instead of running a kernel.

An adapter in `_frameworks` may name a module as its `HOOKS`, which is imported on first need and
may define any of these. Each takes "linear" or "matmul" and a `Call`, and returns the result, or
NotImplemented to decline.

    traced        a call that its autograd or its tracer would otherwise miss
    take_refused  a call with one of its arrays that the extension has just refused
    many_rows     a valid call with more rows than the kernels are built for
"""

import functools
import importlib
from collections.abc import Iterable
from typing import Any

from thinmm import _frameworks
from thinmm._options import Call


@functools.cache
def _module_of(framework: str) -> object:
    name = getattr(_frameworks.load(framework), "HOOKS", None)
    return name and importlib.import_module(name)


def _offer(hook: str, name: str, arguments: tuple[Any, ...], arrays: Iterable[object]) -> Any:
    for framework in _frameworks.NAMES:
        if any(_frameworks.is_array_of(framework, array) for array in arrays):
            function = getattr(_module_of(framework), hook, None)
            result = function(name, Call(*arguments)) if function else NotImplemented
            if result is not NotImplemented:
                return result
    return NotImplemented


def traced(name: str, arguments: tuple[Any, ...]) -> Any:
    return _offer("traced", name, arguments, arguments[:1])


def take_refused(name: str, arguments: tuple[Any, ...]) -> Any:
    storage = getattr(arguments[1], "_storage", None)
    return _offer("take_refused", name, arguments, (*arguments, storage))


def many_rows(name: str, arguments: tuple[Any, ...]) -> Any:
    return _offer("many_rows", name, arguments, arguments[:1])
