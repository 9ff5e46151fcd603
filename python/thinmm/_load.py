"""`load`. The work is in thinmm._models.checkpoints, which needs PyTorch and transformers."""

import importlib
import os
from collections.abc import Iterable
from typing import Any

from thinmm._choices import check_choices
from thinmm._errors import error, refusal

# Options of `from_pretrained` that would make weights which thinmm cannot pack as it reads them.
_REFUSED = {
    "quantization_config": "None: the checkpoint's own counts, and weights= quantises",
    **dict.fromkeys(
        ("distributed_config", "tp_plan", "tp_size", "device_mesh"),
        "None: shard the model with from_pretrained, and then call accelerate",
    ),
}


def load(
    name_or_folder: str | os.PathLike[str],
    weights: str = "lossless",
    *,
    device: Any = None,
    skip: Iterable[str] = (),
    head: str | None = None,
    **from_pretrained_arguments: Any,
) -> Any:
    """Return an accelerated transformers model, packing each weight as it is read.

    Quantised layers keep their codes and scales. The report is `model.thinmm_report`.

    Args:
        name_or_folder: A name on the Hugging Face Hub, or a folder.
        weights: The format for the layers that the checkpoint has in 16 bits, as in `accelerate`.
        device: The GPU by default, if there is one. For several, pass `device_map` instead.
        skip: Modules to leave alone, as in `accelerate`.
        head: A format for the output head, as in `accelerate`.
        from_pretrained_arguments: Such as `dtype`, `revision` or `trust_remote_code`.
    """
    if not isinstance(name_or_folder, str | os.PathLike):
        raise refusal("name_or_folder", name_or_folder, "a name on the Hub, or a folder")
    names = check_choices(weights, head, skip)
    options = {key: value for key, value in from_pretrained_arguments.items() if value is not None}
    for option in _REFUSED.keys() & options.keys():
        raise refusal(option, options[option], _REFUSED[option])
    if device is not None and "device_map" in options:
        raise refusal("device", device, "None when a device_map is given")
    require_transformers()
    from thinmm._models import loading
    from thinmm._models.checkpoints.schedule import Choices

    choices = Choices(weights, head, names)
    return loading.load(os.fspath(name_or_folder), choices, device, options)


def require_transformers() -> None:
    for package in ("torch", "transformers"):
        try:
            importlib.import_module(package)
        except ImportError as failure:
            raise error("MODEL_PACKAGES", package=package, cause=failure) from failure
