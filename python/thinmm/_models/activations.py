"""Recognising an activation, with its gate and constants, by running it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from thinmm._models.trial import Blind
from thinmm._torch.activations import activate, join

_WITHOUT_CONSTANTS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
_HUGE, _TINY = 1e6, 2.0**-10


def _samples() -> Tensor:
    """Dense where curves bend, and far enough out to meet any clamp."""
    near = torch.arange(1, 25, dtype=torch.float32, device="cpu") / 4
    positive = torch.cat([near, near.new_tensor([_TINY, 7.5, 11, 30, 100, 1e3, _HUGE])])
    return torch.cat([-positive, near.new_zeros(1), positive])


def _candidates(at: Callable[[float, float], float]) -> Iterator[tuple[str, tuple[float, ...]]]:
    """Works out each activation's constants from single values, supposing that it is that one."""
    top = at(_HUGE, _HUGE)
    if not 0 < top < _HUGE:
        return
    yield "swiglu_clamp", (top / at(_HUGE, _TINY) * _TINY,)
    steepness = float(torch.tensor(1 + at(-1, 0), dtype=torch.float64, device="cpu").logit())
    yield "swiglu_oai", (top / at(_HUGE, 0) - 1, steepness)
    cap = at(_HUGE, _TINY) / _TINY
    yield "situ", (cap, top / cap)


def recognise(
    function: Callable[[Tensor], Tensor], gates: tuple[Any, ...]
) -> dict[str, Any] | None:
    """The options with which thinmm does to its sums what `function` does, if there are any."""
    values, partners = torch.meshgrid(_samples(), _samples(), indexing="ij")
    for gate in gates:
        sums = join(values, partners, gate) if gate else values
        given = sums.clone()
        with Blind("dtype"):
            actual = function(given)
        if (actual.shape, actual.dtype) != (values.shape, values.dtype):
            return None

        def at(value: float, partner: float, actual: Tensor = actual) -> float:
            return float(actual[(values == value) & (partners == partner)]) or _TINY

        simple = ((name, ()) for name in _WITHOUT_CONSTANTS)
        for name, found in (*simple, *(_candidates(at) if gate else ())):
            constants = tuple(float(f"{constant:.5g}") for constant in found)
            if not all(0 < constant < _HUGE for constant in constants):
                continue
            wanted = activate(sums, name, gate, constants or None)
            slack = 2e-5 * wanted.abs() + 2e-6 * (1 + partners.abs() * bool(gate))
            if ((actual - wanted).abs() <= slack).all():
                options = {"activation": name, "gate": gate}
                return options | {"activation_constants": constants} if constants else options
    return None
