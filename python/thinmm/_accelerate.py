"""`accelerate` and `restore`. The work is in thinmm._models for PyTorch, and in thinmm._mlx."""

import sys
from collections.abc import Iterable
from typing import Any

from thinmm import _core
from thinmm._choices import check_choices
from thinmm._errors import error
from thinmm._report import Report


def _takeover_for(model: object) -> Any:
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        from thinmm._models import convert

        return convert
    if (nn := sys.modules.get("mlx.nn")) and isinstance(model, nn.Module):
        from thinmm._mlx import modules

        return modules
    raise error("NOT_A_MODEL", type=type(model).__name__)


def accelerate(
    model: Any,
    weights: str = "lossless",
    *,
    fuse: bool = True,
    skip: Iterable[str] = (),
    head: str | None = None,
) -> Report:
    """Make a model's linear layers and routed experts run on thinmm, in place.

    Each original weight is freed as it is packed. If that fails midway, the model still works.

    Args:
        model: Any `torch.nn.Module` or `mlx.nn.Module`. Layers that thinmm does not understand
            are left alone.
        weights: "plain" leaves the weights as they are; the others are formats of `pack`.
            "lossless" and "tiled" keep every value; "fp8", "int8", "int4", "mxfp4" and "nvfp4"
            round them. Weights that came quantised keep their codes.
        fuse: Join q, k and v, and gate and up, and add residuals in the multiplication.
        skip: Modules to leave alone, with all inside them: a full name, its last parts, or a
            pattern such as "model.layers.*.mlp".
        head: The output head's format. By default it is `weights`, or "lossless" if that has
            4 bits.
    """
    takeover = _takeover_for(model)
    names = check_choices(weights, head, skip)
    report: Report = takeover.accelerate(
        model, weights, _core.read_switch("fuse", fuse), names, head
    )
    return report


def restore(model: Any) -> None:
    """Undo `accelerate`, in place. Weights keep their current values, so rounded ones stay so."""
    _takeover_for(model).restore(model)
