"""Which kernel a call would run."""

from collections.abc import Callable
from typing import Any, NamedTuple

from thinmm import _core
from thinmm._gemm import linear, matmul
from thinmm._options import Call


class Plan(NamedTuple):
    """What thinmm's kernels would do with a call. Tactic names are not stable between releases."""

    tactic: str | None
    """The kernel that would run. An empty result needs none."""
    tactics: tuple[str, ...]
    """Every kernel that `tactic=` could force on this call."""
    device: str
    key: str
    """The call's name in a tuning file."""


def _in_order(function: Callable[..., Any], /, *arrays: Any, **options: Any) -> Call:
    import inspect  # Slow to load.

    inspect.signature(function).bind(*arrays, **options)  # Refuses what the function would.
    return Call(*arrays, **options)


def plan_linear(x: Any, weight: Any, bias: Any = None, **options: Any) -> Plan:
    """Check a call of `linear` and return its plan, without multiplying."""
    return Plan(*_core.plan_linear(*_in_order(linear, x, weight, bias, **options)))


def plan_matmul(a: Any, b: Any, bias: Any = None, **options: Any) -> Plan:
    """Check a call of `matmul` and return its plan, without multiplying."""
    return Plan(*_core.plan_matmul(*_in_order(matmul, a, b, bias, **options)))
