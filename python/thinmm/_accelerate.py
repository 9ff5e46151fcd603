"""`accelerate` and `restore`. The work is in thinmm._models, which needs PyTorch."""

import sys
from collections.abc import Iterable
from typing import Any, Literal

from thinmm import _core
from thinmm._errors import error, refusal
from thinmm._report import Report

WEIGHTS = ("lossless", "plain", "tiled", "fp8")


def _check_model(model: object) -> None:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise error("NOT_A_MODEL", type=type(model).__name__)


def accelerate(
    model: Any,
    weights: Literal["lossless", "plain", "tiled", "fp8"] = "lossless",
    *,
    fuse: bool = True,
    skip: Iterable[str] = (),
) -> Report:
    """Make a PyTorch model's linear layers run on thinmm, in place.

    Each original weight is freed as it is packed. If that fails midway, the model still works.

    Args:
        model: Any `torch.nn.Module`. Layers that thinmm does not understand are left alone.
        weights: "plain" leaves the weights as they are; the others are formats of `pack`.
            Only "fp8" changes their values.
        fuse: Run a Llama-family decoder layer as four multiplications.
        skip: Modules to leave alone, with all inside them: a full name, its last parts, or a
            pattern such as "model.layers.*.mlp".
    """
    _check_model(model)
    if not isinstance(weights, str) or weights not in WEIGHTS:
        raise refusal("weights", weights, "'lossless', 'plain', 'tiled' or 'fp8'")
    fuse = _core.read_switch("fuse", fuse)
    names = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(name, str) for name in names):
        raise refusal("skip", skip, "the names of modules, as strings")
    from thinmm._models import convert

    return convert.accelerate(model, weights, fuse, names)


def restore(model: Any) -> None:
    """Undo `accelerate`, in place. Weights keep their current values; fp8 ones stay rounded."""
    _check_model(model)
    from thinmm._models import convert

    convert.restore(model)
